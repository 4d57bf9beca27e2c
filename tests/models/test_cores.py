from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from realsys.config import Job
from realsys.config.file import load_config
from realsys.launch.resources import SHARED_CORES, cpu_quotas
from realsys.models.cpu import cores
from realsys.runs.worker_groups import worker_groups
from support.control import until
from support.tiny import WORDS, make_model, write_task


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """A trainer and two servers on eight cores."""
    monkeypatch.setenv(SHARED_CORES, "1")
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    before = torch.get_num_threads()
    yield [cores.Cores(torch.device("cpu"), str(tmp_path), slot) for slot in range(3)]
    torch.set_num_threads(before)


def claimed(worker):
    worker.claim()
    return torch.get_num_threads()


def test_busy_workers_share_the_cores(workers, tmp_path):
    trainer, first, second = workers
    assert [claimed(each) for each in (first, second, first)] == [8, 4, 4]
    assert [claimed(each) for each in workers] == [4, 2, 2]
    first.release()
    assert first.run_on_spare_core(torch.get_num_threads) == 1
    assert [claimed(each) for each in (trainer, second)] == [4, 4]
    cores.Cores(torch.device("cpu"), str(tmp_path), 2)  # in place of one that was killed while busy
    assert claimed(trainer) == 8


def test_background_work_begins_once_the_step_has_left_it_a_core(workers):
    _, server, _ = workers
    assert claimed(server) == 8
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(server.run_on_spare_core, torch.get_num_threads)
        until(lambda: server._background)
        assert not wait([work], 0.1).done
        assert claimed(server) == 7
        assert work.result(5) == 1
    assert claimed(server) == 8


def test_the_trainer_releases_cores_during_a_pass(workers):
    trainer, server, _ = workers
    trainer.claim_between_layers(model := make_model())
    loss = model(torch.tensor([[5, 6]])).logits.sum()
    assert torch.get_num_threads() == 8
    server.claim()
    torch.set_num_threads(8)
    loss.backward()
    assert torch.get_num_threads() == 4


def test_a_thread_count_set_by_the_user_is_kept(tmp_path, tiny_model, monkeypatch):
    def sharing(**workers):
        run = load_config(write_task(tmp_path, tiny_model, workers=workers))
        job = Job(run=run, model_folder=tiny_model, weights_folder=str(tmp_path), digests={})
        return [group.name for group in worker_groups(job) if SHARED_CORES in group.env]

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert sharing() == ["generation_server", "model_worker"]
    assert not sharing(model_worker={"env": {"OMP_NUM_THREADS": "3"}})


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, [3]),
        ("2:cpu,cpuacct:/hidden", {"cpu,cpuacct/cpu.cfs_quota_us": "50\n", "cpu,cpuacct/cpu.cfs_period_us": "25"}, [2]),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_of_cgroups(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path / "membership", tmp_path)) == expected


def test_recorded_thread_counts_are_used_again(workers, monkeypatch):
    trainer, server, _ = workers
    monkeypatch.setattr(trainer, "_total", 2)
    trainer.claim_between_layers(model := make_model())
    ids = torch.randint(len(WORDS), (40, 100), generator=torch.Generator().manual_seed(0))

    def step(replayed=None, server_starts=False):
        server.release()
        with trainer.recording(replayed) as threads:
            loss = model(ids).logits.square().sum()
            if server_starts:
                server._busy[1] = 1
            gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
            assert torch.get_num_threads() == threads[-1][0]
        return threads, gradient

    threads, gradient = step(server_starts=True)
    assert threads == [[2, 3], [1, 2]] and step()[0] == [[2, 5]]
    again = step(threads)
    assert again[0] == threads and torch.equal(again[1], gradient)
