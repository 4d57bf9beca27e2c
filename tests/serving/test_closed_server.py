"""A server without a key is for its own user's programs only."""

import os
import shutil
import socket
import subprocess

import pytest

from realsys.serving.api import callers
from support.control import until
from support.serving import Served


def test_a_foreign_host_is_refused(server):
    for host in ("page.test", "localhost.page.test:80", "127.0.0.1.page.test", "192.0.2.1"):
        assert server.refusal("/sleep", b"", {"Host": host})[0] == 403
    for host in ("localhost:1", "127.0.0.1", "[::1]:30000", "0.0.0.0:8000"):
        assert server.open("/health", headers={"Host": host}).status == 200


def test_a_page_can_cause_no_get_that_changes_the_server(server):
    assert server.refusal("/release_memory_occupation")[0] == 405
    for headers in ({"User-Agent": "Mozilla/5.0"}, {"Referer": "http://page.test"}, {"Sec-Fetch-Site": "none"}):
        assert server.refusal("/flush_cache", headers=headers)[0] == 403
    assert server.open("/flush_cache").status == 200 and not server.engine.asleep


def test_a_sleeping_server_says_so(server):
    server.call("/sleep", b"")
    for path in ("/health", "/health/", "/health_generate"):
        status, text = server.refusal(path)
        assert status == 503 and "asleep" in text
    server.call("/wake_up", b"")
    assert server.call("/health") == 1


def call_as(uid, server, header=""):
    """The status of a POST to /sleep."""
    request = rf"POST /sleep HTTP/1.1\r\nHost: localhost\r\n{header}Connection: close\r\n\r\n"
    script = f"exec 3<>/dev/tcp/127.0.0.1/{server.url.rpartition(':')[2]}; printf '{request}' >&3; cat <&3"
    done = subprocess.run([shutil.which("bash"), "-c", script], user=uid, cwd="/", capture_output=True, timeout=60)
    return int(done.stdout.split()[1])


@pytest.mark.parametrize("netlink", [True, False])
def test_only_its_own_user_gets_in_without_a_key(server, monkeypatch, netlink):
    if not netlink:
        monkeypatch.delattr(socket, "AF_NETLINK")
    if os.geteuid() == 0:
        assert call_as(54321, server) == 403
    else:  # only root can make another user, so the server takes itself for one
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: 54321)
            assert call_as(None, server) == 403
    assert not server.engine.asleep and call_as(None, server) == 200


def test_a_key_lets_another_user_in():
    with Served(key="secret") as server:
        assert call_as(54321 if os.geteuid() == 0 else None, server, r"Authorization: Bearer secret\r\n") == 200
        assert [call_as(None, server, rf"X-Api-Key: {key}\r\n") for key in ("secret", "other")] == [200, 401]


def test_a_closed_socket_is_not_taken_for_the_server_s_user():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(local := listener.getsockname())
        accepted, peer = listener.accept()
        with accepted:
            assert callers._owner(peer, local) == os.geteuid()
            client.close()
            until(lambda: not callers.is_own_user(peer, local))
