"""Workers that someone else starts, second panels, and a Redis that restarts under them."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from realsys import RemoteError, WorkerDied, WorkerFailed, make_control
from realsys.errors import ConfigError
from realsys.name_resolve import open_store
from realsys.run_worker import run_worker
from support.control import PATIENCE, alive, finished, freeze, probes, running, until

CONTROLLER = """
import json, sys
from realsys import WorkerGroup, make_controller
with make_controller("zmq", "exp", "trial", heartbeat_timeout=1) as controller:
    controller.start([WorkerGroup("w", "support.control_workers:Probe", 1, json.loads(sys.argv[1]), external=True)])
    print("running")
    sys.stdin.readline()
"""


@pytest.fixture
def url(redis_server, monkeypatch):
    monkeypatch.setenv("REALSYS_NAME_STORE", redis_server.url)
    return redis_server.url


@pytest.fixture
def by_hand(python, url):
    def start(name="w/0", *more, kind="support.control_workers:Probe"):
        flags = f"--worker-type {kind} --experiment-name exp --trial-name trial --worker-server-type zmq"
        return python("-m", "realsys.run_worker", *flags.split(), "--worker-name", name, *more)

    return start


def start_controller(python, config):
    process = python("-c", CONTROLLER, json.dumps(config))
    assert process.stdout.readline() == "running\n"
    return process


def test_workers_join_before_or_after_the_controller(control, by_hand, url, redis_server, journal):
    early = by_hand("w/0")
    until(lambda: redis_server.ask("pubsub_numpat"))
    controller = control(probes("own"), name_store=url)
    late = by_hand("w/1", kind="support.control_workers:AsyncProbe")
    controller.start([probes(count=2, config=journal.config(), external=True)])
    assert controller.group_request("pid", worker_regex="w/.*") == {"w/0": early.pid, "w/1": late.pid}
    assert controller.request("own/0", "ask", {"name": "w/1", "command": "whoami"}) == ["w/1", 1]
    assert controller.status()["w/0"].pid == early.pid
    children = controller.request("w/0", "have_children")
    controller.stop()
    assert finished(early) == finished(late) == (0, "", "")
    assert len(journal.lines("teardown")) == 2
    until(lambda: not any(map(alive, children)))


def test_a_worker_that_cannot_join_says_why(control, by_hand, url):
    first = by_hand()
    controller = control(probes("own"), probes(external=True), name_store=url)
    complaints = {
        "w/0 is already running, as pid": by_hand("w/0"),
        "expects no worker 'w/1'": by_hand("w/1"),
        "external=True": by_hand("own/0"),
        "its group and an index": by_hand("w"),
        "has no 'Prob'; did you mean 'Probe'": by_hand(kind="support.control_workers:Prob"),
        "no controller of exp/other answered": by_hand("w/0", "--trial-name=other", "--join-timeout=0.1"),
    }
    for complaint, process in complaints.items():
        code, _, errors = finished(process)
        assert code == 1
        assert complaint in errors
        assert "Traceback" not in errors
    assert controller.request("w/0", "pid") == first.pid


def test_a_worker_that_never_joins_is_named(control):
    with pytest.raises(WorkerFailed, match=r"w/0 failed: it did not join within 0\.1 s"):
        control().start([probes(external=True)], timeout=0.1)


def test_an_external_workers_failure_is_reported_by_it_and_by_the_controller(control, by_hand, url):
    worker = by_hand()
    with pytest.raises(WorkerFailed, match="bad poll"):
        control(probes(config={"fail_in": "poll"}, external=True), name_store=url).wait(PATIENCE)
    code, _, errors = finished(worker)
    assert code == 1
    assert "w/0 failed: ValueError: bad poll" in errors


def test_a_lost_workers_slot_goes_to_its_replacement(control, by_hand, url):
    killed = by_hand()
    controller = control(probes(external=True, on_failure="restart", backoff=0), name_store=url, heartbeat_timeout=1)
    killed.kill()
    until(lambda: controller.status()["w/0"].state == "LOST")
    frozen = by_hand()
    assert running(controller, "w/0", restarts=1).pid == frozen.pid
    with make_control("zmq", "exp", "trial") as panel:
        panel.request("w/0", "echo")
        freeze(frozen.pid)
        with pytest.raises(WorkerDied):  # although the controller can't kill an external worker
            panel.request("w/0", "echo", timeout=None)
        assert by_hand().pid == panel.request("w/0", "pid", retries=1)
    frozen.send_signal(signal.SIGCONT)
    code, _, errors = finished(frozen)
    assert code == 1
    assert "given it up" in errors


@pytest.mark.parametrize(("number", "hang_in"), [(signal.SIGKILL, "poll"), (signal.SIGSTOP, None)])
def test_a_worker_exits_when_its_controller_is_gone(python, by_hand, journal, number, hang_in):
    worker = by_hand()
    start_controller(python, journal.config(hang_in=hang_in)).send_signal(number)
    code, _, errors = finished(worker)
    assert code == 1
    assert "its controller is gone" in errors
    assert journal.lines("teardown") == ["w/0 teardown"]


def test_a_worker_skips_a_dead_controllers_lease(python, control, by_hand, url):
    by_hand()
    dead = start_controller(python, {})
    dead.kill()
    dead.wait()
    worker = by_hand()
    time.sleep(0.5)  # either order must work; this makes the harder one likely
    assert control(probes(external=True), name_store=url).request("w/0", "pid") == worker.pid


def test_run_worker_leaves_its_host_process_as_it_was(control, url):
    """First in another thread, then in the main one."""
    handler = signal.getsignal(signal.SIGTERM)
    controller = control(name_store=url)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander, ThreadPoolExecutor() as threads:
        threaded_worker = threads.submit(run_worker, "support.control_workers:AsyncProbe", "exp", "trial", "a/0", "zmq")
        controller.start([probes("a", config={"then": "DONE"}, external=True)])
        assert threaded_worker.result(PATIENCE) == "COMPLETED"
        threads.submit(controller.start, [probes("b", config={"then": "DONE"}, external=True)])
        assert run_worker("support.control_workers:Probe", "exp", "trial", "b/0", "zmq") == "COMPLETED"
        assert bystander.poll() is None
    assert controller.status()["b/0"].pid == os.getpid()
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_second_panel_drives_a_live_run_and_leaves_it_alone(control, url):
    with pytest.raises(ConfigError, match="no run exp/trial"):
        make_control("zmq", "exp", "trial")
    controller = control(probes(), name_store=url)
    with make_control("zmq", "exp", "trial") as panel:
        panel.scale("w", 2)
        assert panel.pool("w").map("whoami", [{}] * 2) == [["w/0", 0], ["w/1", 1]]
        panel.request("w/0", "pause")
        assert [status.state for status in panel.status().values()] == ["PAUSED", "RUNNING"]
        with pytest.raises(RemoteError, match="no group 'x'"):
            panel.scale("x", 1)
        watch = panel.watch("w/1")
        panel.request("w/1", "ping")  # sent after the watch on the same connection, so the watch has arrived
        panel.scale("w", 1)
        assert watch.result(PATIENCE) == {"state": "COMPLETED", "error": None}
        unanswered = panel.submit("w/0", "promise", timeout=None)
    assert isinstance(unanswered.exception(PATIENCE), WorkerDied)
    with pytest.raises(WorkerDied, match="closed"):
        panel.request("w/7", "ping")
    assert controller.status()["w/0"].state == "PAUSED"


def test_a_run_goes_on_while_redis_is_down_and_after_it_restarts_empty(control, by_hand, url, redis_server):
    outsider = by_hand()
    controller = control(probes("own", 2, on_failure="restart"), probes(external=True), name_store=url)
    with open_store(url) as store:
        names = store.find_subtree("exp")
        redis_server.kill()
        assert controller.request("own/0", "ask", {"name": "w/0", "command": "pid"}) == outsider.pid
        assert controller.request("w/0", "peer_names") == ["own/0", "own/1", "w/0"]
        controller.submit("own/1", "die").exception()
        redis_server.start()
        pid = running(controller, "own/1", restarts=1).pid
        until(lambda: store.find_subtree("exp") == names)
    with make_control("zmq", "exp", "trial") as panel:
        assert panel.request("own/1", "pid", retries=1) == pid
