"""Calls to workers that stay healthy, so that one run serves all of these tests."""

import asyncio
import signal
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from realsys import GroupError, RemoteError, RequestTimeout, WorkerGroup, make_controller
from realsys.control.errors import MessageError, UnknownWorker
from support.control import PATIENCE, freeze, probes, until

either = pytest.mark.parametrize("name", ["sync/0", "aio/0"])


@pytest.fixture(scope="module")
def run():
    with make_controller("zmq", "exp", "calls") as controller:
        controller.start(
            [
                WorkerGroup("counter", "support.control_workers:Counter", count=2, config={"start": 0}),
                probes("sync", 3),
                probes("aio", kind="AsyncProbe"),
            ]
        )
        yield controller


def test_each_worker_keeps_its_own_state(run):
    assert run.request("counter/0", "add", {"n": 2}, timeout=PATIENCE) == 2
    assert run.group_request("add", {"n": 1}, worker_regex="counter/.*") == {"counter/0": 3, "counter/1": 1}


def test_status_describes_each_process(run):
    status = run.status()["sync/1"]
    assert (status.state, status.host, status.restarts, status.error) == ("RUNNING", socket.gethostname(), 0, None)
    assert status.pid == run.request("sync/1", "pid")
    assert status.memory_bytes > 1 << 20
    assert status.cpu_percent >= 0


def test_a_group_is_a_list_a_pattern_or_everyone(run):
    assert list(run.group_request("whoami", worker_names=["sync/2", "aio/0"])) == ["sync/2", "aio/0"]
    assert run.group_request("whoami", worker_regex="sync/[01]") == {"sync/0": ["sync/0", 0], "sync/1": ["sync/1", 1]}
    assert run.group_request("ping") == dict.fromkeys(run.status(), "pong")
    assert run.worker_names("counter") == ["counter/0", "counter/1"]


def test_arguments_can_differ_by_worker(run):
    own = {"sync/1": {"value": "own"}}
    assert run.group_request("echo", worker_args=own) == {"sync/1": "own"}
    results = run.group_request("echo", {"value": "shared"}, worker_regex="sync/[01]", worker_args=own)
    assert results == {"sync/0": "shared", "sync/1": "own"}


def test_an_invalid_selection_of_workers_is_refused(run):
    with pytest.raises(UnknownWorker, match="whole name matches 'sync'"):
        run.group_request("ping", worker_regex="sync")
    with pytest.raises(ValueError, match="not both"):
        run.group_request("ping", worker_names=[], worker_regex=".*")
    with pytest.raises(TypeError, match="list of names"):
        run.group_request("ping", worker_names="sync/0")
    with pytest.raises(ValueError, match="not called: aio/0"):
        run.group_request("echo", worker_names=["sync/0"], worker_args={"aio/0": {}})
    with pytest.raises(TypeError, match="by name"):
        run.request("sync/0", "echo", [1])


def test_partial_results_say_who_failed(run):
    with pytest.raises(GroupError, match=r"2 of 3 calls failed: sync/1 \(RemoteError\), nobody/0") as caught:
        run.group_request("fail", {"only": "sync/1"}, worker_names=["sync/0", "sync/1", "nobody/0"])
    assert caught.value.results == {"sync/0": "spared"}
    assert caught.value.errors["sync/1"].type_name == "KeyError"


def test_partial_results_say_who_timed_out(run, gate):
    with pytest.raises(GroupError) as caught:
        run.group_request("block", {"until": gate, "only": "sync/1"}, worker_regex="sync/.*", timeout=1.5)
    gate.touch()
    assert list(caught.value.results) == ["sync/0", "sync/2"]
    assert isinstance(caught.value.errors["sync/1"], RequestTimeout)


@either
def test_a_remote_exception_has_its_type_and_traceback(run, name):
    with pytest.raises(RemoteError, match=f"{name} raised KeyError: 'no such thing'") as caught:
        run.request(name, "fail")
    assert 'control_workers.py", line' in caught.value.traceback
    assert run.request(name, "echo", {"value": 1}) == 1


