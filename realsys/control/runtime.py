"""A worker's lifecycle, and the loop that runs a sync worker."""

import contextlib
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

from realsys.control.channel import Waiter
from realsys.control.directory import Directory, worker_order
from realsys.control.errors import IllegalTransition, UnknownCommand, describe, explain
from realsys.control.server import PROGRESS, WATCH, CommandServer, IncomingCall
from realsys.control.usage import Usage
from realsys.control.worker import LIFECYCLE_COMMANDS, BaseWorker, Poll, Worker, WorkerState
from realsys.errors import ConfigError, suggestion
from realsys.launch.signals import signal_name, unclaimed_signals

if TYPE_CHECKING:
    from realsys.control.panel import Panel

COMMANDS_PER_POLL = 256  # so that a flood of calls can't starve `poll`
REPORT_SECONDS = 10.0


_previous_handlers: dict[int, Any] = {}  # the signal handlers that the worker's have replaced


def restore_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        while _previous_handlers:
            signal.signal(*_previous_handlers.popitem())


os.register_at_fork(after_in_child=restore_signals)  # a forked child is not the worker, and SIGTERM must still end it


class Terminated(BaseException):
    """Raised in the main thread by a signal, to unwind the current hook or command so that `teardown` runs."""


class Runtime:
    """The state of one worker, and its urgent commands. `run_sync` or `run_async` calls its hooks."""

    def __init__(self, name: str, server: CommandServer, directory: Directory) -> None:
        self.name, self.server, self._directory = name, server, directory
        self.state = WorkerState.READY
        self.error: str | None = None
        self.stopping = threading.Event()
        self.configured = False
        self.interruptible = True  # whether a signal may cut a sync worker's poll or command short
        self.poll_due = False  # whether `poll` should be called again
        self.early_calls: list[IncomingCall] = []  # commands that came before `configure`
        self.progress: Callable[[], int] = lambda: 0  # grows while slow work advances; called in another thread
        self._report: Future[dict[str, Any]] = Future()
        self._watched = threading.Event()
        self._usage = Usage()
        self._panel: Panel | None = None
        self._ending = threading.RLock()

    def adopt(self, worker: BaseWorker) -> None:
        worker.worker_name, worker.worker_index = self.name, worker_order(self.name)[1]
        worker.stopping, worker._realsys_runtime = self.stopping, self

    def open_panel(self) -> "Panel":
        from realsys.control.panel import Panel

        self._panel = self._panel or Panel(self._directory, self.server.secret)
        return self._panel

    def wake(self) -> None:
        if not self.poll_due:  # otherwise the loop has been woken already, and has not yet begun the poll
            self.poll_due = True
            self.server.wakeup.wake()

    def end(self, state: WorkerState, error: str | None = None) -> None:
        """Set the worker's final state. The first call wins, except that an error replaces an end without one."""
        with self._ending:
            if not self.state.ended or (error and not self.error and state is WorkerState.ERROR):
                self.state, self.error = state, error
        self.stopping.set()
        self.server.wakeup.wake()

    def fail(self, error: BaseException) -> None:
        self.end(WorkerState.ERROR, explain(*describe(error)))

    def answer_urgent(self, call: IncomingCall) -> Any:
        if call.command == "ping":
            return "pong"
        if call.command == "status":
            return {"state": self.state, "pid": os.getpid(), **self._usage.sample()}
        if call.command == PROGRESS:
            return self.progress()
        if call.command == "interrupt":
            call.reply(None)
            self.end(WorkerState.INTERRUPTED)
            self.report()  # report now, so that the controller escalates to signals if the worker does not stop
            return Future()
        if call.command == WATCH:
            call.reply(self._report)
            self._watched.set()  # set after `reply`, so that this caller is sure to get the report
            return Future()
        raise UnknownCommand(f"{call.command!r} is not an urgent command")

    def change_state(self, command: str) -> None:
        """Apply `start`, `pause` or `exit`, or check that `configure` or `reconfigure` may run."""
        ready = self.state is WorkerState.READY
        allowed = {
            "configure": ready and not self.configured,
            "reconfigure": (ready and self.configured) or self.state is WorkerState.PAUSED,
            "start": (ready and self.configured) or self.state is WorkerState.PAUSED,
            "pause": self.state is WorkerState.RUNNING,
            "exit": True,
        }
        with self._ending:
            if not allowed[command] or (self.state.ended and command != "exit"):
                detail = ""
                if ready:
                    detail = " and configured" if self.configured else " and not configured"
                raise IllegalTransition(f"{self.name} can't {command} while it is {self.state}{detail}")
            if command == "exit":
                self.end(WorkerState.COMPLETED)
            elif command in ("start", "pause"):
                self.state = WorkerState.RUNNING if command == "start" else WorkerState.PAUSED

    def unknown(self, worker: BaseWorker, command: str) -> UnknownCommand:
        known = [*worker._realsys_commands, *LIFECYCLE_COMMANDS]
        return UnknownCommand(f"{self.name} has no command {command!r}{suggestion(command, known)}")

    def after_poll(self, result: object) -> None:
        if result is Poll.BUSY:
            self.poll_due = True
        elif result is Poll.DONE:
            self.end(WorkerState.COMPLETED)
        elif result is not Poll.IDLE and result is not None:
            raise TypeError(f"poll returned {result!r}, not Poll.BUSY, Poll.IDLE or Poll.DONE")

    def report(self) -> None:
        """Send the worker's final state to its watchers."""
        with contextlib.suppress(InvalidStateError):  # already reported
            self._report.set_result({"state": self.state, "error": self.error})

    def report_failure(self) -> None:
        """Called before `teardown`, which may make other workers fail: the controller must hear of this one first."""
        if self.error:
            self.report()

    def teardown_failed(self, error: Exception) -> None:
        if self._report.done():
            print(f"teardown also failed: {explain(*describe(error))}", file=sys.stderr)
        self.fail(error)

    def finish(self, controller_alive: bool) -> None:
        if controller_alive:
            self._watched.wait(REPORT_SECONDS)
        self.report()
        if self._panel:
            self._panel.close()

    @contextlib.contextmanager
    def ending_on_signals(self, unwind: bool = True) -> Iterator[None]:
        """Within this block, a signal stops the worker cleanly, and any exception becomes the worker's error."""
        armed = True

        def handle(number: int, frame: object) -> None:
            nonlocal armed
            self.end(WorkerState.INTERRUPTED, f"it received {signal_name(number)}")
            if armed and unwind and self.interruptible:
                armed = False
                raise Terminated

        if threading.current_thread() is threading.main_thread():
            # SIGUSR1 dumps the stacks, through faulthandler's C handler, which `signal.getsignal` can't see.
            for number in {signal.SIGTERM, signal.SIGINT, *unclaimed_signals(), *_previous_handlers} - {signal.SIGUSR1}:
                _previous_handlers.setdefault(number, signal.signal(number, handle) or signal.SIG_DFL)
        try:
            try:
                yield
            finally:
                armed = False
        except Terminated:
            pass
        except BaseException as error:
            self.fail(error)


