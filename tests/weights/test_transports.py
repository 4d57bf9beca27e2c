"""Versions over the network, and the thread that writes them and the checkpoints."""

import contextlib
import os
import shutil
import threading
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from realsys import config
from realsys.config.file import load_config
from realsys.control.errors import RemoteError
from realsys.control.security import Secret
from realsys.dispatch.server_pool import ServerPool
from realsys.protocol import Peer, RunFailed, WeightsRefused
from realsys.runs.folder.checkpoints import Checkpoints, read_state
from realsys.training import checkpoint_writer, writer
from realsys.training.rank import Rank
from realsys.weights import endpoint, serialization, sync
from realsys.weights.chunks import read_chunks
from realsys.weights.coordinator import UpdateCoordinator
from realsys.weights.transports import file as files
from realsys.weights.transports.delta import apply_delta, find_delta
from realsys.weights.transports.network import NetworkSender
from support.tiny import make_model, write_task
from support.training import rough_groups, step


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(
        np.array_equal(*pair) for pair in zip(read_chunks(ours), read_chunks(theirs), strict=True)
    )


class Link:
    """A trainer whose steps change 2% of the elements, and a server on another host."""

    def __init__(self, folder, stack, monkeypatch):
        self.folder, self.secret, self._stack = str(folder), Secret.for_new_run(folder), stack
        self.receiver = self.join(None)
        shapes = {
            "chunks": ((1100, 1000), torch.bfloat16),
            "odd": ((3,), torch.bfloat16),
            "scalar": ((), torch.float32),
        }
        self.weights = {name: torch.randn(shape).to(dtype) for name, (shape, dtype) in shapes.items()}
        self.weights["adapter"] = torch.randn(8, 50).T  # not contiguous
        self.serving, self.number, self.sent = serialization.empty_on_host(self.weights), -1, []
        self.size, chunk = sum(each.nbytes for each in self.weights.values()), NetworkSender._chunk

        def counted(*args, **place):
            reply = chunk(*args, **place)
            self.sent.append(len(reply) if isinstance(reply, bytes) else sum(map(len, reply[1] + reply[2])))
            return reply

        monkeypatch.setattr(NetworkSender, "_chunk", counted)
        self.source = stack.enter_context(contextlib.closing(sync.Publisher(self.folder, self.secret)))
        _, self.files, self.network = self.source._senders

    def join(self, host, secret=None):
        return self._stack.enter_context(contextlib.closing(sync.Receiver(secret or self.secret, host)))

    def step(self, rollback=0):
        self.number += 1
        self.weights["chunks"].view(-1)[torch.randint(1_100_000, (22_000,))] *= 1.01
        self.weights["adapter"] += 1e-3
        return self.source.publish((rollback, self.number), self.weights)

    def fetch(self, version):
        """The share of the model that was sent."""
        self.sent.clear()
        old, before = self.serving, {name: each.clone() for name, each in self.serving.items()}
        self.serving = self.receiver.receive(version, old)
        assert same(self.serving, self.weights) and same(old, before)
        return sum(self.sent) / self.size


@pytest.fixture
def link(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Link(tmp_path, stack, monkeypatch)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("count", [0, 1, 9000])
def test_a_delta_restores_any_bits(dtype, count):
    rng = np.random.default_rng(0)
    old, other = rng.integers(0, np.iinfo(dtype).max, (2, 100_000), dtype, endpoint=True)
    new, places = old.copy(), [99_999, 0, *rng.integers(0, 100_000, count)][:count]
    new[places] = other[places]
    assert find_delta(old, other) is None
    apply_delta(old, find_delta(old, new))
    assert np.array_equal(old, new)


@pytest.mark.parametrize("changes", [None, (1 << 40, [], []), (-1, [], []), (2, [b"junk"], []), (1, [], [b"c\0"] * 3)])
def test_a_malformed_delta_is_refused(changes):
    with pytest.raises(ValueError, match="malformed"):
        apply_delta(np.zeros(4, "u2"), changes)


def test_a_new_server_gets_a_full_copy_and_then_deltas_from_its_version(link):
    assert link.fetch(first := link.step() | {"path": "/nowhere"}) == 1
    assert same(load_file(files.path_of(link.folder, (0, first["number"]))), link.weights)
    assert link.fetch(link.step()) < 1 / 50
    link.step()
    assert link.fetch(link.step()) < 1 / 25
    assert link.fetch(link.step(rollback=1)) < 1 / 50


def test_a_bad_checksum_falls_back_to_a_full_copy_and_then_refuses(link):
    link.fetch(link.step())
    link.serving["chunks"].view(torch.int16)[5, 5] += 1
    assert 1 < link.fetch(link.step()) < 1.02
    with pytest.raises(WeightsRefused, match="version 2 is refused: it does not have the trainer's checksum"):
        link.fetch(link.step() | {"checksums": "other"})
    assert link.fetch(link.step()) < 1 / 25


def test_only_a_server_on_the_trainer_s_host_reads_the_file(link):
    for host, path, share in (("127.0.0.1", {}, 0), ("127.0.0.2", {}, 1), ("127.0.0.1", {"path": "/nowhere"}, 1)):
        link.receiver = link.join(host)
        assert link.fetch(link.step() | path) == share


def test_a_released_version_is_kept_only_while_a_lagging_server_claims_it(link, monkeypatch):
    link.fetch(link.step())
    for _ in range(3):
        version = link.step()
        link.source.release((0, link.number))
    assert files.published(link.folder) == [(0, 0), (0, 3)]
    monkeypatch.setattr(files, "CLAIM_SECONDS", -1)
    assert link.fetch(version) < 1 / 15
    version = link.step()
    link.source.release((0, 4))
    assert files.published(link.folder) == [(0, 4)] and not link.network._deltas
    assert link.fetch(version) == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("removed", "no longer has it"),
        ("truncated", "checksum"),
        ("misfit", r"its odd is BF16\[3\], not BF16\[4\]"),
        ("stranger", "refused the connection"),
        ("frozen", "did not answer"),
        ("dead", "died"),
    ],
)
def test_any_transport_failure_raises_weights_refused(link, tmp_path, monkeypatch, fault, words):
    version = link.step()
    with contextlib.ExitStack() as stack:
        if fault == "removed":
            os.unlink(version["path"])
        elif fault == "truncated":
            os.truncate(version["path"], os.path.getsize(version["path"]) - 1)
        elif fault == "misfit":
            link.serving["odd"] = torch.zeros(4, dtype=torch.bfloat16)
        elif fault == "stranger":
            (tmp_path / "other").write_text("another run's secret")
            link.receiver = link.join(None, Secret(tmp_path / "other"))
        elif fault == "frozen":
            monkeypatch.setattr(endpoint, "REQUEST_SECONDS", 0.05)
            stack.enter_context(link.files.lock)
        else:
            with contextlib.closing(sync.Publisher(link.folder, link.secret)) as gone:
                version["source"] = gone.address
        with pytest.raises(WeightsRefused, match=f"version 0 is refused: .*{words}"):
            link.fetch(version)