@either
def test_only_commands_can_be_called(run, name):
    with pytest.raises(RemoteError, match="no command 'ecko'; did you mean 'echo'"):
        run.request(name, "ecko")
    for hidden in ("note", "teardown", "__init__"):
        with pytest.raises(RemoteError, match="no command"):
            run.request(name, hidden)
    with pytest.raises(RemoteError, match="unexpected keyword argument 'valu'"):
        run.request(name, "echo", {"valu": 1})


def test_an_unknown_worker_gets_a_suggestion(run):
    with pytest.raises(UnknownWorker, match="did you mean 'aio/0'"):
        run.request("aoi/0", "ping")
    with pytest.raises(RemoteError, match="did you mean 'aio/0'"):
        run.request("sync/0", "ask", {"name": "aoi/0", "command": "ping"})


@either
def test_an_unserialisable_value_fails_only_its_call(run, name):
    with pytest.raises(MessageError, match="its type is object"):
        run.request(name, "echo", {"value": object()})
    with pytest.raises(RemoteError, match="its type is object"):
        run.request(name, "make")
    assert run.request(name, "make", {"size": 3}) == bytes(3)


@either
def test_arrays_make_the_round_trip(run, name):
    arrays = [np.arange(1 << 20, dtype="f4").reshape(1024, -1), np.zeros(0)]
    for got, array in zip(run.request(name, "echo", {"value": arrays}), arrays, strict=True):
        np.testing.assert_array_equal(got, array, strict=True)


def test_tensors_make_the_round_trip(run):
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    torch.testing.assert_close(run.request("sync/1", "echo", {"value": tensor}), tensor, rtol=0, atol=0)


@either
def test_pipelined_calls_from_many_threads_get_their_own_replies(run, name):
    def burst(thread):
        futures = [run.submit(name, "echo", {"value": [thread, number]}) for number in range(500)]
        return [future.result() for future in futures]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(burst, range(4))) == [[[t, n] for n in range(500)] for t in range(4)]


def test_a_sync_worker_takes_calls_in_order(run):
    totals = [run.submit("counter/1", "add", {"n": 1}) for _ in range(300)]
    assert [total.result() - totals[0].result() for total in totals] == list(range(300))


def test_calls_can_be_awaited(run):
    async def main():
        assert await run.arequest("sync/0", "echo", {"value": 1}) == 1
        assert await run.agroup_request("ping", worker_regex="aio/0") == {"aio/0": "pong"}
        assert await run.pool("sync").arequest("echo", {"value": 2}) == 2
        with pytest.raises(GroupError):
            await run.agroup_request("fail", worker_regex="sync/.*")

    asyncio.run(main())


def test_an_asyncio_worker_serves_calls_concurrently(run):
    meetings = [run.submit("aio/0", "meet", {"parties": 20}) for _ in range(20)]
    assert sorted(meeting.result() for meeting in meetings) == list(range(20))


def test_a_cancellation_inside_a_command_reaches_its_caller(run):
    with pytest.raises(RemoteError, match="CancelledError"):
        run.request("aio/0", "await_cancelled")


def test_a_sync_command_can_answer_later(run):
    promised = run.submit("sync/0", "promise")
    assert run.request("sync/0", "echo", {"value": 1}) == 1
    assert not promised.done()
    run.request("sync/0", "keep", {"value": 7})
    assert promised.result() == 7


def test_a_cancelled_call_does_no_harm(run):
    assert run.submit("sync/0", "promise").cancel()
    run.request("sync/0", "keep", {"value": 7})
    assert run.request("sync/0", "echo", {"value": 1}) == 1


def test_a_call_has_a_deadline_by_default(run, monkeypatch):
    promised, now = run.submit("sync/0", "promise"), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 61)
    # This reply, unlike a blocking request's, wakes the thread that checks deadlines.
    run.submit("sync/0", "ping").result()
    error = promised.exception(PATIENCE)
    monkeypatch.undo()
    assert str(error) == "sync/0 did not answer 'promise' within 60 s"


