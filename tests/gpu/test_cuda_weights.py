"""Versions between a trainer's GPU and a server's, in two real processes.

Tests that take `link` run on the machine's GPU if it has one. Those that take `metered` count on the simulated one.
"""

import contextlib
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from realsys.config import Job
from realsys.config.file import load_config
from realsys.control.security import Secret
from realsys.models.cuda import ipc, streams
from realsys.models.cuda.driver import DriverError
from realsys.protocol import VersionReplaced, WeightsRefused
from realsys.training.rank import Rank
from realsys.training.writer import Writer
from realsys.weights import checksum
from realsys.weights.serialization import empty_on_host, flat_size
from realsys.weights.shards import LocalShard
from realsys.weights.staging import Staging
from realsys.weights.sync import Publisher, Receiver
from realsys.weights.transports import cuda_ipc
from realsys.weights.transports.process_group import sending_device
from support.publishing import PATIENCE, TrainerProcess, weights_of
from support.simulated_cuda import CUDA, environment, real_or_simulated, simulate
from support.tiny import write_task
from support.versions import read_version

SIZE = flat_size(weights_of(0))
CHECKSUM_ROOM = 3 * SIZE + (1 << 20)  # a block and its products, for a model that is smaller than a block


def bits(weights):
    return {
        name: each.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for name, each in weights.items()
    }


class Link:
    """A server that swaps as the engine does on a GPU: it copies each version into its weights, and drops it."""

    def __init__(self, trainer, folder, stack):
        self.trainer, self.folder, self._stack = trainer, folder / "weights", stack
        self.folder.mkdir()
        self.secret = Secret.for_new_run(folder)
        trainer("start", str(self.folder), str(self.secret.path))
        self.serving, self.receiver = weights_of(100, CUDA), self.join("127.0.0.1")
        self._thread = stack.enter_context(ThreadPoolExecutor(1))

    def join(self, host):
        return self._stack.enter_context(contextlib.closing(Receiver(self.secret, host, relay_on="127.0.0.1")))

    def swap(self, version, receiver=None):
        staged = self._thread.submit((receiver or self.receiver).receive, version, self.serving).result(PATIENCE)
        assert staged.keys() == self.serving.keys() and all(each.device == CUDA for each in staged.values())
        for name, tensor in staged.items():
            self.serving[name].copy_(tensor)

    def serves(self, number):
        return bits(self.serving) == bits(weights_of(number))

    def update(self, number, receiver=None):
        self.swap(self.trainer("publish", number), receiver)
        self.trainer("release", number)

    @property
    def files(self):
        return sorted(int(path.stem.partition("-")[2]) for path in self.folder.glob("0/*"))


@pytest.fixture(scope="module")
def trainers():
    """One process for all the tests, unless one has killed it."""
    running = {}

    def get(simulated):
        if simulated not in running or running[simulated].process.poll() is not None:
            tests = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])}
            running[simulated] = TrainerProcess(environment() if simulated else os.environ | tests)
            stack.callback(running[simulated].close)
        return running[simulated]

    with contextlib.ExitStack() as stack:
        yield get


@pytest.fixture
def link(trainers, tmp_path):
    trainer = trainers(not torch.cuda.is_available())
    with real_or_simulated(), contextlib.ExitStack() as stack:
        yield Link(trainer, tmp_path, stack)


@pytest.fixture
def metered(trainers, tmp_path):
    trainer = trainers(True)
    with simulate() as card, contextlib.ExitStack() as stack:
        yield Link(trainer, tmp_path, stack), card


def in_mid_copy(monkeypatch, event):
    """Have `event` happen once, after a server has opened the trainer's buffer and before it copies."""
    call, events = ipc.call, [event]

    def interrupted(name, *args):
        if name == "cuMemcpyDtoDAsync_v2" and events:
            events.pop()()
        call(name, *args)

    monkeypatch.setattr(ipc, "call", interrupted)


