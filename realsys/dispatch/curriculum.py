"""A user's sampler, which chooses each next training row from the rewards so far. It runs in the manager."""

import collections
import contextlib
import inspect
import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from realsys.config.base import FunctionConfig
from realsys.control.errors import describe, explain
from realsys.dispatch.row_order import PromptRef, SourceRows
from realsys.errors import ConfigError, naming
from realsys.limits import MAX_SAMPLER_STATE_BYTES, MIB
from realsys.loading import accepted_arguments, load_object
from realsys.protocol import OrderState

ReadRow = Callable[[str, int], dict[str, Any]]  # by source and number
_METHODS = ("next_row", "update", "state_dict", "load_state_dict")


def sampler_class(settings: FunctionConfig) -> Any:
    """Load the class, and check its methods and arguments without making one."""
    with naming("data.sampler", settings.path):
        kind = load_object(settings.path)
        if missing := [name for name in _METHODS if not callable(getattr(kind, name, None))]:
            raise ConfigError(f"it should be a class with the methods {', '.join(_METHODS)}; it lacks {missing[0]}")
        try:
            inspect.signature(kind).bind(**accepted_arguments(kind, {"rows": {}, "seed": 0}) | settings.args)
        except TypeError as error:
            raise ConfigError(f"its args don't fit {kind.__name__}: {error}") from None
    return kind


class Curriculum:
    """A `RowOrder`. A row's epoch is the number of times that it has been drawn before."""

    def __init__(
        self,
        settings: FunctionConfig,
        sources: dict[str, SourceRows],
        read_row: ReadRow,
        seed: int,
        epochs: int | None,
        saved: OrderState | None = None,
    ) -> None:
        self._path, self._class, self._sources = settings.path, settings.path.rpartition(":")[2], sources
        self._end = epochs and epochs * sum(each.usable for each in sources.values())
        self._rows = {name: _UsableRows(name, each, read_row) for name, each in sources.items()}
        self._seeds = saved["seeds"] if saved else {}
        # A run that had no sampler before goes on with each source's next epoch.
        cursors = (saved.get("first_cursors") or saved["cursors"]) if saved else {}
        self._first_epochs = {name: math.ceil(cursors.get(name, 0) / each.rows) for name, each in sources.items()}
        self._times = {name: collections.Counter[int]() for name in sources}
        for name, counts in saved.get("times", {}).items() if saved else ():
            for row, times in counts:
                self._times[name][row] = times
        self.error: str | None = None
        with self._recording_errors():
            kind = sampler_class(settings)
            self._sampler = kind(**accepted_arguments(kind, {"rows": self._rows, "seed": seed}) | settings.args)
            if saved and saved.get("sampler_class") == self._class:  # another class starts without a state
                self._sampler.load_state_dict(json.loads(saved["sampler"]))
        if self.error:
            raise ConfigError(self.error)

    def has_next(self, drawn: int) -> bool:
        return not self._end or drawn < self._end

    def next(self) -> PromptRef | None:
        with self._recording_errors():
            source, row = self._checked(self._sampler.next_row())
            self._times[source][row] += 1
            return PromptRef(self._first_epochs[source] + self._times[source][row] - 1, row, source)
        return None

    def observe(self, place: PromptRef, rewards: Sequence[float]) -> None:
        with self._recording_errors():
            self._sampler.update(place.source, place.row, list(rewards))

    def state(self) -> OrderState:
        """`cursors` is where a `Mixture` would go on: after each source's latest epoch."""
        first = {name: self._first_epochs[name] * each.rows for name, each in self._sources.items()}
        cursors = {
            name: first[name] + max(self._times[name].values(), default=0) * each.rows
            for name, each in self._sources.items()
        }
        state = OrderState(seeds=self._seeds, cursors=cursors, shares={}, drawn={}, first_cursors=first)
        state["sampler_class"] = self._class
        state["times"] = {name: list(map(list, counts.items())) for name, counts in self._times.items()}
        with self._recording_errors():
            # As text, since a random generator's state may have integers that are too large for a message.
            state["sampler"] = json.dumps(self._sampler.state_dict())
            if len(state["sampler"]) > MAX_SAMPLER_STATE_BYTES:
                raise ConfigError(f"its state_dict is over {MAX_SAMPLER_STATE_BYTES // MIB} MiB of JSON")
        return state

    def _checked(self, chosen: Any) -> tuple[str, int]:
        with contextlib.suppress(TypeError, ValueError, KeyError):
            source, row = chosen
            if operator.index(row) in self._rows[source]:
                return str(source), operator.index(row)
        raise ConfigError(
            f"next_row should return (source, number), with a source of {', '.join(self._rows)} and a number that is "
            f"in rows[source], not {chosen!r:.80}"
        )

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """An error would recur after a restart of the manager, so it is kept, and ends the run."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.error = self.error or f"data.sampler ({self._path}): {explain(*describe(error))}"


class _UsableRows(Mapping[int, dict[str, Any]]):
    """A source's rows by their number, without the skipped ones. A row is read only when it is asked for."""

    def __init__(self, name: str, source: SourceRows, read_row: ReadRow) -> None:
        self._name, self._source, self._read_row = name, source, read_row

    def __contains__(self, number: object) -> bool:
        return number in range(self._source.rows) and number not in self._source.skipped

    def __getitem__(self, number: int) -> dict[str, Any]:
        if number not in self:
            raise KeyError(number)
        return self._read_row(self._name, number)

    def __iter__(self) -> Iterator[int]:
        return (number for number in range(self._source.rows) if number not in self._source.skipped)

    def __len__(self) -> int:
        return self._source.usable
