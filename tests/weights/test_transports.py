"""Versions over the network, and the thread that writes them and the checkpoints."""

import contextlib
import functools
import os
import random
import shutil
import sys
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
from realsys.models.dither import rounded
from realsys.peer_calls import Peer
from realsys.protocol import RunFailed, WeightsRefused
from realsys.runs.folder.checkpoints import Checkpoints, read_state
from realsys.training import checkpoint_writer, writer
from realsys.training.rank import Rank
from realsys.weights import endpoint, serialization, shards, sync
from realsys.weights.assembler import HostAssembler
from realsys.weights.coordinator import UpdateCoordinator
from realsys.weights.delta import decode_delta, delta_bytes, find_delta
from realsys.weights.shards import LocalShard, ShardLayout, bits_of
from realsys.weights.transports import file as files
from realsys.weights.transports import network, relay
from realsys.weights.transports.network import NetworkSender
from realsys.weights.version import version_of
from support.tiny import make_model, write_task
from support.training import rough_groups, step
from support.versions import read_version

RANKS = 3


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(bits_of(ours[key]), bits_of(theirs[key])) for key in ours)


def changed(version, rank=-1, **fields):
    version["shards"][rank] |= fields
    return version


class Link:
    """A trainer of three ranks with float32 weights, whose steps change 2% in bfloat16, and a remote server."""

    def __init__(self, folder, stack, monkeypatch):
        self.secret, self._stack, self.folders = (
            Secret.for_new_run(folder),
            stack,
            [f"{folder}/{n}" for n in range(RANKS)],
        )
        self.receiver, self.master = self.join(None), {"large": torch.randn(1100, 1000), "few rows": torch.randn(2)}
        self.master |= {"scalar": torch.randn(()), "router": torch.randn(8, 50).T}  # which is not contiguous
        self.serving, self.number, self.sent = serialization.empty_on_host(self.weights), -1, []
        self.size = serialization.flat_size(self.serving)

        def counted(command):
            def call(*args, **place):
                reply = command(*args, **place)
                sent = reply.result(60) if hasattr(reply, "result") else reply
                self.sent.append(len(sent) if isinstance(sent, bytes) else sum(map(delta_bytes, filter(None, sent))))
                return reply

            return call

        for name in ("_chunk", "_find_deltas"):
            monkeypatch.setattr(NetworkSender, name, counted(getattr(NetworkSender, name)))
        monkeypatch.setattr(shards, "BLOCK_BYTES", 300_000)
        monkeypatch.setattr(network, "DELTAS_A_REQUEST", 3)
        monkeypatch.setattr(shards, "CHUNK_BYTES", 70_000)
        self.ranks = [self.start(rank) for rank in range(RANKS)]

    @property
    def weights(self):
        return self.master | {name: rounded(self.master[name], torch.bfloat16) for name in ("large", "few rows")}

    def start(self, rank):
        os.makedirs(self.folders[rank], exist_ok=True)
        return self._closed_later(sync.Publisher(self.folders[rank], self.secret))

    def join(self, host, secret=None):
        return self._closed_later(sync.Receiver(secret or self.secret, host, relay_on="127.0.0.1"))

    def _closed_later(self, end):
        end.close = functools.cache(end.close)  # a test may close it first, as its process's death would
        return self._stack.enter_context(contextlib.closing(end))

    def step(self, rollback=0):
        self.number += 1
        self.master["large"].view(-1)[torch.randint(1_100_000, (22_000,))] *= 1.01
        self.master["router"] += 1e-3
        return self.publish(rollback)

    def publish(self, rollback=0):
        key, like, published = (rollback, self.number), self.weights, []
        for index, rank in enumerate(self.ranks):
            rows = self.master | {"large": self.master["large"].chunk(RANKS)[index]}  # the others are replicated
            published.append(rank.publish(key, LocalShard(rows, like, index, RANKS)))
        return version_of(key, published)

    def release(self, number):
        for rank in self.ranks:
            rank.release((0, number))

    def fetch(self, version, receiver=None, old=None):
        """The share of the model that the trainer has sent."""
        self.sent.clear()
        old = old or self.serving
        before = {name: each.clone() for name, each in old.items()}
        self.serving = (receiver or self.receiver).receive(version, old)
        assert same(self.serving, self.weights) and same(old, before)
        return sum(self.sent) / self.size


