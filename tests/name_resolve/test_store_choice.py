"""Which store a controller uses."""

import logging
import os
import shutil
import tempfile

import psutil
import pytest

from realsys import WorkerGroup, make_controller
from realsys.name_resolve import NameStoreError, open_store
from support.control import alive, needs_redis, refusing_port, until


@pytest.fixture(autouse=True)
def no_store_given(monkeypatch, caplog):
    monkeypatch.delenv("REALSYS_NAME_STORE", raising=False)
    caplog.set_level(logging.INFO, "realsys")


def private_servers():
    return [child for child in psutil.Process().children() if "-server" in child.name() and alive(child.pid)]


def check_peers_find_each_other(controller):
    controller.start([WorkerGroup("w", "support.control_workers:Probe", count=2)])
    assert controller.request("w/0", "ask", {"name": "w/1", "command": "whoami"}) == ["w/1", 1]


def test_a_given_url_is_used_and_left_clean(url, store):
    with make_controller("zmq", "exp", "trial", name_store=url) as controller:
        check_peers_find_each_other(controller)
        assert len(store.find_subtree("exp/trial")) == 3
    assert store.find_subtree("exp") == []


def test_the_argument_overrides_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("REALSYS_NAME_STORE", f"file://{tmp_path}/a")
    with make_controller("zmq", "exp", "trial") as controller:
        assert controller.name_store == f"file://{tmp_path}/a"
    with make_controller("zmq", "exp", "trial", name_store=f"file://{tmp_path}/b") as controller:
        assert controller.name_store == f"file://{tmp_path}/b"


def test_a_given_url_that_fails_is_not_replaced_by_another_store():
    before = psutil.Process().children()
    with refusing_port() as port, pytest.raises(NameStoreError, match=str(port)):
        make_controller("zmq", "exp", "trial", name_store=f"redis://127.0.0.1:{port}")
    assert set(psutil.Process().children()) <= set(before)


@needs_redis
@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_private_server_comes_from_path(program, tmp_path, monkeypatch, caplog):
    (tmp_path / program).symlink_to(shutil.which("redis-server"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with make_controller("zmq", "exp", "trial") as controller:
        check_peers_find_each_other(controller)
        (server,) = private_servers()
        assert server.net_connections("inet") == []
        folder = os.path.dirname(controller.name_store.removeprefix("unix://"))
        assert os.stat(folder).st_mode & 0o077 == 0
    assert not alive(server.pid)
    assert not os.path.exists(folder)
    assert caplog.messages == [f"name store: a private {program}"]


@needs_redis
def test_a_private_server_that_dies_is_started_again():
    with make_controller("zmq", "exp", "trial") as controller, open_store(controller.name_store) as store:
        record = store.get("exp/trial/controller")
        (server,) = private_servers()
        server.kill()
        until(lambda: not alive(server.pid))
        assert store.wait("exp/trial/controller") == record
        check_peers_find_each_other(controller)
    assert private_servers() == []


@needs_redis
@pytest.mark.parametrize("name", ["a b%20", "x" * 120], ids=["odd", "long"])
def test_any_temporary_folder_will_do(name, tmp_path_factory, monkeypatch):
    (folder := tmp_path_factory.mktemp("t") / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with make_controller("zmq", "exp", "trial") as controller:
        assert controller.name_store.startswith("unix://")
    assert list(folder.iterdir()) == []


def test_the_error_quotes_a_private_server_that_fails_to_start(tmp_path, monkeypatch):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho no such library >&2\n")
    (tmp_path / "redis-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NameStoreError, match="did not start:\nno such library"):
        make_controller("zmq", "exp", "trial")


def test_files_are_used_when_no_server_is_on_path(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with make_controller("zmq", "exp", "trial") as controller:
        assert controller.name_store.startswith("file://")
        check_peers_find_each_other(controller)
    assert not os.path.exists(controller.name_store.removeprefix("file://"))
    assert caplog.messages == ["name store: files, since neither redis-server nor valkey-server is on PATH"]
