"""What only one kind of store does, and the URLs that open them."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from realsys.name_resolve import NameStoreError, open_store
from support.control import PATIENCE, RedisServer, needs_redis, refusing_port, until


@pytest.mark.parametrize("url", ["", "/tmp/names", "etcd://names", "file://"])
def test_other_urls_are_refused(url):
    with pytest.raises(NameStoreError, match="redis://"):
        open_store(url)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NameStoreError, match="file/names"):
        open_store(f"file://{tmp_path}/file/names")


def test_a_new_folder_is_private(tmp_path):
    with open_store(f"file://{tmp_path}/names"):
        assert (tmp_path / "names").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:hunter2@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?password=x@hunter2",
        "redis://127.0.0.1:hunter2/x@127.0.0.1:{port}",  # an unquoted slash makes the password read as a port
    ],
)
def test_an_error_does_not_show_the_password(url):
    with refusing_port() as port, pytest.raises(NameStoreError) as caught:
        open_store(url.format(port=port))
    assert "hunter2" not in str(caught.value)


def test_a_password_goes_in_the_url(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "p@ss/word") as server:
        for wrong in (server.url, server.url.replace("//", "//:guess@")):
            with pytest.raises(NameStoreError, match=f"127.0.0.1:{server.port}"):
                open_store(wrong)
        with open_store(server.url.replace("//", "//:p%40ss%2Fword@")) as store:
            store.add("a", 1, keepalive_ttl=PATIENCE)
            assert store.wait("a") == "1"


@needs_redis
def test_tls_goes_in_the_url(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    options = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisServer(tmp_path, *options, tls=True) as server:
        url = f"rediss://127.0.0.1:{server.port}"
        with pytest.raises(NameStoreError, match="certificate"):
            open_store(url)
        with open_store(f"{url}?ssl_ca_certs={certificate}") as store:
            store.add("a", 1, keepalive_ttl=PATIENCE)
            assert store.wait("a") == "1"


def test_the_documented_permissions_suffice_without_keys_or_config(tmp_path):
    rights = "default on nopass ~realsys* &realsys* +@all -@dangerous"
    with RedisServer(tmp_path, "--user", *rights.split()) as server, open_store(server.url) as store:
        with pytest.raises(Exception, match="permission"):
            server.ask("keys")
        for number in range(1200):  # more than one SCAN returns
            store.add(f"worker/{number}", number, delete_on_exit=False)
        assert len(store.get_subtree("worker")) == 1200
        with open_store(server.url) as other:
            other.clear_subtree("worker/1")
        assert len(store.find_subtree("worker")) == 1199
        assert store.wait("worker/10") == "10"


def test_a_wait_does_not_poll_redis(redis_server):
    def reads():
        return redis_server.ask("info", "commandstats").get("cmdstat_get", {}).get("calls", 0)

    with open_store(redis_server.url) as store, ThreadPoolExecutor() as threads:
        waiting = threads.submit(store.wait, "late", 2 * PATIENCE)
        until(reads)
        time.sleep(0.5)
        asked = reads()
        store.add("late", 1)
        assert waiting.result(PATIENCE) == "1"
        assert asked == 1


def test_owners_put_their_names_back_after_an_empty_restart(redis_server):
    with open_store(redis_server.url) as owner, open_store(redis_server.url) as other:
        owner.add("run/lease", 1, keepalive_ttl=10 * PATIENCE)
        owner.add("run/plain", 2)
        owner.add("run/deleted", 3)
        owner.add("run/replaced", 4)
        other.delete("run/deleted")
        other.add("run/replaced", 5, replace=True)
        time.sleep(0.2)  # let the owner see both revocations, which a restart would erase
        gone = threading.Event()
        other.watch_names("run/lease", gone.set)
        redis_server.restart()
        until(lambda: other.get_subtree("run") == ["1", "2", "5"])
        assert not gone.is_set()
        owner.delete("run/lease")
        assert gone.wait(PATIENCE)


def test_a_wait_outlasts_an_outage_that_other_calls_report(redis_server):
    with open_store(redis_server.url) as store, ThreadPoolExecutor() as threads:
        waiting = threads.submit(store.wait, "late", PATIENCE)
        redis_server.kill()
        with pytest.raises(NameStoreError, match="can't be used"):
            store.get("late")
        with pytest.raises(TimeoutError, match="can't be used"):
            store.wait("other", 0.05)
        redis_server.start()
        store.add("late", 1)
        assert waiting.result() == "1"


def test_nothing_is_left_in_redis_for_ever(redis_server):
    with open_store(redis_server.url) as first, open_store(redis_server.url) as second:
        first.add("a", 1)
        first.add("b", 1)
        second.delete("a")
        second.add("b", 2, replace=True)
    assert [key for key in redis_server.ask("keys") if redis_server.ask("ttl", key) == -1] == []