@pytest.fixture
def link(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Link(tmp_path, stack, monkeypatch)


def in_mid_update(monkeypatch, event, method="patch"):
    """Have `event` happen once, when a server has begun to fill its tensors."""
    original, events = getattr(HostAssembler, method), [event]

    def interrupted(*args):
        if events:
            events.pop()()
        return original(*args)

    monkeypatch.setattr(HostAssembler, method, interrupted)


def test_every_element_is_in_one_block_of_the_rank_that_fsdp_gives_it_to(monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 24)
    rng = random.Random(0)
    for count in (1, 2, 3, 8):
        shapes = [[rng.randrange(12) for _ in range(rng.randrange(4))] for _ in range(20)]
        dtypes = torch.float32, torch.bfloat16, torch.uint8
        owners = {f"t{n}": torch.zeros(shape, dtype=rng.choice(dtypes)) for n, shape in enumerate(shapes)}
        layout = ShardLayout(owners, count)
        for rank in range(count):
            assert sum(block.size for block in layout.blocks(rank)) == serialization.flat_size(layout.shard_like(rank))
            for name, start, stop in (piece for block in layout.blocks(rank) for piece in block.pieces):
                owners[name].view(-1)[start:stop] += rank + 1
        for owner in owners.values():
            assert all((rows == rank + 1).all() for rank, rows in enumerate(torch.atleast_1d(owner).chunk(count)))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("count", [0, 1, 9000])
def test_a_delta_restores_any_bits(dtype, count):
    rng = np.random.default_rng(0)
    old, other = rng.integers(0, np.iinfo(dtype).max, (2, 100_000), dtype, endpoint=True)
    new, places = old.copy(), [99_999, 0, *rng.integers(0, 100_000, count)][:count]
    new[places] = other[places]
    assert find_delta([(old, other)], len(old)) is None
    delta = find_delta(zip(np.split(old, 4), np.split(new, 4), strict=True), len(old))
    indices, steps = decode_delta(delta, len(old), old.itemsize)
    old.view(steps.dtype)[indices] += steps
    assert np.array_equal(old, new)


@pytest.mark.parametrize(
    "changes",
    [
        *(None, (1 << 40, [], []), (-1, [], []), (2, [b"junk"], []), (1, [], [b"c\0"] * 3)),
        find_delta([(np.zeros(400, "u2"), np.eye(400, dtype="u2")[4])], 400),
    ],
)
def test_a_malformed_delta_is_refused(changes):
    with pytest.raises(ValueError, match="malformed"):
        decode_delta(changes, 4, 2)


def test_a_new_server_gets_a_full_copy_and_then_deltas_from_its_version(link):
    first = link.step()
    assert link.fetch(first) == 1
    rows = [load_file(shard["path"]) for shard in first["shards"]]
    assert torch.equal(torch.cat([each["large"] for each in rows]), link.weights["large"])
    assert link.fetch(first, link.join(None)) == 0  # this server has loaded version 0 itself
    assert link.fetch(link.step()) < 1 / 50
    link.step()
    assert link.fetch(link.step()) < 1 / 25
    assert link.fetch(link.step(rollback=1)) < 1 / 50


def test_a_shard_with_a_bad_checksum_is_fetched_whole_and_then_refused(link):
    link.fetch(link.step())
    link.serving["large"].view(torch.int16)[5, 5] += 1
    assert 1 / RANKS < link.fetch(link.step()) < 1 / RANKS + 0.02
    with pytest.raises(WeightsRefused, match="version 2 is refused: it does not have the trainer's checksum"):
        link.fetch(changed(link.step(), checksum="other"))
    swapped = link.step()
    swapped["shards"].reverse()
    with pytest.raises(WeightsRefused, match="version 3 is refused"):
        link.fetch(swapped)
    link.fetch(link.step())


def test_a_server_reads_the_files_that_it_can_see_and_fetches_the_other_shards(link):
    for host, path, share in (
        ("127.0.0.1", {}, 0),
        ("127.0.0.2", {}, 1),
        ("127.0.0.1", {"path": "/nowhere"}, 1 / RANKS),
    ):
        assert link.fetch(changed(link.step(), **path), link.join(host)) == pytest.approx(share, abs=0.01)


def test_a_released_version_is_kept_only_while_a_lagging_server_claims_it(link, monkeypatch):
    link.fetch(link.step())
    for _ in range(3):
        version = link.step()
        link.release(link.number)
    assert [files.published(folder) for folder in link.folders] == [[(0, 0), (0, 3)]] * RANKS
    monkeypatch.setattr(files, "CLAIM_SECONDS", -1)
    assert link.fetch(version) < 1 / 15
    version = link.step()
    link.release(4)
    assert files.published(link.folders[0]) == [(0, 4)] and not link.ranks[0]._senders[-1]._deltas
    assert link.fetch(version) == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("removed", "no longer has it"),
        ("truncated", "cut short"),
        ("misfit", r"its few rows is BF16\[1\], not BF16\[2\]"),
        ("stranger", "refused the connection"),
        ("frozen", "did not answer"),
    ],
)
def test_any_transport_failure_raises_weights_refused(link, tmp_path, monkeypatch, fault, words):
    path = (version := link.step())["shards"][1]["path"]
    with contextlib.ExitStack() as stack:
        if fault == "removed":
            os.unlink(path)
        elif fault == "truncated":
            os.truncate(path, os.path.getsize(path) - 1)
        elif fault == "misfit":
            link.serving["few rows"] = torch.zeros(4, dtype=torch.bfloat16)
        elif fault == "stranger":
            (tmp_path / "other").write_text("another run's secret")
            link.receiver = link.join(None, Secret(tmp_path / "other"))
        else:
            monkeypatch.setattr(endpoint, "REQUEST_SECONDS", 0.05)
            stack.enter_context(link.ranks[1]._senders[1].lock)
        with pytest.raises(WeightsRefused, match=f"version 0 is refused: .*{words}"):
            link.fetch(version)


