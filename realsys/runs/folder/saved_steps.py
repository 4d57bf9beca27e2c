"""The format of a saved step: JSON lines in `rollouts/`, and in `batches/` all else that the trainer consumed.

A file of `batches/` is a gzip stream of msgpack values: a `StepHeader`, and then the rest of each group. Each value is
a gzip member of its own, so that every rank compresses its own groups.
"""

import gzip
import json
import math
import zlib
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import msgpack
import xxhash

from realsys.data.thumbnails import Thumbnails
from realsys.errors import ConfigError
from realsys.protocol import Batch, BatchGroup, PlainEpisode, PlainSample

FORMAT_VERSION = 1
_NOT_IN_LINES = ("images", "shaping", "routing")  # of a sample's fields
_OF_THE_LIVE_RUN: dict[str, Any] = {"id": "", "worker": [], "times": None}  # of a lease's keys


class StepHeader(TypedDict):
    batch: Batch
    resolved: dict[str, Any]  # by dotted key, the settings that decide the rounding and that a run may choose itself


class SavedGroup(NamedTuple):
    episodes: list[PlainEpisode]  # their samples have their routing
    images: list[str]  # which the samples refer to by number


class SavedStep(NamedTuple):
    header: StepHeader
    groups: list[SavedGroup]
    rescored: bool = False  # a user has edited rewards in the lines


def encode_lines(lease: BatchGroup, group: SavedGroup) -> list[list[str]]:
    """The lines of each of a group's episodes, still without their advantage."""
    thumbnails, encoded = Thumbnails(), []
    for number, episode in enumerate(group.episodes):
        metrics = {name: x for name, x in episode["metrics"].items() if isinstance(x, int | float) and math.isfinite(x)}
        head, lines = _place(lease, number) | {"reward": episode["reward"], "metrics": metrics}, []
        for sample in episode["samples"]:
            images = thumbnails.fields([group.images[each] for each in sample["images"]])
            lines.append(json.dumps(head | sample_fields(sample) | images))
        encoded.append(lines)
    return encoded


def with_advantage(line: str, advantage: float | None) -> str:
    finite = advantage if advantage is not None and math.isfinite(advantage) else None  # JSON has no NaN
    return f'{line.removesuffix("}")}, "advantage": {json.dumps(finite)}}}\n'


def encode_header(header: StepHeader) -> bytes:
    leases = [{**lease, **_OF_THE_LIVE_RUN} for lease in header["batch"]["groups"]]
    batch = {**header["batch"], "groups": leases}
    batch.pop("failures", None)  # these have a file of their own, and a replay runs no episode
    return _member({"format_version": FORMAT_VERSION, **header, "batch": batch})


def encode_rest(lease: BatchGroup, group: SavedGroup) -> bytes:
    """What a group's lines lack, with a checksum of each line."""

    def rest(sample: Mapping[str, Any], number: int) -> dict[str, Any]:
        checksum = _checksum({**sample, **_place(lease, number)})
        return {"checksum": checksum, **{name: sample[name] for name in _NOT_IN_LINES}}

    episodes = [
        {**episode, "samples": [rest(sample, number) for sample in episode["samples"]]}
        for number, episode in enumerate(group.episodes)
    ]
    return _member({"episodes": episodes, "images": group.images})


def read_step(lines_file: Path, batch_file: Path) -> SavedStep:
    """Raises ConfigError with the file, and the line, that is damaged."""
    header, *rests = _read_values(batch_file)
    lines = read_lines(lines_file)
    groups, rescored, last = [], False, 0
    for rest in rests:
        for episode in rest["episodes"]:
            rewards = set()
            for sample in episode["samples"]:
                last, line, checksum = next(lines, (last + 1, {}, None))
                if checksum is None:
                    raise ConfigError(f"{lines_file}, line {last} is missing: the file has been cut short")
                if checksum != sample.pop("checksum"):
                    raise ConfigError(
                        f"{lines_file}, line {last} is not the sample that the run saved there. Only `reward` may be "
                        "edited, and no line moved or removed"
                    )
                rewards.add(line["reward"])
                if len(rewards) > 1 or (line["reward"] is None) != (episode["reward"] is None):
                    raise ConfigError(f"{lines_file}, line {last}: the reward does not fit the rest of its episode")
                sample |= sample_fields(line)
            rescored |= rewards != {episode["reward"]}
            (episode["reward"],) = rewards
        groups.append(SavedGroup(rest["episodes"], rest["images"]))
    if extra := next(lines, None):
        raise ConfigError(f"{lines_file}, line {extra[0]} is not a sample that the run saved")
    return SavedStep(cast(StepHeader, header), groups, rescored)


def read_lines(path: Path) -> Iterator[tuple[int, dict[str, Any], int]]:
    """Each line's number, content and checksum."""
    try:
        texts = path.read_bytes().splitlines()
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}") from None
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            checksum, reward = _checksum(line), line["reward"]
            if reward is not None and (type(reward) not in (int, float) or not math.isfinite(reward)):
                raise ValueError("its reward is not a finite number")
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            cause = {KeyError: f"it lacks {error}", json.JSONDecodeError: "it is not whole JSON"}.get(
                type(error), error
            )
            raise ConfigError(f"{path}, line {number} is damaged: {cause}") from None
        yield number, line | {"reward": None if reward is None else float(reward)}, checksum


def sample_fields(line: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a sample that a line has. Any key that a user has added is left out."""
    names = PlainSample.__annotations__.keys() - _NOT_IN_LINES
    return {name: value for name, value in line.items() if name in names}


def _place(lease: BatchGroup, episode: int) -> dict[str, Any]:
    return {"source": lease["source"], "row": lease["row"], "epoch": lease["epoch"], "episode": episode}


def _checksum(line: Mapping[str, Any]) -> int:
    """Of the values that are trained on, however the JSON spells them. The first release's lines lack some keys."""
    per_token = sorted(line.get("per_token", {}).items())
    labels = [line.get("source"), line["row"], line["epoch"], line.get("episode"), line["stop_reason"]]
    numbers = [array("q", line[name]) for name in ("prompt_ids", "output_ids", "loss_mask", "versions")]
    numbers += [array("d", values) for values in (line["logprobs"], *(values for _, values in per_token))]
    return xxhash.xxh3_64_intdigest(msgpack.packb([labels, [name for name, _ in per_token], *map(bytes, numbers)]))


def _member(value: Any) -> bytes:
    return gzip.compress(msgpack.packb(value), compresslevel=1, mtime=0)


def _read_values(path: Path) -> list[Any]:
    try:
        with gzip.open(path) as file:
            header, *rests = msgpack.Unpacker(file, strict_map_key=False, max_buffer_size=0)
        if (version := header.pop("format_version")) > FORMAT_VERSION:
            raise ConfigError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade realsys")
        if len(rests) != len(header["batch"]["groups"]):
            raise ValueError("it has been cut short")
    except ConfigError:
        raise
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is damaged: {error}") from None
    return [header, *rests]
