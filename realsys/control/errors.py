"""How a call or a worker can fail."""

from typing import Any

from realsys.errors import RealsysError
from realsys.masking import mask


class MessageError(RealsysError, ValueError):
    """A value can't be sent, or what arrived is not a message."""


class UnknownWorker(RealsysError, LookupError):
    pass


class UnknownCommand(RealsysError, LookupError):
    pass


class IllegalTransition(RealsysError):
    pass


class WrongSecret(RealsysError, PermissionError):
    pass


class RequestTimeout(RealsysError, TimeoutError):
    """No reply came in time. The command may have run, and may still run."""


class WorkerDied(RealsysError, ConnectionError):
    """The worker ended, or froze, before it replied. The command may have run."""


class RemoteError(RealsysError):
    """A command raised in its worker."""

    def __init__(self, worker: str, type_name: str, message: str, traceback: str) -> None:
        super().__init__(worker, type_name, message, traceback)
        self.worker, self.type_name, self.message, self.traceback = worker, type_name, message, traceback

    def __str__(self) -> str:
        return mask(f"{self.worker} raised {self.type_name}: {self.message}\n\n{self.traceback}".rstrip())


class GroupError(RealsysError):
    """Some workers of a group call failed. `results` has the others' answers, and `errors` the failures."""

    def __init__(self, results: dict[str, Any], errors: dict[str, BaseException]) -> None:
        super().__init__(results, errors)
        self.results, self.errors = results, errors

    def __str__(self) -> str:
        names = ", ".join(f"{name} ({type(error).__name__})" for name, error in self.errors.items())
        first = next(iter(self.errors.values()))
        return f"{len(self.errors)} of {len(self.errors) + len(self.results)} calls failed: {names}\n{first}"


class WorkerFailed(RealsysError):
    """A worker's failure ended the run."""

    def __init__(self, worker: str, reason: str) -> None:
        super().__init__(worker, reason)
        self.worker, self.reason = worker, reason

    def __str__(self) -> str:
        return mask(f"{self.worker} failed: {self.reason}")


def describe(error: BaseException) -> list[str]:
    """An exception's type name, message and traceback. A RealsysError explains itself, so it gets no traceback."""
    import traceback

    trace = "" if isinstance(error, RealsysError) else "".join(traceback.format_exception(error))
    parts = [type(error).__name__, str(error), trace]
    return [mask(part).encode(errors="backslashreplace").decode()[-100_000:] for part in parts]


def explain(type_name: str, message: str, trace: str) -> str:
    return f"{type_name}: {message}\n\n{trace}".rstrip() if trace else message


def is_error(error: BaseException, *classes: type[BaseException]) -> bool:
    """Whether `error` is of one of `classes`, whether it was raised here or in a worker that was called.

    Subclasses don't match, since only the name of an exception's own class crosses the wire.
    """
    name = error.type_name if isinstance(error, RemoteError) else type(error).__name__
    return any(name == each.__name__ for each in classes)
