"""The wire format, and seeded fuzzing of its decoder."""

import enum
import pickle
import random
from pathlib import Path

import msgpack
import numpy as np
import pydantic
import pytest
import torch

from realsys.control import wire
from realsys.control.errors import MessageError

ID = bytes(wire.ID_BYTES)
DTYPES = ["?", "u1", "<i4", ">i4", "i8", "f2", "f8", "c8", "S3", "U2", "M8[s]"]


def frames_of(value):
    return [bytes(frame) for frame in wire.encode(ID, value)]


def sent(value):
    return wire.decode(frames_of(value))


def random_value(rng, depth=0):
    shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
    leaves = [
        lambda: rng.choice([None, True, False]),
        lambda: rng.randrange(-(2**63), 2**64),
        rng.random,
        lambda: "".join(rng.choices("aé二\0🙂", k=rng.randrange(40))),
        lambda: rng.randbytes(rng.randrange(40)),
        lambda: np.arange(int(np.prod(shape))).reshape(shape).astype(rng.choice(DTYPES)),
        lambda: torch.full(shape, rng.randrange(9)).to(rng.choice([torch.bool, torch.int64, torch.bfloat16])),
    ]
    branches = [
        lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(5))],
        lambda: {rng.choice([f"k{i}", i]): random_value(rng, depth + 1) for i in range(rng.randrange(5))},
    ]
    return rng.choice(leaves + branches * (3 - depth) * 2)()


def comparable(value):
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return [comparable(item) for item in value] if isinstance(value, list) else (type(value), value)


def damaged(rng, frames):
    frames, index = list(frames), rng.choice([0, rng.randrange(len(frames))])
    frame, at = frames[index], rng.randrange(len(frames[index]) + 1)
    frames[index : index + 1] = rng.choice(
        [
            [frame[:at]],
            [frame[:at] + rng.randbytes(1) + frame[at + 1 :]],
            [frame[:at] + rng.randbytes(4) + frame[at:]],
            [ID + rng.randbytes(rng.randrange(64))],
            [frame, frame],
            [] if index else [b""],
        ]
    )
    return frames


@pytest.mark.parametrize("seed", range(3))
def test_any_value_survives_a_round_trip(seed):
    rng = random.Random(seed)
    for _ in range(200):
        value = random_value(rng)
        assert comparable(sent(value)) == comparable(value)


@pytest.mark.filterwarnings("ignore")  # numpy's, about the dtype names that damage produces
@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_message_decodes_or_raises_message_error(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(200):
        frames = frames_of(random_value(rng))
        for _ in range(20):
            try:
                wire.decode(damaged(rng, frames))
            except MessageError:
                refused += 1
    assert refused > 2000


def test_every_truncation_is_refused():
    first, *raw = frames_of(["run", {"x": np.ones(3), "text": "abc"}])
    for length in range(len(first)):
        with pytest.raises(MessageError):
            wire.decode([first[:length], *raw])


@pytest.mark.parametrize(
    ("code", "dtype", "shape", "size"),
    [
        (1, "O", [1], 8),
        (1, "i4,O", [1], 12),
        (1, "f8", [-1], 8),
        (1, "f8", [2**60], 8),
        (2, "load", [1], 8),
        (2, "qint8", [8], 8),
        (2, "float32", [2**60], 8),
        (2, "float32", [1], 0),
        (9, "f8", [1], 8),
    ],
)
def test_a_header_that_is_no_plain_array_is_refused(code, dtype, shape, size):
    with pytest.raises(MessageError):
        wire.decode([ID + msgpack.packb(msgpack.ExtType(code, msgpack.packb([dtype, shape]))), bytes(size)])


@pytest.mark.parametrize("body", [pickle.dumps([1]), b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff"], ids=lambda b: b[0])
def test_pickles_deep_nesting_and_false_lengths_are_refused(body):
    with pytest.raises(MessageError):
        wire.decode([ID + body])


def test_an_array_is_a_raw_frame_and_a_copy():
    array, tensor = np.arange(1000.0), torch.arange(1000)
    expected = [array.tobytes(), tensor.numpy().tobytes()]
    first, *raw = wire.encode(ID, [array, tensor])
    array[:] = tensor[:] = 0
    assert len(first) < 64
    assert [bytes(frame) for frame in raw] == expected


def test_views_and_tensors_with_gradients_arrive_whole_and_writable():
    grid = torch.arange(12.0, requires_grad=True).reshape(3, 4)
    for value in (grid.T, grid[:, 1], grid[0, :1].expand(5), grid[:1, 1], grid.detach().numpy()[::-1, ::2]):
        copy = sent(value)
        assert copy.tolist() == value.tolist()
        copy += 1


def test_common_types_are_converted_to_plain_values():
    class Point(pydantic.BaseModel):
        x: int

    colour = enum.Enum("Colour", {"RED": "red"}).RED
    assert sent([(1, 2), Path("/a"), colour, np.float32(0.5), Point(x=1)]) == [[1, 2], "/a", "red", 0.5, {"x": 1}]


@pytest.mark.parametrize(
    "value", [object(), {1}, 2**64, "\ud800", np.array([None]), print], ids=lambda v: type(v).__name__
)
def test_an_unserialisable_value_is_refused_and_the_encoder_still_works(value):
    with pytest.raises(MessageError, match="can't be sent"):
        wire.encode(ID, [np.ones(1), value])
    assert frames_of(1) == [ID + b"\x01"]


def test_the_size_limit_counts_all_frames(monkeypatch):
    value = [np.zeros(600_000, "u1")] * 2
    frames = frames_of(value)
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1 << 20)
    for attempt in (lambda: wire.encode(ID, value), lambda: wire.decode(frames)):
        with pytest.raises(MessageError, match="over the limit of 1 MiB"):
            attempt()
