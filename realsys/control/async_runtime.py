"""The loop that runs an asyncio worker."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from realsys.control.runtime import COMMANDS_PER_POLL, Runtime, typed_config
from realsys.control.server import CommandServer, IncomingCall
from realsys.control.worker import LIFECYCLE_COMMANDS, WorkerState

CANCEL_SECONDS = 5.0


@contextlib.contextmanager
def serving(
    server: CommandServer, on_call: Callable[[IncomingCall], None], on_wakeup: Callable[[], None]
) -> Iterator[None]:
    """Hand the server's commands to `on_call`, in the running event loop."""
    loop = asyncio.get_running_loop()

    def drain() -> None:
        for _ in range(COMMANDS_PER_POLL):
            if (call := server.receive()) is None:
                return
            on_call(call)
        server.wakeup.wake()

    def woken() -> None:
        server.wakeup.clear()
        drain()
        on_wakeup()

    loop.add_reader(server.descriptor, drain)
    loop.add_reader(server.wakeup, woken)
    server.wakeup.wake()
    try:
        yield
    finally:
        loop.remove_reader(server.descriptor)
        loop.remove_reader(server.wakeup)


async def answer(call: IncomingCall, method: Callable[..., Any]) -> None:
    try:
        call.reply(await _resolved(method(**call.args)))
    except Exception as error:
        call.fail(error)
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise  # the worker is ending; the caller finds out when the connection closes
        call.fail(error)


async def _resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class _Loop:
    def __init__(self, runtime: Runtime, worker: Any) -> None:
        self.runtime, self.worker = runtime, worker
        self.changed, self.ended = asyncio.Event(), asyncio.Event()
        self.lifecycle = asyncio.Lock()
        self.tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        with serving(self.runtime.server, self.serve, self.on_wakeup):
            self.spawn(self.poll())
            try:
                await self.ended.wait()
            except asyncio.CancelledError:  # a task called sys.exit; `teardown` must still run
                self.runtime.end(WorkerState.INTERRUPTED)
        self.runtime.report_failure()
        for task in self.tasks:
            task.cancel()
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=CANCEL_SECONDS)
        try:
            await _resolved(self.worker.teardown())
        except Exception as error:
            self.runtime.teardown_failed(error)

    def on_wakeup(self) -> None:
        self.changed.set()
        if self.runtime.stopping.is_set():
            self.ended.set()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def serve(self, call: IncomingCall) -> None:
        if call.command in self.worker._realsys_commands and not self.runtime.configured:
            self.runtime.early_calls.append(call)
        else:
            self.spawn(self.answer(call))

    async def answer(self, call: IncomingCall) -> None:
        if call.command in self.worker._realsys_commands:
            await answer(call, getattr(self.worker, call.command))
        else:
            await answer(call, lambda config=None: self.control(call.command, {} if config is None else config))
        self.runtime.poll_due = True
        self.changed.set()

    async def control(self, command: str, config: Any) -> None:
        runtime = self.runtime
        if command not in LIFECYCLE_COMMANDS:
            raise runtime.unknown(self.worker, command)
        if command == "exit":  # skips the lifecycle lock, so that a slow `configure` can't delay it
            return runtime.change_state(command)
        async with self.lifecycle:
            runtime.change_state(command)
            if command in ("configure", "reconfigure"):
                await _resolved(getattr(self.worker, command)(typed_config(self.worker, config)))
                runtime.configured = True
                while runtime.early_calls:
                    self.serve(runtime.early_calls.pop(0))

    async def poll(self) -> None:
        runtime = self.runtime
        try:
            while True:
                if runtime.poll_due and runtime.state is WorkerState.RUNNING:
                    runtime.poll_due = False
                    runtime.after_poll(await _resolved(self.worker.poll()))
                    await asyncio.sleep(0)  # a poll that never awaits must still let commands in
                else:
                    self.changed.clear()
                    await self.changed.wait()
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if not (task and task.cancelling()):
                runtime.fail(error)
        except BaseException as error:
            if not runtime.stopping.is_set():
                runtime.fail(error)


def run_async(runtime: Runtime, worker: Any) -> None:
    # An exception from a signal handler would land in whichever task runs, so a signal only asks the loop to end.
    with runtime.ending_on_signals(unwind=False):
        asyncio.run(_Loop(runtime, worker).run())