def test_a_rank_that_dies_while_it_sends_costs_one_refusal(link, monkeypatch):
    monkeypatch.setattr(network, "REQUESTS_IN_FLIGHT", 1)
    link.fetch(link.step())
    in_mid_update(monkeypatch, link.ranks[1].close)
    with pytest.raises(WeightsRefused, match="version 1 is refused: the trainer died"):
        link.fetch(link.step())
    link.ranks[1] = link.start(1)
    assert link.fetch(link.publish(rollback=1)) < 1 / 50


def test_a_rank_that_dies_while_it_writes_leaves_no_file_and_one_that_dies_later_is_not_missed(link, monkeypatch):
    link.fetch(link.step(), local := link.join("127.0.0.1"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LocalShard, "read", lambda *args: sys.exit())
        link.step()
    assert files.published(link.folders[0]) == [(0, 0)]
    link.ranks[0] = link.start(0)
    in_mid_update(monkeypatch, link.ranks[2].close, "chunks")
    assert link.fetch(link.publish(rollback=1), local) == 0


@pytest.mark.parametrize(("host", "method"), [(None, "patch"), ("127.0.0.1", "chunks")])
def test_a_server_that_dies_in_mid_update_holds_nobody_up(link, monkeypatch, host, method):
    link.fetch(first := link.step(), dying := link.join(host))
    link.fetch(first)
    in_mid_update(monkeypatch, lambda: dying.close() or sys.exit(), method)
    with pytest.raises(SystemExit):
        link.fetch(version := link.step(), dying)
    assert link.fetch(version) < 1 / 25
    link.fetch(version, link.join(host))  # its replacement


def test_relays_ask_the_trainer_once_and_a_dead_one_is_passed_over(link, monkeypatch, capsys):
    monkeypatch.setattr(network, "REQUESTS_IN_FLIGHT", 1)
    servers = [link.join(None) for _ in range(3)]
    routes = [{"relays": [each.relay.address for each in servers[:depth]][::-1]} for depth in range(3)]

    def update(version, order):
        old = link.serving
        return [link.fetch(version | routes[index], servers[index], old) for index in order]

    assert update(link.step(), [0, 1, 2]) == [1, 0, 0]
    deepest, *others = update(link.step(), [2, 1, 0])  # through relays whose own servers have not begun
    assert 0 < deepest < 1 / 50 and others == [0, 0]
    with monkeypatch.context() as patch:
        patch.setattr(relay, "CACHE_BYTES", 0)
        first, *others = update(link.step(), [0, 1, 2])
    assert others == [first, first] and not capsys.readouterr().out  # what a relay has dropped comes from the trainer
    in_mid_update(monkeypatch, servers[1].close)
    deepest, root = update(link.step(), [2, 0])
    assert 0 < deepest < 1 / 50 and root == 0 and capsys.readouterr().out.count("is passed over") == 1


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
        coordinator.set_target({"number": number, "rollback": 0, "shards": [{"source": "tcp://127.0.0.1:3"}]})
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
    rank, secret = Rank(job, 0, "127.0.0.1", None), Secret.for_new_run(tmp_path)
    with (
        contextlib.ExitStack() as owned,
        contextlib.closing(
            writer.Writer(job, rank, 0, secret, rank.open_publisher(secret, "127.0.0.1", lambda: None, owned))
        ) as made,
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
    assert same(read_version(made.version(1).result(60), weights), weights) and not saved.done()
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
