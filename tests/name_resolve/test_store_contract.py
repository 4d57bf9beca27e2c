"""What every name store does. Each test runs on Redis and on files."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from realsys.name_resolve import NameExistsError, NameNotFoundError, NameStoreError
from support.control import PATIENCE, finished, freeze, until

OWNER = """
import sys
from realsys.name_resolve import open_store
store = open_store(sys.argv[1])
store.add("run/lease", "held", keepalive_ttl=float(sys.argv[2]))
store.add("run/plain", 1)
store.add("run/kept", 2, delete_on_exit=False)
print("added")
sys.stdin.read()
"""


def start_owner(python, url, ttl):
    owner = python("-c", OWNER, url, ttl)
    assert owner.stdout.readline() == "added\n"
    return owner


def await_renewals(store, other):
    """Return once `store` has renewed all its names, which is so when the newest has outlived its first lease."""
    name = store.add_subentry("clock", "", keepalive_ttl=0.15)
    time.sleep(0.2)
    other.wait(name, PATIENCE)


@pytest.mark.parametrize("value", ["text", "", "a:b:c", "línea\n二", 7])
def test_a_value_comes_back_as_text(store, opened, value):
    store.add("a/b", value)
    assert opened().get("a/b") == str(value)


def test_a_missing_name_is_an_error(store):
    for operation in (store.get, store.delete):
        with pytest.raises(NameNotFoundError, match="'nobody'"):
            operation("nobody")


def test_a_name_is_replaced_only_on_request(store, opened):
    store.add("a", 1)
    for owner in (store, opened()):
        with pytest.raises(NameExistsError, match="replace=True"):
            owner.add("a", 2)
    assert store.get("a") == "1"
    opened().add("a", 3, replace=True)
    assert store.get("a") == "3"


def test_only_one_of_many_concurrent_adds_gets_a_name(opened):
    rivals = [opened() for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        attempts = [threads.submit(rival.add, "prize", number) for number, rival in enumerate(rivals)]
    (winner,) = [number for number, attempt in enumerate(attempts) if attempt.exception() is None]
    assert rivals[0].get("prize") == str(winner)
    assert sum(isinstance(attempt.exception(), NameExistsError) for attempt in attempts) == 5


def test_bad_arguments_are_refused(store):
    for name in ("", "/"):
        with pytest.raises(ValueError, match="empty"):
            store.add(name, 1)
    for ttl in (0, -1, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="keepalive_ttl"):
            store.add("a", 1, keepalive_ttl=ttl)


def test_a_subtree_ends_at_a_slash(store):
    for name in ("worker/10", "worker/1/b", "worker/1", "worker/1/a", "workers"):
        store.add(name, name.upper())
    assert store.find_subtree("worker/1") == store.find_subtree("worker/1/") == ["worker/1", "worker/1/a", "worker/1/b"]
    assert store.get_subtree("worker/1") == ["WORKER/1", "WORKER/1/A", "WORKER/1/B"]
    store.clear_subtree("worker/1")
    assert store.find_subtree("worker") == ["worker/10"]
    assert store.get_subtree("nothing") == []


@pytest.mark.parametrize("root", ["a*", "a?", "[ab]", "a\\", "../..", "A", "x" * 400], ids=lambda root: root[:5])
def test_no_character_of_a_name_is_special(store, root):
    for name in ("a/1", "ab/1", f"{root}/1"):
        store.add(name, name)
    assert store.find_subtree(root) == [f"{root}/1"]


def test_subentries_get_names_of_their_own(store):
    names = [store.add_subentry("servers", "same") for _ in range(3)]
    assert store.find_subtree("servers") == sorted(set(names))
    assert store.get_subtree("servers") == ["same"] * 3


def test_wait_returns_what_is_added_later(store, opened):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(store.wait, "late", PATIENCE)
        second = threads.submit(store.wait, "late", PATIENCE, other_than="1")
        writer = opened()
        writer.add("late", 1)
        assert first.result() == "1"
        assert not second.done()
        writer.add("late", 2, replace=True)
        assert second.result() == "2"


def test_wait_has_a_deadline(store):
    with pytest.raises(TimeoutError, match="'never'"):
        store.wait("never", timeout=0.05)
    store.add("there", 1)
    assert store.wait("there", timeout=0) == "1"


def test_closing_a_store_ends_its_waits(store):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(store.wait, "never", PATIENCE)
        until(waiting.running)
        time.sleep(0.1)  # either order must work; this makes the harder one likely
        store.close()
        assert isinstance(waiting.exception(PATIENCE / 4), NameStoreError)


def test_a_closed_store_takes_no_names(store):
    store.close()
    with pytest.raises(NameStoreError, match="closed"):
        store.add("unowned", 1)


def test_close_deletes_only_what_is_still_its_own(store, opened):
    other = opened()
    store.add("run/gone", 1)
    store.add("run/kept", 1, delete_on_exit=False)
    store.add("run/taken", 1)
    other.add("run/taken", 2, replace=True)
    store.close()
    assert other.find_subtree("run") == ["run/kept", "run/taken"]


def test_an_ordinary_exit_deletes_names(store, url, python):
    assert finished(start_owner(python, url, PATIENCE)) == (0, "", "")
    assert store.find_subtree("run") == ["run/kept"]


def test_a_forked_child_leaves_its_parents_names(url, python):
    script = """
