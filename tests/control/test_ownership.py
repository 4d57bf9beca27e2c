"""No process outlives its controller, and a dead run's entries in the name store are ignored."""

import json
import signal

import psutil
import pytest

from realsys import RealsysError, make_control
from realsys.control.errors import UnknownWorker
from realsys.errors import ConfigError
from realsys.name_resolve import open_store
from support.control import PATIENCE, alive, finished, freeze, probes, until

SCRIPT = """
import json, signal, sys
from realsys import WorkerGroup, make_controller
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
with make_controller("zmq", "exp", "trial") as controller:
    controller.start([WorkerGroup("w", "support.control_workers:Probe", 2, json.loads(sys.argv[1]))])
    controller.request("w/0", "have_children")
    print("running", controller.request("w/1", "have_daemon"))
    sys.stdin.readline()
"""


def launch(python, config=None, **env):
    return python("-c", SCRIPT, json.dumps(config or {}), env=env)


def descendants(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def up(process):
    """Wait until the script's workers run, and return all the processes that it owns."""
    word, daemon = process.stdout.readline().split()
    assert word == "running"
    return [*descendants(process), int(daemon)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("moment", ["spawning", "configuring", "running"])
def test_a_signalled_controller_leaves_nothing(python, journal, tmp_path_factory, number, moment):
    scratch = tmp_path_factory.mktemp("t")
    process = launch(python, journal.config(hang_in=moment == "configuring" and "configure"), TMPDIR=str(scratch))
    if moment == "spawning":
        until(lambda: len(descendants(process)) >= 3)
    if moment == "configuring":
        journal.wait_for("configure", 2)
    owned = up(process) if moment == "running" else []
    if number != signal.SIGINT:  # a resumed process may deliver SIGINT to any thread, where Python would not act on it
        freeze(process.pid)  # so that the list is complete
    owned += descendants(process)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert process.wait(PATIENCE) == -number
    until(lambda: not any(map(alive, owned)), 10)
    assert list(scratch.iterdir()) == []
    if moment != "spawning":
        assert len(journal.lines("teardown")) == 2


def test_workers_that_are_frozen_or_ignore_sigterm_die_with_a_killed_controller(python, tmp_path):
    url = (tmp_path / "names").as_uri()
    process = launch(python, REALSYS_NAME_STORE=url)
    owned = up(process)
    with make_control("zmq", "exp", "trial", url) as panel:
        panel.request("w/0", "ignore_sigterm")
        panel.submit("w/0", "hog", {"seconds": 600})
        freeze(panel.request("w/1", "pid"))
    process.kill()
    until(lambda: not any(map(alive, owned)), 10)


def test_a_script_that_never_closes_its_controller_still_exits_cleanly(python, journal):
    script = "import realsys, sys; c = realsys.make_controller('zmq', 'e', 't')\n"
    script += f"c.start([realsys.WorkerGroup('w', 'support.control_workers:Probe', config={journal.config()})])"
    assert finished(python("-c", script)) == (0, "", "")
    assert journal.lines("teardown") == ["w/0 teardown"]


def test_a_killed_runs_stale_names_are_ignored(python, control, redis_server):
    killed = launch(python, REALSYS_NAME_STORE=redis_server.url)
    owned = up(killed)
    with pytest.raises(ConfigError, match="exp/trial is running"):
        control(name_store=redis_server.url)
    killed.kill()
    until(lambda: not any(map(alive, owned)), 10)
    with open_store(redis_server.url) as store:
        assert len(store.find_subtree("exp/trial")) == 3  # their leases have not lapsed
    with pytest.raises(RealsysError, match=r"secret can't be found"):
        make_control("zmq", "exp", "trial", redis_server.url)

    controller = control(probes(), name_store=redis_server.url)
    with make_control("zmq", "exp", "trial", redis_server.url) as panel:
        assert panel.group_request("pid") == {"w/0": controller.status()["w/0"].pid}
        with pytest.raises(UnknownWorker):
            panel.request("w/1", "ping")
    controller.close()
    again = launch(python, REALSYS_NAME_STORE=redis_server.url)
    up(again)
    assert finished(again) == (0, "", "")
