"""Authentication, and what a worker does with bad input. All traffic goes to the tests' own workers, on loopback."""

import contextlib
import os
import random
import socket

import psutil
import pytest
import zmq

from realsys import RemoteError, WorkerDied, make_control, make_controller, make_server
from realsys.addresses import bind_host
from realsys.control import wire
from realsys.control.client import Client
from realsys.control.errors import MessageError, WrongSecret
from realsys.control.security import Secret
from realsys.errors import ConfigError
from realsys.name_resolve import open_store
from support.control import KINDS, PATIENCE, finished, freeze, probes, until

ID = b"12345678"
either = pytest.mark.parametrize("name", [f"{kind}/0" for kind in KINDS])


@pytest.fixture(scope="module")
def run():
    with make_controller("zmq", "exp", "guarded") as controller:
        controller.start([probes(kind, kind=kind) for kind in KINDS])
        yield controller


@pytest.fixture
def other_secret(tmp_path):
    return Secret.for_new_run(str(tmp_path))


@contextlib.contextmanager
def dealer(endpoint, server_key=None, keys=None):
    """A bare socket, and the monitor that tells when its connection is closed."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as bare:
        bare.linger, bare.rcvtimeo, bare.reconnect_ivl = 0, int(PATIENCE * 1000), 1_000_000
        if server_key:
            bare.curve_serverkey, (bare.curve_publickey, bare.curve_secretkey) = server_key, keys
        with bare.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            bare.connect(endpoint)
            yield bare, monitor
            bare.disable_monitor()


def admitted(run, endpoint):
    return dealer(endpoint, run._secret.server_keys[0], run._secret.client_keys)


def listening_hosts(pid):
    return {link.laddr.ip for link in psutil.Process(pid).net_connections() if link.status == psutil.CONN_LISTEN}


def test_by_default_everything_listens_on_loopback(run):
    for pid in (os.getpid(), *run.group_request("pid").values()):
        assert listening_hosts(pid) == {"127.0.0.1"}


def test_each_run_has_a_private_secret_that_is_not_published(run, control):
    second = control()
    paths = [run._secret.path, second._secret.path]
    assert run._secret.http_token != second._secret.http_token
    assert [os.stat(path).st_mode & 0o777 for path in paths] == [0o600, 0o600]
    worker = psutil.Process(run.request("Probe/0", "pid"))
    with open(paths[0]) as file, open_store(run.name_store) as store:
        assert file.read() not in repr([store.get_subtree("exp"), worker.cmdline(), worker.environ()])
    second.close()
    assert not os.path.exists(paths[1])


def test_another_runs_secret_is_refused_by_name(run, other_secret):
    with contextlib.closing(Client(other_secret)) as client:
        for endpoint in run._address("Probe/0"):
            error = client.call(endpoint, "Probe/0", "ping", {}, None).exception(PATIENCE)
            assert isinstance(error, WrongSecret)
            assert other_secret.path in str(error)
    assert run.request("Probe/0", "echo", {"value": 1}) == 1


def test_a_process_with_the_wrong_secret_says_so_and_exits(run, other_secret, python):
    env = {"REALSYS_NAME_STORE": run.name_store, "REALSYS_SECRET_FILE": other_secret.path}
    panel = python("-c", "import realsys; realsys.make_control('zmq', 'exp', 'guarded')", env=env)
    flags = "--worker-type support.control_workers:Probe --experiment-name exp --trial-name guarded --worker-name w/0"
    worker = python("-m", "realsys.run_worker", *flags.split(), env=env)
    for process in (panel, worker):
        code, _, errors = finished(process)
        assert code == 1
        assert f"secret differs from the one in {other_secret.path}. Set REALSYS_SECRET_FILE" in errors


def test_a_death_in_mid_handshake_is_not_taken_for_a_wrong_secret(control):
    controller = control(probes(on_failure="ignore"))
    worker = psutil.Process(controller.request("w/0", "pid"))
    freeze(worker.pid)
    with make_control("zmq", "exp", "trial", controller.name_store) as panel:
        before = len(psutil.Process().net_connections())
        call = panel.submit("w/0", "echo")
        until(lambda: len(psutil.Process().net_connections()) > before)
        worker.kill()
        assert isinstance(call.exception(), WorkerDied)


@pytest.mark.parametrize("curve", [False, True], ids=["unencrypted", "unknown client key"])
def test_a_client_without_the_runs_keys_is_not_served(run, tmp_path, curve):
    keys = (run._secret.server_keys[0], zmq.curve_keypair()) if curve else ()
    with dealer(run._address("Probe/0").commands, *keys) as (bare, monitor):
        bare.send_multipart(wire.encode(ID, ["die", {}]))
        assert monitor.poll(PATIENCE * 1000)
        assert not bare.poll(0)
    assert run.request("Probe/0", "echo", {"value": 1}) == 1


@either
def test_malformed_and_truncated_frames_are_refused(run, name):
    (good,) = wire.encode(ID, ["ping", {"value": "text"}])
    rng = random.Random(0)
    messages = [[good[:length]] for length in range(len(good))] + [[good, b"extra"], [good + b"extra"]]
    messages += [wire.encode(ID, value) for value in (None, [1, {}], ["echo", []], ["echo", {}, 1])]
    messages += [[ID + rng.randbytes(rng.randrange(30)) for _ in range(rng.randrange(1, 4))] for _ in range(200)]
    for endpoint in (*run._address(name), *run._directory.run.address):
        with admitted(run, endpoint) as (bare, _):
            for message in messages:
                bare.send_multipart(message)
                assert b"MessageError" in bare.recv()
    assert run.request(name, "echo", {"value": 1}) == 1
    assert run.status()[name].state == "RUNNING"


@either
def test_bytes_that_are_not_zeromq_do_no_harm(run, name):
    for endpoint in run._address(name):
        for data in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" + bytes(8) + b"\x7f\x03", random.Random(0).randbytes(999)):
            with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as plain:
                plain.sendall(data)
    assert run.request(name, "echo", {"value": 1}) == 1


def test_an_oversized_message_is_refused_at_either_end(run):
    with pytest.raises(MessageError, match="over the limit of 256 MiB"):
        run.request("Probe/0", "echo", {"value": bytes(wire.MAX_MESSAGE_BYTES)})
    with admitted(run, run._address("Probe/0").commands) as (bare, monitor):
        bare.send(bytes(wire.MAX_MESSAGE_BYTES + 1000), copy=False)
        assert monitor.poll(PATIENCE * 1000)
    assert run.request("Probe/0", "echo", {"value": 1}) == 1


def test_the_controller_refuses_unknown_commands(run):
    for endpoint in run._directory.run.address:
        with pytest.raises(RemoteError, match="no command 'close'"):
            run._client.call(endpoint, "the controller", "close", {}, PATIENCE).result()


def test_a_run_works_over_ipv6(control):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    controller = control(probes(count=2, on_failure="ignore"), interface="::1")
    assert listening_hosts(controller.request("w/0", "ask", {"name": "w/1", "command": "pid"})) == {"::1"}
    with pytest.raises(RemoteError, match="WorkerDied"):
        controller.request("w/0", "ask", {"name": "w/1", "command": "die"})


def test_an_interface_is_a_name_or_one_address():
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    assert bind_host(loopback) == bind_host("127.0.0.1") == bind_host(None) == "127.0.0.1"
    for interface, complaint in (("0.0.0.0", "name one"), ("::", "name one"), ("no-such", "no network interface")):
        with pytest.raises(ConfigError, match=complaint):
            bind_host(interface)


def test_a_given_secret_file_is_used_and_kept(control, other_secret, monkeypatch):
    monkeypatch.setenv("REALSYS_SECRET_FILE", other_secret.path)
    with control(probes()) as controller, contextlib.closing(Client(other_secret)) as client:
        assert client.call(controller._address("w/0").urgent, "w/0", "ping", {}, PATIENCE).result() == "pong"
    assert os.path.exists(other_secret.path)


def test_a_weak_or_missing_secret_is_refused(control, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="set REALSYS_SECRET_FILE"):
        make_server("zmq")
    monkeypatch.setenv("REALSYS_SECRET_FILE", str(tmp_path / "secret"))
    with pytest.raises(ConfigError, match="can't be read"):
        control()
    (tmp_path / "secret").write_text("hunter2\n")
    with pytest.raises(ConfigError, match="too short"):
        control()


def test_a_secret_file_named_by_the_store_must_be_private(other_secret):
    assert Secret.for_live_run(other_secret.path).http_token == other_secret.http_token
    os.chmod(other_secret.path, 0o644)
    with pytest.raises(ConfigError, match="secret can't be found"):
        Secret.for_live_run(other_secret.path)
