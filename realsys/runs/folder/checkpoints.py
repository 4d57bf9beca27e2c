"""Lists, saves, recovers and prunes a run's checkpoints and `final/`. This module imports no torch."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from realsys.errors import ConfigError
from realsys.manifest import Checksums, Manifest, write_manifest
from realsys.protocol import LedgerSnapshot, StepRecord
from realsys.runs.folder.files import by_step, remove_folder, set_aside, whole_folder, write_whole
from realsys.runs.folder.integrity import FORMAT_VERSION, STATE, Compare, Inspection, by_checksums, find_state
from realsys.terminal import say

# Fills a folder. It may return the checksums of files that it has written, so that those are not read again.
Write = Callable[[Path], Manifest | None]


class State(TypedDict):
    step: int
    ledger: LedgerSnapshot | None
    recent: list[StepRecord]  # the results of the last steps, whose lines the master may not have written yet
    trained_part: NotRequired[dict[str, Any]]  # `TrainerConfig.trained_part`, added when the state is saved
    digests: NotRequired[dict[str, str]]  # the `fixed_inputs`, for a branch from a checkpoint that has left its run


class Checkpoints:
    def __init__(self, run_dir: str | Path) -> None:
        self._folder, self.final = Path(run_dir, "checkpoints"), Path(run_dir, "final")
        self._checksums, self._compare_quickly = Checksums(), by_checksums(trust_mtime=True)

    def latest(self) -> Path | None:
        """The newest checkpoint, unverified. To resume training, call `recover` instead."""
        return next(iter(self._newest_first()), None)

    def latest_step(self) -> int:
        return next((state["step"] for state in map(find_state, self._newest_first()) if state), 0)

    def check(self, trained_part: dict[str, Any]) -> None:
        """Refuse to resume if the checkpoint trained other parameters (LoRA, vision tower) than these settings do."""
        latest = next(filter(find_state, self._newest_first()), None)
        if latest and (change := trained_part_change(latest, trained_part)):
            raise ConfigError(
                f"{change}, so the run can't be resumed. Restore the setting, choose another run_dir, or set the old "
                "run aside with --fresh"
            )

    def recover(self, compare: Compare | None = None) -> Path | None:
        """The newest checkpoint whose files all match their checksums. Newer, damaged ones are set aside.

        If all are damaged nothing is moved, so that the next attempt is refused too and does not start from step 0.
        """
        compare, damaged, intact = compare or by_checksums(), [], None
        for path in self._newest_first():
            if not (found := self._inspect(path, compare)).damage:
                intact = found
                break
            damaged.append(found)
        if damaged and not intact:
            raise ConfigError(
                "\n  ".join(["every checkpoint is damaged, so the run can't go on:", *map(str, damaged)])
                + "\nRestore those files, or set the run aside and start again with --fresh"
            )
        final = find_state(self.final)
        if intact and intact.state and intact.folder != self.final and final and final["step"] == intact.state["step"]:
            final_copy = self._inspect(self.final, compare)  # not resumed from, but it is the run's result
            if not final_copy.is_only_edited:
                damaged.append(final_copy)
            elif final_copy.damage:
                say(f"{self.final} has been edited, and is left as it is: {final_copy}")
        for found in damaged:
            self._set_aside_damaged(found)
        return intact.folder if intact else None

    def save(self, state: State, save_tensors: Write, keep: int) -> None:
        path = self._folder / f"step_{state['step']}"
        if os.path.lexists(path) and (found := self._inspect_quickly(path)).damage:
            self._set_aside_damaged(found)
        if not path.exists():
            for leftover in self._folder.glob(".step_*"):
                if re.fullmatch(r"\.step_\d+\.draft(-old)?", leftover.name):
                    shutil.rmtree(leftover)
            with whole_folder(path) as draft:
                written = save_tensors(draft)
                write_whole(draft / STATE, [json.dumps({"format_version": FORMAT_VERSION, **state})])
                write_manifest(draft, self._checksums, written)
        self._prune(keep)

    def finish(self, step: int, goal: dict[str, int | None], add: Write | None = None) -> None:
        """Build `final/` from a saved step, plus the files that `add` writes.

        `goal` is the configured steps and epochs.
        """
        saved = self._inspect_quickly(self._folder / f"step_{step}")
        with whole_folder(self.final, self._retire_final) as draft:
            known = link_files(saved, draft) | ((add and add(draft)) or {})
            state = read_state(draft) | {"format_version": FORMAT_VERSION, "goal": goal}
            write_whole(draft / STATE, [json.dumps(state)])
            write_manifest(draft, self._checksums, known)

    def finished_at(self, goal: dict[str, int | None]) -> int | None:
        """The run's last step if it has already reached `goal`, and otherwise None."""
        if not (state := find_state(self.final)):
            return None
        is_latest = state["step"] >= max(by_step(self._folder), default=0)
        return state["step"] if is_latest and has_reached(state, goal) else None

    def _newest_first(self) -> list[Path]:
        """`final/` comes after the checkpoint of its step, or first if its step is unknown."""
        steps: dict[Path, float] = {path: step for step, path in by_step(self._folder).items()}
        if os.path.lexists(self.final):
            steps[self.final] = state["step"] - 0.5 if (state := find_state(self.final)) else float("inf")
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _inspect(self, path: Path, compare: Compare) -> Inspection:
        found = Inspection(path, compare)
        if found.state and path != self.final and path.name != f"step_{found.state['step']}":
            found.damage.setdefault(STATE, f"belongs to step {found.state['step']}")
        return found

    def _inspect_quickly(self, path: Path) -> Inspection:
        return self._inspect(path, self._compare_quickly)

    def _prune(self, keep: int) -> None:
        """Keep the newest `keep` checkpoints, and any to which the user has added files, since those describe its
        weights.
        """
        paths, kept = list(by_step(self._folder).values()), 0
        for found in map(self._inspect_quickly, reversed(paths) if len(paths) > keep else ()):
            if found.damage:
                self._set_aside_damaged(found)
            elif (kept := kept + 1) > keep and not found.has_additions:
                remove_folder(found.folder)

    def _retire_final(self) -> None:
        if not os.path.lexists(self.final):
            return
        if (found := self._inspect_quickly(self.final)).damage or found.has_additions:
            aside = set_aside(self.final, f"final_step_{found.state['step']}" if found.state else "damaged_final")
            say(f"{self.final} had files that realsys did not write. It is now {aside}, with the weights that it had")
        else:
            remove_folder(self.final)

    def _set_aside_damaged(self, found: Inspection) -> None:
        aside = set_aside(found.folder, f"damaged_{found.folder.name}")
        say(f"warning: a checkpoint is damaged: {found}. It is not used, and is now {aside}")


