"""The classes that workers derive from."""

import enum
import inspect
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from realsys.control.panel import Panel
    from realsys.control.runtime import Runtime
    from realsys.control.security import Secret
    from realsys.control.server import Address

LIFECYCLE_COMMANDS = ("configure", "reconfigure", "start", "pause", "exit", "interrupt", "ping", "status")

Method = TypeVar("Method", bound=Callable[..., Any])


class WorkerState(enum.StrEnum):
    READY = "READY"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    COMPLETED = "COMPLETED"
    INTERRUPTED = "INTERRUPTED"
    ERROR = "ERROR"
    LOST = "LOST"

    @property
    def ended(self) -> bool:
        return self not in (WorkerState.READY, WorkerState.RUNNING, WorkerState.PAUSED)


class Poll(enum.Enum):
    BUSY = "busy"  # poll again, after the commands that are waiting
    IDLE = "idle"  # sleep until a command arrives or `wake` is called
    DONE = "done"  # the worker has completed


def command(method: Method) -> Method:
    """Let other processes call this method by its name, with arguments by keyword."""
    if method.__name__ in LIFECYCLE_COMMANDS or method.__name__.startswith("_"):
        raise TypeError(f"{method.__name__!r} can't be a command: that name is reserved or private")
    method._realsys_command = True  # type: ignore[attr-defined]
    return method


class WorkerProcess:
    """The process in which a worker runs: where it listens, and how it may be stopped."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.host: str = runtime.server.host  # the worker's own servers should listen here too
        self.address: Address = runtime.server.address
        self.secret: Secret = runtime.server.secret

    @property
    def state(self) -> WorkerState:
        """In `teardown`, this says how the worker is ending."""
        return self._runtime.state

    def defer_signals(self) -> None:
        """From now on, a signal lets a sync worker finish its `poll` or command instead of raising inside it."""
        self._runtime.interruptible = False

    def report_progress(self, counter: Callable[[], int]) -> None:
        """Let the controller read `counter`, from another thread. Timeouts are extended while the count grows."""
        self._runtime.progress = counter

    def fail(self, error: BaseException) -> None:
        """Fail the worker from another thread. The controller hears of it even if the main thread is blocked."""
        self._runtime.fail(error)
        self._runtime.report_failure()


class BaseWorker:
    """What both kinds of worker share. The attributes are set before `configure` is called."""

    worker_name: str
    worker_index: int
    stopping: threading.Event  # set once the worker has been told to end; a long `poll` should look at it
    _realsys_runtime: "Runtime"
    _realsys_commands: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        members = (item for base in cls.__mro__ for item in vars(base).items())
        cls._realsys_commands = frozenset(name for name, value in members if hasattr(value, "_realsys_command"))

    @cached_property
    def peers(self) -> "Panel":
        """A panel for calling the run's other workers by name."""
        return self._realsys_runtime.open_panel()

    @cached_property
    def worker_process(self) -> WorkerProcess:
        return WorkerProcess(self._realsys_runtime)

    def wake(self) -> None:
        """Have `poll` called again after it returned IDLE. Safe from any thread."""
        self._realsys_runtime.wake()


class Worker(BaseWorker):
    """A worker whose hooks and commands run one at a time, in its main thread.

    A command may return a `concurrent.futures.Future`, to answer later without holding the worker up.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("configure", "reconfigure", "poll", "teardown", *cls._realsys_commands):
            if inspect.iscoroutinefunction(getattr(cls, name)):
                raise TypeError(f"{cls.__name__}.{name} is a coroutine, which nothing would await: use AsyncWorker")

    def configure(self, config: Any) -> None:
        """Set up. `config` is a dict, or the pydantic model with which an override annotates it."""

    def reconfigure(self, config: Any) -> None:
        """Apply a new config while ready or paused."""
        self.configure(config)

    def poll(self) -> Poll:
        """Do a piece of work. Called while the worker is running."""
        return Poll.IDLE

    def teardown(self) -> None:
        """Called once, however the worker ends, even if `configure` raised halfway."""


class AsyncWorker(BaseWorker):
    """A worker whose hooks are coroutines. Its commands run concurrently, with each other and with `poll`."""

    async def configure(self, config: Any) -> None:
        """See `Worker.configure`."""

    async def reconfigure(self, config: Any) -> None:
        await self.configure(config)

    async def poll(self) -> Poll:
        """See `Worker.poll`. This coroutine is cancelled when the worker is told to end."""
        return Poll.IDLE

    async def teardown(self) -> None:
        """See `Worker.teardown`."""
