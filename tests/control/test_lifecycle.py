"""A worker's states and hooks, and how it is stopped."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from realsys import RealsysError, RemoteError, WorkerDied, WorkerFailed
from support.control import KINDS, PATIENCE, alive, freeze, probes, until

either = pytest.mark.parametrize("kind", KINDS)


def both(config=None, **options):
    return [probes(kind, config=config, kind=kind, **options) for kind in KINDS]


def states(controller):
    return {status.state for status in controller.status().values()}


def test_groups_are_configured_in_order_then_started_and_stopped_in_reverse(control, journal):
    controller = control(probes("a", config=journal.config()), probes("b", config=journal.config(greet="a/0")))
    assert controller.request("b/0", "get", {"name": "greeting"}) == ["a/0", 0]
    journal.wait_for("poll", 2)
    controller.stop()
    assert journal.lines()[:2] == ["a/0 configure", "b/0 configure"]
    assert journal.lines()[4:] == ["b/0 teardown", "a/0 teardown"]
    assert states(controller) == {"COMPLETED"}


@either
def test_pause_reconfigure_start_and_exit(control, journal, kind):
    controller = control(probes(config=journal.config(then="BUSY"), kind=kind))

    def refused(command, state):
        with pytest.raises(RemoteError, match=f"IllegalTransition: w/0 can't {command} while it is {state}"):
            controller.request("w/0", command)

    def polls():
        return controller.request("w/0", "get", {"name": "polls"})

    for command in ("configure", "reconfigure", "start"):
        refused(command, "RUNNING")
    controller.request("w/0", "pause")
    assert states(controller) == {"PAUSED"}
    paused_at = polls()
    for command in ("configure", "pause"):
        refused(command, "PAUSED")
    with pytest.raises(RemoteError, match="bad configure"):
        controller.request("w/0", "reconfigure", {"config": {"fail_in": "configure"}})
    controller.request("w/0", "reconfigure", {"config": journal.config(then="BUSY", new=1)})
    assert controller.request("w/0", "get", {"name": "config"})["new"] == 1
    assert polls() == paused_at
    controller.request("w/0", "start")
    until(lambda: polls() > paused_at + 2)
    controller.request("w/0", "exit")
    controller.wait(PATIENCE)
    assert states(controller) == {"COMPLETED"}
    assert journal.lines("teardown") == ["w/0 teardown"]
    with pytest.raises(WorkerDied, match="has ended as COMPLETED"):
        controller.request("w/0", "ping")


def test_wait_returns_when_the_workers_are_done(control, journal):
    controller = control(*both(journal.config(polls=["BUSY", "BUSY", "DONE"])), probes("idle"))
    controller.wait(PATIENCE, groups=KINDS)
    assert len(journal.lines("teardown")) == 2
    with pytest.raises(TimeoutError, match=r"still running after 0.05 s: idle/0$"):
        controller.wait(0.05)
    with pytest.raises(RealsysError, match="did you mean 'idle'"):
        controller.wait(groups="idel")


def test_an_idle_worker_is_polled_after_a_command_or_a_wake_up(control, journal, gate):
    controller = control(*both(journal.config(polls=["IDLE", "IDLE", "DONE"])))
    journal.wait_for("poll", 2)
    controller.group_request("wake_on", {"path": gate})
    with pytest.raises(TimeoutError):
        controller.wait(0.2)
    assert states(controller) == {"RUNNING"}
    gate.touch()
    controller.wait(PATIENCE)


def test_ping_status_and_interrupt_answer_during_a_long_poll(control, journal):
    controller = control(*both(journal.config(long_poll=True)))
    journal.wait_for("long poll", 2)
    assert set(controller.group_request("ping").values()) == {"pong"}
    assert {status["state"] for status in controller.group_request("status").values()} == {"RUNNING"}
    controller.group_request("interrupt")
    controller.wait(PATIENCE)
    assert states(controller) == {"INTERRUPTED"}
    assert len(journal.lines("teardown")) == 2


def test_an_interrupt_ends_a_poll_that_ignores_it(control, journal):
    controller = control(probes(config=journal.config(hang_in="poll")), stop_timeout=0.5)
    journal.wait_for("poll")
    controller.request("w/0", "interrupt")
    controller.wait(PATIENCE)
    assert states(controller) == {"INTERRUPTED"}
    assert journal.lines("teardown") == ["w/0 teardown"]


@either
@pytest.mark.parametrize("hook", ["configure", "poll", "teardown"])
def test_a_hook_that_raises_ends_the_run_with_its_traceback(control, journal, kind, hook):
    controller = control()
    with pytest.raises(WorkerFailed, match=rf"(?s)w/0 failed: ValueError: bad {hook}.*control_workers.py"):
        controller.start([probes(config=journal.config(fail_in=hook, then="DONE"), kind=kind)])
        controller.wait(PATIENCE)
    assert states(controller) == {"ERROR"}
    assert journal.lines("teardown") == ["w/0 teardown"]


def test_other_ways_to_fail_also_tear_down(control, journal):
    groups = [probes("odd", config=journal.config(then="later"), on_failure="ignore")]
    groups += [probes(kind, 2, journal.config(), kind, on_failure="ignore") for kind in KINDS]
    controller = control(*groups)
    for kind in KINDS:
        os.kill(controller.request(f"{kind}/0", "pid"), signal.SIGTERM)
        with pytest.raises(WorkerDied):
            controller.request(f"{kind}/1", "quit", {"code": 3})
    controller.wait(PATIENCE)
    status = controller.status()
    assert "poll returned 'later'" in status["odd/0"].error
    for kind in KINDS:
        assert (status[f"{kind}/0"].state, status[f"{kind}/0"].error) == ("INTERRUPTED", "it received SIGTERM")
        assert status[f"{kind}/1"].state == "ERROR"
        assert "SystemExit: 3" in status[f"{kind}/1"].error
    assert len(journal.lines("teardown")) == 5


def test_a_configure_that_never_returns_is_named(control, journal):
    controller = control(stop_timeout=1)
    with pytest.raises(WorkerFailed, match=r"w/0 (did not answer 'configure'|failed: it did not join) within 2 s"):
        controller.start([probes(config=journal.config(hang_in="configure"))], timeout=2)
    assert not alive(controller.status()["w/0"].pid)


def test_a_configure_that_makes_progress_outlasts_the_timeout(control, journal, tmp_path):
    config = journal.config(progress_in="configure", hang_in="configure", until=str(tmp_path / "loaded"))
    controller = control()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(controller.start, [probes(config=config)], timeout=2)
        until(lambda: starting.done() or journal.lines("asked"))  # it is asked only once the timeout has passed
        (tmp_path / "loaded").touch()
        starting.result()
    assert controller.status()["w/0"].state == "RUNNING"


@either
def test_a_call_that_comes_before_configure_waits_for_it(control, journal, gate, kind):
    controller = control()
    groups = [probes("slow", config=journal.config(hang_in="configure", until=gate)), probes("w", 1, {"a": 1}, kind)]
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(controller.start, groups)
        until(lambda: controller.worker_names("w"))
        early = controller.submit("w/0", "get", {"name": "config"})
        with pytest.raises(RemoteError, match="can't start while it is READY and not configured"):
            controller.request("w/0", "start")
        assert not early.done()
        gate.touch()
        starting.result()
    assert early.result() == {"a": 1}


def test_stopping_goes_from_a_request_to_sigterm_to_sigkill(control, journal, gate):
    controller = control(probes(count=4, config=journal.config()), stop_timeout=1)
    pids = controller.group_request("pid")
    controller.request("w/2", "ignore_sigterm")
    calls = controller.group_submit("block", {"until": gate}, worker_names=["w/1", "w/2"])
    journal.wait_for("block", 2)
    freeze(pids["w/3"])
    controller.stop()
    assert not any(map(alive, pids.values()))
    assert journal.lines("SIGTERM") == ["w/2 SIGTERM"]
    assert {"w/0 teardown", "w/1 teardown"} <= set(journal.lines("teardown"))
    assert [controller.status()[f"w/{i}"].state for i in range(3)] == ["COMPLETED", "INTERRUPTED", "INTERRUPTED"]
    assert all(isinstance(call.exception(), WorkerDied) for call in calls.values())


def test_a_workers_children_end_with_it(control):
    controller = control(probes(count=2, on_failure="ignore"))
    children, daemons = controller.group_request("have_children"), controller.group_request("have_daemon")
    controller.request("w/0", "exit")
    with pytest.raises(WorkerDied):
        controller.request("w/1", "die")
    controller.wait(PATIENCE)
    until(lambda: not any(map(alive, [*children["w/0"], *children["w/1"], daemons["w/1"]])))
    controller.close()
    assert not alive(daemons["w/0"])


def test_a_workers_fork_does_not_inherit_its_signal_handlers(control):
    assert set(control(*both()).group_request("terminate_a_fork").values()) == {-signal.SIGTERM}


def test_a_log_keeps_what_a_worker_printed(control, tmp_path):
    controller = control(probes(), log_dir=tmp_path / "logs")
    controller.request("w/0", "say", {"text": "hello\n"})
    pid = controller.request("w/0", "pid")
    controller.close()
    lines = (tmp_path / "logs" / "w_0.log").read_text().splitlines()
    assert lines == [f"[controller] started as pid {pid}", "hello", "[controller] ended as COMPLETED"]


def test_a_closed_controller_refuses_work_and_still_has_a_status(control):
    controller = control(probes())
    pool = controller.pool("w")
    calls = [pool.submit("promise", timeout=None) for _ in range(3)]
    controller.close()
    controller.close()
    assert all(isinstance(call.exception(PATIENCE), WorkerDied) for call in calls)
    assert states(controller) == {"COMPLETED"}
    for retries in (0, 1):
        with pytest.raises(WorkerDied):
            controller.request("w/0", "ping", retries=retries)
    with pytest.raises(RealsysError, match="closed"):
        controller.start([probes("late")])
