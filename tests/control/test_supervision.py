"""Crashes, freezes, restarts and scaling."""

import os
import signal
import time

import psutil
import pytest

from realsys import RealsysError, RemoteError, RequestTimeout, WorkerDied, WorkerFailed
from realsys.name_resolve import open_store
from support.control import PATIENCE, alive, freeze, probes, running, until


def crash(controller, name="w/0"):
    with pytest.raises(WorkerDied):
        controller.request(name, "die", timeout=None)


def test_a_crash_fails_its_calls_and_ends_the_run(control, journal):
    controller = control(probes(count=2, config=journal.config()), heartbeat_timeout=100 * PATIENCE)
    controller.request("w/0", "say", {"text": "last words\n", "stream": "stderr"})
    pending, watch = controller.submit("w/0", "promise", timeout=None), controller.watch("w/0")
    crash(controller)
    assert all(isinstance(call.exception(PATIENCE), WorkerDied) for call in (pending, watch))
    with pytest.raises(WorkerFailed, match=r"(?s)w/0 failed: its process was killed by SIGKILL.*last words"):
        controller.wait(PATIENCE)
    assert [status.state for status in controller.status().values()] == ["LOST", "INTERRUPTED"]
    assert journal.lines("teardown") == ["w/1 teardown"]


def test_a_failure_that_nobody_waited_for_is_raised_at_the_end_of_the_block(control):
    with pytest.raises(WorkerFailed, match="exited with code 0"), control(probes()) as controller:
        controller.submit("w/0", "quit", {"code": 0, "abruptly": True})
        until(lambda: controller.status()["w/0"].state == "LOST")


def test_a_frozen_worker_is_replaced_and_a_busy_one_is_not(control):
    controller = control(probes(count=2, on_failure="restart"), heartbeat_timeout=1)
    pids = controller.group_request("pid")
    busy = controller.submit("w/1", "hog", {"seconds": 3})
    freeze(pids["w/0"])
    with pytest.raises(WorkerDied):
        controller.request("w/0", "echo", timeout=None)
    assert "no heartbeat for 1 s" in running(controller, "w/0", restarts=1).error
    assert not alive(pids["w/0"])
    busy.result()
    assert running(controller, "w/1", restarts=0).pid == pids["w/1"]


def test_a_restarted_worker_is_configured_anew_and_found_by_its_peers(control, journal):
    controller = control(probes(count=2, config=journal.config(), on_failure="restart"))
    ask = {"name": "w/0", "command": "pid"}
    first = controller.request("w/1", "ask", ask)
    crash(controller)
    second = controller.request("w/1", "ask", {**ask, "retries": 1})
    assert first != second == running(controller, "w/0", restarts=1).pid
    assert controller.request("w/1", "ask", ask) == second
    assert journal.lines("w/0 configure") == ["w/0 configure"] * 2
    assert journal.lines("die") == ["w/0 die"]  # nobody asked for it to be repeated


def test_a_call_is_retried_as_often_as_its_caller_asked(control, journal, gate):
    controller = control(probes(config=journal.config(), on_failure="restart", backoff=0))
    assert controller.request("w/0", "die", {"unless": gate}, retries=1) == running(controller, "w/0", 1).pid
    with pytest.raises(RemoteError):
        controller.request("w/0", "fail", retries=5)
    with pytest.raises(WorkerDied):
        controller.request("w/0", "die", retries=1)
    assert len(journal.lines("die")) == 4


def test_restarts_back_off_and_run_out(control):
    controller, started = control(), time.monotonic()
    with pytest.raises(WorkerFailed, match=r"after 3 restarts in a row\) ValueError: bad poll"):
        controller.start([probes(config={"fail_in": "poll"}, on_failure="restart", backoff=0.5)])
        controller.wait(PATIENCE)
    assert time.monotonic() - started > 0.5 + 1.0
    assert controller.status()["w/0"].restarts == 3


def test_a_backoff_delays_neither_a_deadline_nor_a_stop(control):
    controller = control(probes(on_failure="restart", backoff=100 * PATIENCE))
    crash(controller)
    running(controller, "w/0", restarts=1)
    crash(controller)
    with pytest.raises(RequestTimeout, match="did not come back"):
        controller.request("w/0", "ping", timeout=0.3, retries=9)
    controller.stop()
    assert controller.status()["w/0"].restarts == 1