def typed_config(worker: BaseWorker, config: Any) -> Any:
    """Validate `config` if `configure`, or the nearest annotated base version, annotates it with a pydantic model."""
    versions = [base.configure for base in type(worker).__mro__ if hasattr(base, "configure")]
    configure = next(each for each in versions if each.__annotations__.keys() - {"return"})
    if all(hint in (Any, None, dict) for hint in configure.__annotations__.values()):
        return config
    _, parameter = inspect.signature(configure).parameters.values()
    model = parameter.annotation
    if isinstance(model, str):
        model = inspect.unwrap(configure).__globals__.get(model)
    if not hasattr(model, "model_validate"):
        return config
    from realsys.validation import validate

    try:
        return validate(model, config)
    except ConfigError as error:
        raise ConfigError(f"the config does not fit {model.__name__}: {error}") from None


def run_sync(runtime: Runtime, worker: Any) -> None:
    """Serve commands between polls until the worker ends, then tear it down."""
    server = runtime.server
    waiter = Waiter(server.wakeup, server.descriptor)
    commands: dict[str, Callable[..., Any]] = {name: getattr(worker, name) for name in worker._realsys_commands}
    # A worker that does not override `poll` needs no poll after a command.
    polls = getattr(worker.poll, "__func__", None) is not Worker.poll

    def control(call: IncomingCall) -> None:
        if call.command not in LIFECYCLE_COMMANDS:
            raise runtime.unknown(worker, call.command)
        runtime.change_state(call.command)
        if call.command in ("configure", "reconfigure"):
            getattr(worker, call.command)(typed_config(worker, call.args.get("config", {})))
            runtime.configured = True

    def serve(call: IncomingCall) -> None:
        if polls:
            runtime.poll_due = True
        if (method := commands.get(call.command)) is None:
            call.run(lambda: control(call))
            while runtime.configured and runtime.early_calls:
                serve(runtime.early_calls.pop(0))
        elif runtime.configured:
            call.run(method, call.args)
        else:
            runtime.early_calls.append(call)

    with runtime.ending_on_signals():
        stopping, served = runtime.stopping.is_set, 0
        while not stopping():
            if served < COMMANDS_PER_POLL and (call := server.receive()):
                serve(call)
                served += 1
                continue
            drained, served = served < COMMANDS_PER_POLL, 0
            if runtime.poll_due and runtime.state is WorkerState.RUNNING:
                runtime.poll_due = False
                runtime.after_poll(worker.poll())
            elif drained:
                waiter.wait()
    runtime.report_failure()
    try:
        worker.teardown()
    except Exception as error:
        runtime.teardown_failed(error)


def force_exit_later(seconds: float, unless: threading.Event, before_exit: Callable[[], None]) -> None:
    """End a worker whose controller is gone: SIGTERM after `seconds`, and a hard exit after as long again."""

    def escalate() -> None:
        if not unless.wait(seconds):
            os.kill(os.getpid(), signal.SIGTERM)
        if not unless.wait(seconds):
            before_exit()
            os._exit(1)

    threading.Thread(target=escalate, name="realsys-orphaned", daemon=True).start()