import os, sys
from realsys.name_resolve import open_store
store = open_store(sys.argv[1])
store.add("a", "still here")
if os.fork() == 0:
    sys.exit()
os.wait()
print(store.get("a"))
"""
    assert finished(python("-c", script, url))[:2] == (0, "still here\n")


def test_a_lease_lives_and_dies_with_its_owner(store, url, python):
    owner = start_owner(python, url, 0.3)
    time.sleep(0.6)
    assert store.wait("run/lease", PATIENCE) == "held"
    gone = threading.Event()
    store.watch_names("run/lease", gone.set)
    owner.kill()
    assert gone.wait(PATIENCE)
    until(lambda: store.find_subtree("run") == ["run/kept", "run/plain"])
    store.add("run/lease", "free again")


def test_an_owner_that_was_frozen_gets_its_lease_back(store, url, python):
    owner = start_owner(python, url, 0.3)
    with store._exclusive() if url.startswith("file") else threading.Lock():  # not while it holds the folder's lock
        freeze(owner.pid)
    until(lambda: "run/lease" not in store.find_subtree("run"))
    owner.send_signal(signal.SIGCONT)
    assert store.wait("run/lease", PATIENCE) == "held"


def test_a_deleted_name_is_not_put_back(store, opened):
    other = opened()
    store.add("busy", "", keepalive_ttl=0.003)  # so that deletions fall in the middle of renewals
    for number in range(40):
        store.add(f"run/{number}", 1, keepalive_ttl=PATIENCE)
        other.delete(f"run/{number}")
    await_renewals(store, other)
    assert other.find_subtree("run") == []


def test_a_replaced_name_does_not_fall_back_to_its_first_owner(store, opened):
    store.add("run/a", "old", keepalive_ttl=PATIENCE)
    with opened() as successor:
        successor.add("run/a", "new", replace=True)
    await_renewals(store, opened())
    assert store.find_subtree("run") == []


def test_a_deleted_name_can_be_leased_again(store, opened):
    other = opened()
    store.add("a", 1)
    other.delete("a")
    store.add("a", 2, keepalive_ttl=0.3)
    await_renewals(store, other)
    assert other.wait("a", PATIENCE) == "2"


def test_a_watch_fires_once_when_any_name_goes(store, opened):
    other, calls = opened(), []
    other.add("a", 1)
    other.add("b", 1)
    store.watch_names(["a", "b"], lambda: calls.append(other.find_subtree("b")))
    other.add("a", 2, replace=True)
    time.sleep(0.1)
    other.delete("b")
    until(lambda: calls)
    other.delete("a")
    time.sleep(0.1)
    assert calls == [[]]


def test_a_watched_name_that_never_appears_counts_as_gone(store):
    gone = threading.Event()
    store.watch_names("never", gone.set, timeout=0.05)
    assert gone.wait(PATIENCE)


def test_watched_names_share_one_timeout(store, monkeypatch):
    gone, timeouts = threading.Event(), []
    monkeypatch.setattr(store, "wait", lambda name, timeout: (timeouts.append(timeout), time.sleep(0.2)))
    store.watch_names(["late", "later"], gone.set, timeout=60)
    assert gone.wait(PATIENCE)
    assert len(timeouts) == 2 and timeouts[1] < 59.9


def test_closing_a_store_does_not_fire_its_watches(store):
    before, gone = set(threading.enumerate()), threading.Event()
    store.add("a", 1)
    store.watch_names("a", gone.set)
    store.watch_names("never", gone.set)
    store.close()
    until(lambda: set(threading.enumerate()) <= before)
    assert not gone.is_set()