def test_a_stable_period_resets_the_restart_budget(control):
    controller = control(probes(on_failure="restart", max_restarts=1, stable_after=0))
    for restarts in (1, 2):
        crash(controller)
        running(controller, "w/0", restarts)


def test_a_first_configure_that_fails_is_not_tried_again(control, journal):
    with pytest.raises(WorkerFailed, match="bad configure"):
        control(probes(config=journal.config(fail_in="configure"), on_failure="restart"))
    assert journal.lines("configure") == ["w/0 configure"]


def test_a_run_can_carry_on_without_a_worker(control, caplog):
    controller = control(probes(count=2, on_failure="ignore"))
    pool = controller.pool("w")
    crash(controller)
    until(lambda: "w/0 failed, and the run continues" in caplog.text)
    assert controller.group_request("ping") == {"w/1": "pong"}
    assert pool.map("whoami", [{}] * 3) == [["w/1", 1]] * 3
    with pytest.raises(WorkerDied, match="has ended as LOST"):
        controller.request("w/0", "ping", retries=3)
    with open_store(controller.name_store) as store:
        until(lambda: len(store.find_subtree("exp")) == 2)
    with pytest.raises(RemoteError, match="WorkerDied: w/0 has ended as LOST"):
        controller.request("w/1", "ask", {"name": "w/0", "command": "ping"})
    controller.scale("w", 2)
    assert controller.request("w/0", "ping") == "pong"


def test_the_policy_holds_for_a_crash_in_the_first_poll(control):
    controller = control(probes(count=3, config={"crash_in": "poll"}, on_failure="ignore"))
    controller.wait(PATIENCE)
    assert {status.state for status in controller.status().values()} == {"LOST"}


def test_a_pool_retries_a_call_on_another_worker_only_on_request(control, gate):
    controller = control(probes(count=2, on_failure="ignore"))
    pool = controller.pool("w")
    assert pool.request("die", {"unless": gate}, retries=1) == controller.request("w/1", "pid")
    with pytest.raises(WorkerDied):
        pool.request("die")
    controller.wait(PATIENCE)
    with pytest.raises(RequestTimeout, match="w has had no live worker"):
        pool.request("ping", timeout=0.1)
    waiting = pool.submit("ping")
    controller.scale("w", 1)
    assert waiting.result() == "pong"


def test_a_group_grows_and_shrinks(control, journal):
    controller = control(probes(count=0, config=journal.config()))
    controller.scale("w", 3)
    pids = controller.group_request("pid")
    assert list(pids) == ["w/0", "w/1", "w/2"]
    controller.scale("w", 1)
    assert controller.group_request("pid") == {"w/0": pids["w/0"]}
    assert list(controller.status()) == ["w/0"]
    assert sorted(journal.lines("teardown")) == ["w/1 teardown", "w/2 teardown"]
    with pytest.raises(RealsysError, match="no group 'x'"):
        controller.scale("x", 1)
    with pytest.raises(RealsysError, match="whole number"):
        controller.scale("w", -1)


def test_a_failure_to_grow_leaves_the_run_as_it_was(control):
    controller = control(probes(worker_config={2: {"fail_in": "configure"}}))
    with pytest.raises(WorkerFailed, match="w/2 failed: ValueError"):
        controller.scale("w", 3)
    assert controller.group_request("ping") == {"w/0": "pong"}
    controller.scale("w", 2)
    os.kill(controller.request("w/1", "pid"), signal.SIGKILL)
    with pytest.raises(WorkerFailed, match="w/1"):
        controller.wait(PATIENCE)


def test_restarts_leak_no_descriptors(control):
    controller = control(probes(on_failure="restart", stable_after=0))
    controller.request("w/0", "echo")
    before = psutil.Process().num_fds()
    for restarts in (1, 2, 3):
        crash(controller)
        running(controller, "w/0", restarts)
    controller.request("w/0", "echo")
    until(lambda: psutil.Process().num_fds() <= before, 10)


def test_an_observer_that_raises_does_not_end_the_run(control, caplog):
    controller, seen = control(), []
    controller.supervisor.on_change = lambda rows: (seen.extend(row["state"] for row in rows), 1 / 0)
    controller.start([probes()])
    controller.stop()
    assert list(dict.fromkeys(seen)) == ["READY", "RUNNING", "COMPLETED"]
    assert "ZeroDivisionError" in caplog.text