def test_a_server_whose_version_was_replaced_waits_for_the_next_without_retrying():
    server_pool, sent = ServerPool(), []
    mail = types.SimpleNamespace(
        send=lambda server, message, then, *args: sent.append(lambda reply: then(reply, *args))
    )
    coordinator, replaced = (
        UpdateCoordinator(server_pool, mail, by_file=True),
        RemoteError("server", "VersionReplaced", "moved on", ""),
    )
    server_pool.set_rollback(0)
    server_pool.add(Peer("server", "tcp://127.0.0.1:1", "tcp://127.0.0.1:2"), "url", 64)
    for number, error in enumerate([replaced, None]):
        coordinator.set_target({"number": number, "rollback": 0, "source": "tcp://127.0.0.1:3"})
        coordinator.send_loads()
        sent.pop()(types.SimpleNamespace(error=error, result=0.5))
        coordinator.send_loads()
        assert not sent and not coordinator.failure
    assert server_pool.gap_at(1) == 0.5


@pytest.fixture
def writing(tmp_path, tiny_model):
    (folder := tmp_path / "weights").mkdir()
    run = load_config(write_task(tmp_path, tiny_model))
    job = config.Job(run=run, model_folder=tiny_model, weights_folder=str(folder), digests={})
    rank = Rank(job, 0, "127.0.0.1", None)
    with (
        contextlib.closing(writer.Writer(job, rank, 0, Secret.for_new_run(tmp_path), "127.0.0.1")) as made,
        contextlib.closing(checkpoint_writer.CheckpointWriter(job, rank, 0)) as checkpoints,
    ):
        yield rank.trainer, made, checkpoints, rough_groups(make_model())[:1]


def test_passes_go_on_beside_a_checkpoint_and_the_update_waits_for_it(writing, tmp_path, monkeypatch):
    (trainer, made, checkpoints, groups), passed, save = writing, threading.Event(), checkpoint_writer.save_tensors
    monkeypatch.setattr(checkpoint_writer, "save_tensors", lambda *args: passed.wait(60) and save(*args))
    step(trainer, groups)
    weights, state = {name: each.clone() for name, each in trainer.policy.weights.items()}, {"step": 1}
    made.publish(1)
    saved, work = checkpoints.save(state), trainer.step(groups, wait_for_writes=checkpoints.wait)
    next(work)
    state["step"] = 2
    assert same(files.read_file(made.version(1).result(60), weights), weights) and not saved.done()
    passed.set()
    list(work)
    assert saved.done() and not same(trainer.policy.weights, weights)
    folder = Checkpoints(tmp_path / "run").latest()
    assert read_state(folder)["step"] == 1 and same(load_file(folder / "model.safetensors"), weights)


def test_after_a_failed_write_no_update_is_made_and_the_last_step_can_be_saved(writing, tmp_path):
    trainer, made, checkpoints, groups = writing
    shutil.rmtree(tmp_path / "weights")
    made.publish(1)
    for _ in range(2):
        with pytest.raises(RunFailed, match="version 1 can't be written"):
            list(trainer.step(groups, wait_for_writes=made.wait))
    assert not trainer.partly_updated and not trainer.optimizer.state()
    checkpoints.save_unless_saved({"step": 1})
    assert Checkpoints(tmp_path / "run").latest_step() == 1