def test_the_device_digest_is_the_cpu_s_and_tells_bits_and_places_apart():
    def digest(data):
        room = checksum.DeviceBlock(data.nbytes, data.device)
        room.data[: data.nbytes] = data.view(torch.uint8).view(-1)
        return int(room.digest(data.nbytes))

    data = torch.randint(256, (3 * checksum.ROW_BYTES,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    words = data.view(torch.int32).view(3, -1)
    others = [words.flip(0), words.roll(1, 1)]
    for bit in (*(1 << n for n in range(31)), -1 << 31):
        for places in ([(2, -1)], [(0, 1), (0, 3)], [(0, 1), (1, 1)], [(0, 1), (0, 3), (2, 1), (2, 3)]):
            others.append(words.clone())
            for place in places:
                others[-1][place] ^= bit
    assert len({digest(each) for each in (data, *others)}) == len(others) + 1
    expected = digest(data[:-3])
    with real_or_simulated():
        assert digest(data[:-3].to(CUDA)) == expected


def test_versions_arrive_bit_for_bit_without_a_file_also_at_a_server_that_joins_in_mid_step(link, caplog):
    link.trainer("start", str(link.folder), str(link.secret.path), 4)  # more ranks than a tensor has rows
    link.update(0)
    assert link.serves(0)
    link.update(1, link.join("127.0.0.1"))
    assert link.serves(1) and not link.files and not caplog.records


def test_only_checksums_pass_through_the_host_and_each_side_holds_one_more_copy(metered):
    link, card = metered
    trainer_s, server_s = link.trainer("counts")["used"], card.used
    card.reset_counts()
    torch.cuda.set_sync_debug_mode("error")  # waits for events are allowed, and none for the device
    for number in range(5):
        link.update(number)
    counts = link.trainer("counts")
    assert card.copied == {"to host": 5 * 16} and counts["to host"] == 5 * 16  # a block for each dtype
    assert card.used == server_s and card.peak - server_s < SIZE + CHECKSUM_ROOM and not card.driver.imported
    assert 0 <= counts["used"] - trainer_s - SIZE < 2 << 20 and counts["peak"] - counts["used"] < CHECKSUM_ROOM


def test_a_corrupted_buffer_is_refused_and_its_copy_is_freed(link):
    link.update(0)
    version = link.trainer("publish", 1)
    link.trainer("corrupt")
    gc.collect()
    before = torch.cuda.memory_allocated()
    with pytest.raises(WeightsRefused, match=r"version 1 is refused: .*trainer's checksum") as refusal:
        link.swap(version)
    assert link.serves(0) and refusal.traceback and torch.cuda.memory_allocated() == before
    with pytest.raises(WeightsRefused, match="trainer's checksum"):  # nor does a file that is made from it serve
        link.swap(version, link.join("127.0.0.1"))
    link.update(2)
    assert link.serves(2)


def test_a_version_that_is_overwritten_in_mid_copy_is_refused_and_is_no_failed_trial(link, monkeypatch, caplog):
    version, later = link.trainer("publish", 0), []
    in_mid_copy(monkeypatch, lambda: later.append(link.trainer("publish", 1)))  # so the trainer waits for no server
    with pytest.raises(VersionReplaced, match="moved on"):
        link.swap(version)
    link.swap(later[0])
    assert link.serves(1) and not link.files and not caplog.records


@pytest.mark.parametrize("fault", ["no peer access", "wrong bytes"])
def test_a_failed_trial_is_one_line_and_files_take_over(metered, monkeypatch, caplog, fault):
    def open_handle(handle):
        if fault == "no peer access":
            raise DriverError("cuIpcOpenMemHandle_v2 failed with CUDA_ERROR_PEER_ACCESS_UNSUPPORTED")
        return contextlib.nullcontext(lambda target, offset: target.fill_(1))

    link, card = metered
    monkeypatch.setattr(cuda_ipc, "open_handle", open_handle)
    trainer_s, server_s = link.trainer("counts")["used"], card.used
    for number in range(2):
        card.reset_counts()
        torch.cuda.set_sync_debug_mode("error")
        link.update(number)
        torch.cuda.set_sync_debug_mode("default")
        assert card.peak - server_s < SIZE + CHECKSUM_ROOM and link.serves(number)
    (line,) = caplog.messages
    assert line.startswith("CUDA IPC failed its start-up trial, so this server reads versions from files (")
    assert link.files == [1] and link.trainer("counts")["used"] == trainer_s  # nobody uses its buffer


def test_a_trainer_without_room_for_its_buffer_says_so_once_and_writes_files(tmp_path, caplog):
    with simulate(memory=SIZE + (4 << 20)):
        shard, secret = LocalShard(weights_of(0, CUDA)), Secret.for_new_run(tmp_path)
        with contextlib.closing(Publisher(str(tmp_path), secret, on_gpu=True)) as publisher:
            published = [publisher.publish((0, number), shard) for number in range(2)]
    with simulate():  # a server's GPU then has only the file's checksum to go by
        assert bits(read_version({"shards": published[1:]}, weights_of(5, CUDA))) == bits(weights_of(0))
    (line,) = caplog.messages
    assert "versions go through files" in line and "OUT_OF_MEMORY" in line


def test_a_server_on_the_trainer_s_host_that_needs_host_tensors_gets_a_file(link):
    version = link.trainer("publish", 3)
    assert not link.files
    assert bits(link.receiver.receive(version, weights_of(0))) == bits(weights_of(3)) and link.files == [3]


def test_between_remote_gpus_only_the_changes_pass_through_the_hosts(metered, capsys):
    link, card = metered
    link.trainer("start", str(link.folder), str(link.secret.path), 3)
    link.serving, first, second = weights_of(0, CUDA), link.join(None), link.join(None)
    for number in range(3):
        link.trainer("counts"), card.reset_counts()
        version, old = link.trainer("publish", number), weights_of(max(0, number - 1), CUDA)
        torch.cuda.set_sync_debug_mode("error")
        uploaded = card.copied["to device"]
        link.swap(version | {"relays": [first.relay.address]}, second)
        torch.cuda.set_sync_debug_mode("default")
        # One bfloat16 element in 50 changes, for 6 bytes at each end. The small float32 block goes whole.
        assert card.copied["to device"] - uploaded < SIZE / 15 and card.copied["to host"] == 6 * 8
        assert link.trainer("counts")["to host"] < SIZE / 15 and link.serves(number)
        assert bits(first.receive(version | {"relays": []}, old)) == bits(weights_of(number))
        link.trainer("release", number)
    assert not link.files and not capsys.readouterr().out


def test_a_remote_server_that_joins_late_and_skips_a_version_is_served_from_files(link, capsys):
    late = link.join(None)
    link.swap(link.trainer("publish", 1), late)
    link.trainer("publish", 2)
    link.swap(link.trainer("publish", 3), late)
    assert link.serves(3) and link.files == [1, 3] and not capsys.readouterr().out


def test_a_server_that_dies_in_mid_copy_holds_nobody_up(link, monkeypatch):
    version = link.trainer("publish", 0)
    in_mid_copy(monkeypatch, sys.exit)
    with pytest.raises(SystemExit):
        link.swap(version)
    link.update(1, link.join("127.0.0.1"))
    assert link.serves(1) and not link.files


@pytest.mark.parametrize("trainer", [{}, {"lora": {}}])
def test_a_version_stays_until_the_next_is_asked_for_or_an_update_is_due(tmp_path, tiny_model, trainer):
    run = load_config(write_task(tmp_path, tiny_model, trainer=trainer))
    job = Job(run=run, model_folder=tiny_model, weights_folder=str(tmp_path), digests={})
    secret, published = Secret.for_new_run(tmp_path), []
    with real_or_simulated(), contextlib.ExitStack() as stack:
        rank = Rank(job, 0, "127.0.0.1", None)
        sources, weights = rank.open_publisher(secret, "127.0.0.1", lambda: None, stack), rank.trainer.policy.weights
        writer = stack.enter_context(contextlib.closing(Writer(job, rank, 0, secret, sources)))
        receiver = stack.enter_context(contextlib.closing(Receiver(secret, "127.0.0.1")))
        on_host = empty_on_host(weights)  # IPC does not work within a process, so this server asks for files

        def publish_and_train(number):
            published.append(bits(weights))
            writer.publish(number)
            for _minibatch in range(2):
                writer.wait()
                for tensor in weights.values():
                    tensor.detach().add_(0.01)

        publish_and_train(0)
        overwritten = writer.version(0).result(PATIENCE)
        publish_and_train(1)  # nobody has asked for this version, so the update publishes it first
        published.append(bits(weights))
        writer.publish(2)
        assert list(writer.versions) == [1, 2] and published[0] != published[1] != published[2]
        with pytest.raises(VersionReplaced):
            receiver.receive(overwritten, on_host)
        for number in (1, 2):
            assert bits(receiver.receive(writer.version(number).result(PATIENCE), on_host)) == published[number]
        assert list(writer.versions) == [2]


def test_another_trainer_s_tensors_are_checked_on_the_side_stream_and_sent_from_their_own_gpu(monkeypatch):
    with simulate() as card:
        model, waited_on, block = torch.nn.Linear(2, 2).cuda(), set(), card.block
        tensors = {"weight": torch.ones(2, 2, device=CUDA), "bias": torch.full((2,), torch.nan, device=CUDA)}
        monkeypatch.setattr(card, "block", lambda *a, **k: waited_on.add(torch.cuda.current_stream()) or block(*a, **k))
        with pytest.raises(WeightsRefused, match="bias is not finite"):
            Staging(model).add(tensors)
        assert waited_on == {streams._streams[CUDA]}
        with mock.patch.object(torch.cuda, "current_device", lambda: 3):
            assert sending_device([torch.ones(1)]).index == 3 and sending_device(tensors.values()) == CUDA


def test_the_simulated_driver_refuses_handles_as_cuda_does():
    with simulate():
        memory = ipc.ExportedMemory(8, CUDA)
        for handle, error in ((memory.handle, "INVALID_CONTEXT"), (bytes(64), "INVALID_HANDLE")):  # its own, and none
            with pytest.raises(DriverError, match=error), ipc.open_handle(handle):
                pass
        memory.free()


def test_a_trainer_that_is_killed_in_mid_copy_costs_a_refusal_and_leaves_nothing_mapped(metered, monkeypatch, caplog):
    link, card = metered
    link.update(0)
    version, used = link.trainer("publish", 1), card.used
    link.trainer("corrupt")  # CUDA promises nothing about a dead exporter's memory
    in_mid_copy(monkeypatch, lambda: link.trainer.process.kill() or link.trainer.process.wait(PATIENCE))
    for _ in range(2):
        with pytest.raises(WeightsRefused, match="version 1 is refused: the trainer died"):
            link.swap(version)
    assert link.serves(0) and not card.driver.imported and card.used == used and not caplog.records
