"""A run's checkpoints and `final/`: which there are, and the state beside their tensors. This needs no torch."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from realsys.dispatch.ledger import Snapshot
from realsys.errors import ConfigError
from realsys.runs.files import by_step, remove_folder, whole_folder, write_whole

FORMAT_VERSION = 1
STATE = "trainer/state.json"


class State(TypedDict):
    step: int
    ledger: Snapshot | None
    recent: list[dict[str, Any]]  # the results of the last steps, whose lines the master may not have written yet
    trained_part: NotRequired[dict[str, Any]]  # the first release did not write it


class Checkpoints:
    def __init__(self, run_dir: str | Path) -> None:
        self._folder, self.final = Path(run_dir, "checkpoints"), Path(run_dir, "final")

    def latest(self) -> Path | None:
        found = by_step(self._folder)
        if self.final.exists():
            found.setdefault(read_state(self.final)["step"], self.final)
        return found[max(found)] if found else None

    def latest_step(self) -> int:
        latest = self.latest()
        return read_state(latest)["step"] if latest else 0

    def check(self, trained_part: dict[str, Any]) -> None:
        """Refuse to go on from a checkpoint that holds other weights than these settings train."""
        if latest := self.latest():
            before = read_state(latest).get("trained_part", {"lora": None, "freeze_vision": True})
            for key, value in trained_part.items():
                if before[key] != value:
                    raise ConfigError(
                        f"trainer.{key} is {json.dumps(value)}, and {latest} was trained with "
                        f"{json.dumps(before[key])}, so the run can't be resumed. Restore the setting, choose "
                        "another run_dir, or set the old run aside with --fresh"
                    )

    def save(self, state: State, save_tensors: Callable[[Path], None], keep: int) -> None:
        path = self._folder / f"step_{state['step']}"
        if not path.exists():
            for leftover in self._folder.glob(".step_*"):
                shutil.rmtree(leftover)
            with whole_folder(path) as draft:
                save_tensors(draft)
                write_whole(draft / STATE, [json.dumps({"format_version": FORMAT_VERSION, **state})])
        for old in list(by_step(self._folder).values())[:-keep]:
            remove_folder(old)

    def finish(self, step: int, goal: dict[str, int | None], add: Callable[[Path], None] | None = None) -> None:
        """Make a saved step `final/`, with what `add` puts in. `goal` is the steps and epochs that were asked for."""
        with whole_folder(self.final) as draft:
            shutil.copytree(self._folder / f"step_{step}", draft, copy_function=_link, dirs_exist_ok=True)
            if add:
                add(draft)
            write_whole(draft / STATE, [json.dumps({**read_state(draft), "goal": goal})])

    def finished_at(self, goal: dict[str, int | None]) -> int | None:
        """The last step of a run that has nothing left to do for `goal`."""
        if not self.final.exists():
            return None
        state = read_state(self.final)
        reached = state.get("goal") == goal or state["step"] >= (goal["steps"] or 1 << 62)
        return state["step"] if reached and state["step"] >= max(by_step(self._folder), default=0) else None


def read_state(folder: Path) -> dict[str, Any]:
    try:
        state = json.loads((folder / STATE).read_bytes())
        version = state["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{folder / STATE} can't be read ({error}); move {folder} away to resume from the checkpoint before"
        ) from None
    if version != FORMAT_VERSION:
        raise ConfigError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}; upgrade realsys")
    return state


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)