def read_state(folder: Path) -> dict[str, Any]:
    if not (state := find_state(folder)):
        raise ConfigError(f"{folder / STATE} is missing or damaged")
    return state


def has_reached(state: dict[str, Any], goal: dict[str, int | None]) -> bool:
    return state.get("goal") == goal or state["step"] >= (goal["steps"] or 1 << 62)


def trained_part_change(folder: Path, trained_part: dict[str, Any]) -> str | None:
    """The first setting by which a checkpoint holds other parameters than `trained_part` would train."""
    before = read_state(folder).get("trained_part", {})  # it may not be verified yet, and so may be damaged
    for key, value in trained_part.items():
        if before.get(key, value) != value:
            return f"trainer.{key} is {json.dumps(value)}, and {folder} was trained with {json.dumps(before[key])}"
    return None


def fixed_inputs(digests: dict[str, str]) -> dict[str, str]:
    """The digests of what a checkpoint depends on: the model, and the data into which its ledger points."""
    return {key: digest for key, digest in digests.items() if key == "model" or key.startswith("data.train")}


def link_files(saved: Inspection, folder: Path) -> Manifest:
    """Put a checkpoint's files, apart from its manifest, into `folder`. Returns the checksums of all but the state."""
    for name in saved.names:
        _link_or_copy(saved.folder / name, folder / name)
    return {name: each for name, each in saved.manifest.items() if name != STATE}


def _link_or_copy(source: Path, target: Path) -> None:
    """Hard-link tensor files and copy the rest, so that editing a config in `final/` leaves the checkpoint intact."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".safetensors" and not source.is_symlink():
        try:
            return os.link(source, target)
        except OSError:  # not every file system has hard links
            pass
    shutil.copy2(source, target)