@either
def test_a_late_reply_is_not_taken_for_the_next(run, name):
    worker = psutil.Process(run.request(name, "pid"))
    freeze(worker.pid)
    try:
        with pytest.raises(RequestTimeout, match=f"{name} did not answer 'echo' within 0.1 s"):
            run.request(name, "echo", {"value": "first"}, timeout=0.1)
        second = run.submit(name, "echo", {"value": "second"})
    finally:
        worker.resume()
    assert second.result() == "second"


@either
def test_workers_call_each_other_by_name(run, name):
    assert run.request(name, "ask", {"name": "sync/2", "command": "whoami"}) == ["sync/2", 2]
    assert run.request(name, "peer_names") == run.worker_names()


def test_a_callback_may_send_the_next_call(run):
    chained = Future()
    run.submit("sync/0", "ping").add_done_callback(lambda _: chained.set_result(run.submit("sync/1", "ping")))
    assert chained.result(PATIENCE).result() == "pong"


def test_what_a_worker_prints_is_shown_under_its_name(run, capsys):
    run.request("sync/0", "say", {"text": "10%\r100%\nred \x1b[31m\n"})
    run.request("aio/0", "say", {"text": "oops\n", "stream": "stderr"})
    shown = ["", ""]

    def complete():
        shown[:] = [old + new for old, new in zip(shown, capsys.readouterr(), strict=True)]
        return shown == ["[sync/0] 100%\n[sync/0] red \\x1b[31m\n", "[aio/0] oops\n"]

    until(complete)


def test_an_idle_worker_does_not_wake_up(run):
    main_threads = [psutil.Process(run.request(name, "pid")) for name in ("sync/2", "aio/0")]

    def slept_through():
        before = [(process.num_ctx_switches(), process.cpu_times()) for process in main_threads]
        time.sleep(0.5)
        return before == [(process.num_ctx_switches(), process.cpu_times()) for process in main_threads]

    assert any(slept_through() for _ in range(10))  # a heartbeat may fall into one of the windows


def test_a_pool_skips_busy_workers(run, gate):
    pool = run.pool("sync")
    held = [pool.submit("block", {"until": gate}) for _ in range(2)]
    (free,) = {name for name, _ in pool.map("whoami", [{}] * 10)}
    gate.touch()
    assert {free, *(call.result() for call in held)} == {"sync/0", "sync/1", "sync/2"}


def test_a_pool_bounds_the_calls_in_flight(run, gate):
    pool = run.pool("sync", max_in_flight=2)
    calls = [pool.submit("block", {"until": gate}) for _ in range(6)]
    unsent = pool.submit("ping")  # it would be answered at once, were it sent
    run.group_request("ping")
    assert not unsent.done()
    gate.touch()
    assert sorted(call.result() for call in calls) == sorted(["sync/0", "sync/1", "sync/2"] * 2)
    assert unsent.result() == "pong"


def test_a_pool_maps_in_order_and_reports_failures(run):
    pool = run.pool("sync", max_in_flight=4)
    assert pool.map("echo", ({"value": number} for number in range(200))) == list(range(200))
    with pytest.raises(RemoteError, match="KeyError"):
        pool.map("fail", [{}] * 50)
    with pytest.raises(MessageError):
        pool.request("echo", {"value": object()})
    with pytest.raises(UnknownWorker, match="'nobody'"):
        run.pool("nobody")
    with pytest.raises(ValueError, match="max_in_flight"):
        run.pool("sync", 0)


def test_blocking_callers_and_futures_share_a_panel(run):
    def calls(thread):
        for n in range(300):
            future = run.submit("sync/1", "echo", {"value": -n}, PATIENCE) if n % 3 == thread else None
            assert run.request("sync/0", "echo", {"value": [thread, n]}, PATIENCE) == [thread, n]
            assert future is None or future.result() == -n

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(calls, range(3)))


def test_a_signal_handler_may_call_while_its_thread_waits_for_a_reply(run, gate):
    answers = []

    def handle(*_):
        answers.append(run.request("sync/1", "echo", {"value": 1}, 10))
        gate.touch()

    before = signal.signal(signal.SIGUSR2, handle)
    try:
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)).start()
        run.request("sync/0", "block", {"until": gate}, PATIENCE)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert answers == [1]
