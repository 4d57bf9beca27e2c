"""GPUs on one machine, and groups whose workers belong together."""

import os
import signal

import pytest

from realsys import WorkerFailed
from realsys.errors import ConfigError
from realsys.launch.placement import VISIBLE, visible_gpus
from support.control import alive, probes, running


def placed(name, count=1, **options):
    return probes(name, count, kind="Placed", **options)


def test_each_visible_gpu_is_assigned_once_and_kept_through_a_restart(control, monkeypatch):
    monkeypatch.setenv(VISIBLE, "7,2,GPU-a1,4,5,9")
    controller = control(
        placed("wide", 2, gpus=2, on_failure="restart"), placed("colocated", 5, gpus=1, shares_gpus_with="wide")
    )
    given = controller.group_request("env", {"name": VISIBLE})
    assert [given[f"wide/{index}"] for index in range(2)] == ["7,2", "GPU-a1,4"]
    assert [given[f"colocated/{index}"] for index in range(5)] == ["7", "2", "GPU-a1", "4", "5"]
    os.kill(controller.status()["wide/0"].pid, signal.SIGKILL)
    running(controller, "wide/0", 1)
    assert controller.request("wide/0", "env", {"name": VISIBLE}) == "7,2"
    with pytest.raises(ConfigError, match=r"2 more workers need 1 GPU each: that is 2 in all, and .* has 1 available"):
        controller.start([placed("more", 2, gpus=1)])
    controller.scale("colocated", 4)
    controller.start([placed("more", 2, gpus=1)])
    assert set(controller.group_request("env", {"name": VISIBLE}, worker_regex="more/.*").values()) == {"5", "9"}


@pytest.mark.parametrize(("given", "found"), [("", []), ("-1", []), ("0, 2,-1,1", ["0", "2"]), ("1,", ["1"])])
def test_the_visible_gpus_are_read_as_cuda_reads_them(monkeypatch, given, found):
    monkeypatch.setenv(VISIBLE, given)
    assert visible_gpus() == found


def test_a_lost_rank_restarts_its_group_with_a_new_rendezvous(control):
    controller = control(placed("rank", 3, together=True, on_failure="restart", max_restarts=1), placed("other"))
    for restarts, lost in enumerate(("rank/2", "rank/0"), 1):
        before = {name: each.pid for name, each in controller.status().items()}
        assert set(controller.group_request("meet", worker_regex="rank/.*").values()) == {before["rank/0"]}
        os.kill(before[lost], signal.SIGKILL)
        for index in range(3):
            running(controller, f"rank/{index}", restarts)
        assert [name for name, pid in before.items() if alive(pid)] == ["other/0"]
    with pytest.raises(ConfigError, match="ranks of one job"):
        controller.scale("rank", 2)
    os.kill(controller.status()["rank/2"].pid, signal.SIGKILL)
    with pytest.raises(WorkerFailed, match="rank/2"):
        controller.wait(30)
