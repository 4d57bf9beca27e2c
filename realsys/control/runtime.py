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


_displaced: dict[int, Any] = {}  # the signal handlers from before the worker's


def restore_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        while _displaced:
            signal.signal(*_displaced.popitem())


os.register_at_fork(after_in_child=restore_signals)  # a fork is not the worker, and its parent must be able to end it


class Terminated(BaseException):
    """Raised in the main thread by a signal, to unwind whatever it is doing towards `teardown`."""


class Runtime:
    """The state of one worker, and its urgent commands. `run_sync` or `run_async` calls its hooks."""

    def __init__(self, name: str, server: CommandServer, directory: Directory) -> None:
        self.name, self.server, self._directory = name, server, directory
        self.state = WorkerState.READY
        self.error: str | None = None
        self.stopping = threading.Event()
        self.configured = False
        self.interruptible = True  # whether a signal may cut a sync worker's poll or command short
        self.due = False  # whether `poll` has reason to run
        self.held: list[IncomingCall] = []  # commands that came before `configure`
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
        if not self.due:  # otherwise the loop has been told, and has not yet begun the poll
            self.due = True
            self.server.bell.ring()

    def end(self, state: WorkerState, error: str | None = None) -> None:
        """Decide how the worker ends. The first decision stands, unless it knew of no error and this one does."""
        with self._ending:
            if not self.state.ended or (error and not self.error and state is WorkerState.ERROR):
                self.state, self.error = state, error
        self.stopping.set()
        self.server.bell.ring()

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
            self.report()  # now, so that the controller goes on to signals if the worker takes no notice
            return Future()
        if call.command == WATCH:
            call.reply(self._report)
            self._watched.set()  # only now, so that the report can't miss this caller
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
                detail = "" if not ready else " and configured" if self.configured else " and not configured"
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
            self.due = True
        elif result is Poll.DONE:
            self.end(WorkerState.COMPLETED)
        elif result is not Poll.IDLE and result is not None:
            raise TypeError(f"poll returned {result!r}, not Poll.BUSY, Poll.IDLE or Poll.DONE")

    def report(self) -> None:
        """Tell those who watch how the worker ended."""
        with contextlib.suppress(InvalidStateError):  # they have been told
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
    def signals_end_it(self, unwind: bool = True) -> Iterator[None]:
        """Within this block a signal ends the worker in order. Whatever is raised becomes its error."""
        armed = True

        def handle(number: int, frame: object) -> None:
            nonlocal armed
            self.end(WorkerState.INTERRUPTED, f"it received {signal_name(number)}")
            if armed and unwind and self.interruptible:
                armed = False
                raise Terminated

        if threading.current_thread() is threading.main_thread():
            # SIGUSR1 asks for the stacks, through a handler in C that `signal` can't see.
            for number in {signal.SIGTERM, signal.SIGINT, *unclaimed_signals(), *_displaced} - {signal.SIGUSR1}:
                _displaced.setdefault(number, signal.signal(number, handle) or signal.SIG_DFL)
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
    """`config` as the pydantic model with which the worker's `configure` annotates it, or the one that it overrides."""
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
    waiter = Waiter(server.bell, server.descriptor)
    commands: dict[str, Callable[..., Any]] = {name: getattr(worker, name) for name in worker._realsys_commands}
    polls = getattr(worker.poll, "__func__", None) is not Worker.poll  # else a command need not lead to one

    def control(call: IncomingCall) -> None:
        if call.command not in LIFECYCLE_COMMANDS:
            raise runtime.unknown(worker, call.command)
        runtime.change_state(call.command)
        if call.command in ("configure", "reconfigure"):
            getattr(worker, call.command)(typed_config(worker, call.args.get("config", {})))
            runtime.configured = True

    def serve(call: IncomingCall) -> None:
        if polls:
            runtime.due = True
        if (method := commands.get(call.command)) is None:
            call.run(lambda: control(call))
            while runtime.configured and runtime.held:
                serve(runtime.held.pop(0))
        elif runtime.configured:
            call.run(method, call.args)
        else:
            runtime.held.append(call)

    with runtime.signals_end_it():
        stopping, served = runtime.stopping.is_set, 0
        while not stopping():
            if served < COMMANDS_PER_POLL and (call := server.receive()):
                serve(call)
                served += 1
                continue
            drained, served = served < COMMANDS_PER_POLL, 0
            if runtime.due and runtime.state is WorkerState.RUNNING:
                runtime.due = False
                runtime.after_poll(worker.poll())
            elif drained:
                waiter.wait()
    runtime.report_failure()
    try:
        worker.teardown()
    except Exception as error:
        runtime.teardown_failed(error)


def force_exit_later(seconds: float, unless: threading.Event, last_act: Callable[[], None]) -> None:
    """With the controller gone nobody escalates for us: SIGTERM if the worker is slow to end, and then exit."""

    def escalate() -> None:
        if not unless.wait(seconds):
            os.kill(os.getpid(), signal.SIGTERM)
        if not unless.wait(seconds):
            last_act()
            os._exit(1)

    threading.Thread(target=escalate, name="realsys-orphaned", daemon=True).start()
