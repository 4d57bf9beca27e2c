"""An event loop in a thread of its own, for objects that are called from plain code and from other loops."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from realsys.errors import RealsysError

T = TypeVar("T")


class Background:
    def __init__(self, owner: str) -> None:
        self.loop, self.closed, self._owner = asyncio.new_event_loop(), False, owner
        self._thread = threading.Thread(target=self._run_loop, name=f"realsys {owner}", daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        while True:
            # asyncio also passes these to whoever awaits the task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                return self.loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self.closed:
            work.close()
            raise RealsysError(f"this {self._owner} is closed")
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            work.close()
            raise RealsysError(f"a blocking method of the {self._owner} was called from its own work, and would hang")
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def arun(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on this loop, and await its result from another loop."""
        return await asyncio.wrap_future(self.submit(work))

    def close(self, last: Callable[[], Coroutine[Any, Any, Any]] | None = None) -> None:
        """Cancel what still runs, and then run `last`."""

        async def end() -> None:
            self.closed = True
            for _ in range(3):  # a task may start another as it ends
                if tasks := [task for task in asyncio.all_tasks() - {asyncio.current_task()} if task.cancel()]:
                    await asyncio.wait(tasks, timeout=2)
            if last:
                await last()

        if not self.closed:
            self.run(end())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run `function` in a new daemon thread.

    Unlike with `asyncio.to_thread`, a call that hangs on a lost peer blocks neither other calls nor the process's exit.
    """
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)
