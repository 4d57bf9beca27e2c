"""`best/`: the weights of the best evaluation in the run's history. This module imports no torch.

A rollback may undo that evaluation. So a superseded `best/` waits in `former_best/` for as long as the run could go
back to a checkpoint at which it was the best.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from realsys.config import RunConfig
from realsys.manifest import Checksums, Manifest, write_manifest
from realsys.masking import SECRET_NAME
from realsys.runs.folder.checkpoints import Write, link_files
from realsys.runs.folder.files import by_step, free_name, remove_folder, set_aside, sync, write_whole
from realsys.runs.folder.integrity import FORMAT_VERSION, STATE, Inspection, by_checksums, find_state
from realsys.terminal import say

BEST, FORMER_BEST = "best", "former_best"
_PROMPT_KEYS = {"prompt_key", "system_prompt", "template", "chat", "chat_template_kwargs", "image_key", "tools_key"}


class Criterion(TypedDict):
    """Values can be compared only if all of this is equal."""

    metric: str
    mode: str
    evaluation: str  # a digest of the model, and of each evaluation set's rows and of how they are asked and scored


def criterion_of(run: RunConfig, digests: dict[str, str]) -> Criterion | None:
    if not run.checkpoint.best:
        return None
    inputs = {key: digest for key, digest in digests.items() if key == "model" or key.startswith("data.eval")}
    settings = run.eval.model_dump(exclude={"every"}, exclude_defaults=True)
    sets = {name: _how_it_is_scored(source.run) for name, source in run.eval_sources.items()}
    digest = hashlib.sha256(json.dumps([inputs, settings, sets], sort_keys=True).encode()).hexdigest()
    return Criterion(metric=run.checkpoint.best, mode=run.checkpoint.best_mode, evaluation=digest)


def _how_it_is_scored(run: RunConfig) -> list[Any]:
    """Functions count by name, since their files may move."""
    prompts = run.data.model_dump(include=_PROMPT_KEYS, exclude_defaults=True)
    rewards = [
        [
            each.path.rpartition(":")[2],
            each.weight,
            each.form,
            _comparable(each.args) if ":" in each.path else each.args,
        ]
        for each in run.reward
    ]
    workflows = {
        name: [each.path.rpartition(":")[2], _comparable(each.args)]
        for name, each in {"": run.workflow, **run.workflows}.items()
        if each
    }
    return [run.eval_sampling.model_dump(exclude_defaults=True), prompts, rewards, workflows]


def _comparable(args: Any) -> Any:
    """Numbers and plain words, without keys, addresses and paths.

    Those change without changing the scores, and a digest in `best/` would let its reader test guesses at a password.
    """
    if isinstance(args, dict):
        return {name: _comparable(value) for name, value in args.items() if not SECRET_NAME.search(name)}
    if isinstance(args, list):
        return [_comparable(value) for value in args]
    if isinstance(args, str):
        return [word for word in args.split() if re.fullmatch(r"\W*([^\W\d]+|\d{1,3})\W*", word)]
    return args


def best_record(folder: Path) -> dict[str, Any] | None:
    """The step, the value and the criterion. None unless realsys has written `folder` as a `best/`."""
    state = None if folder.is_symlink() else find_state(folder)
    return {"step": state["step"], **state["best"]} if state and isinstance(state.get("best"), dict) else None


class BestFolder:
    """One thread of the trainer's rank 0 is the only writer."""

    def __init__(self, run_dir: str | Path, criterion: Criterion | None) -> None:
        self._run_dir, self._criterion = Path(run_dir), criterion
        self.path, self._former = self._run_dir / BEST, self._run_dir / FORMER_BEST
        self._drafts: dict[int, Manifest] = {}  # by step, with the checksums that their writers gave
        self._checksums, self._compare = Checksums(), by_checksums(trust_mtime=True)

    def rewind(self, step: int) -> None:
        """Make `best/` what it was at `step`, also if a kill has interrupted a replacement."""
        self.discard_drafts()
        for folder in (self.path, *self._formers().values()):
            if not (record := best_record(folder)):
                continue
            if record["step"] > step:
                (self._run_dir / "undone").mkdir(exist_ok=True)
                os.rename(folder, aside := free_name(self._run_dir / "undone" / f"best_step_{record['step']}"))
                say(f"the best model, of step {record['step']}, is undone with that step, and is now {aside}")
            elif self._criterion and not self._criterion.items() <= record.items():
                if folder == self.path:
                    self._set_aside("was chosen by another metric or evaluation")
                elif not self._is_changed(folder):
                    remove_folder(folder)
        if (formers := self._formers()) and not os.path.lexists(self.path):
            os.rename(formers[max(formers)], self.path)
        self.prune()

    def write_draft(self, step: int, write: Write) -> None:
        """Keep a step's weights until `judge` has their evaluation."""
        shutil.rmtree(self._draft(step), ignore_errors=True)
        self._draft(step).mkdir()
        self._drafts[step] = write(self._draft(step)) or {}

    def judge(self, step: int, metrics: Mapping[str, float | None], write: Write | None) -> None:
        """Make that step the best, if it is. Only then is `write` called; without one, the step's draft is used.

        A step that has neither has been judged before: a restarted master has evaluated it again.
        """
        assert self._criterion
        value, failed = metrics.get(self._criterion["metric"]), metrics.get("eval/failed") or 0
        if value is not None and math.isfinite(value) and self._beats(best_record(self.path), step, value, failed):
            if write:
                self.write_draft(step, write)
            if step in self._drafts:
                record = {**self._criterion, "value": value, "failed": failed}
                self._commit(step, {"format_version": FORMAT_VERSION, "step": step, "best": record})
        self.discard_drafts(up_to=step)

    def add_files(self, add: Write) -> None:
        """Replace `best/` by a copy with the files that `add` writes, unless the user has changed it."""
        if (record := best_record(self.path)) and not self._is_changed(self.path):
            found = Inspection(self.path, self._compare)
            assert found.state
            self.write_draft(record["step"], lambda draft: link_files(found, draft) | (add(draft) or {}))
            self._commit(record["step"], found.state)

    def prune(self) -> None:
        """Remove the former bests that no resume can need."""
        formers, record = self._formers(), best_record(self.path)
        starts = by_step(self._run_dir / "checkpoints") or [0]
        ends = [*list(formers)[1:], record["step"] if record else math.inf]
        for (step, folder), end in zip(formers.items(), ends, strict=False):
            if not any(step <= start < end for start in starts) and not self._is_changed(folder):
                remove_folder(folder)
        with contextlib.suppress(OSError):  # unless it is empty
            self._former.rmdir()

    def discard_drafts(self, up_to: float = math.inf) -> None:
        for path in (*self._run_dir.glob(".best_step_*"), *self._former.glob(".step_*")):
            if (found := re.fullmatch(r"\.(best_)?step_(\d+)\.draft(-old)?", path.name)) and int(found[2]) <= up_to:
                shutil.rmtree(path)
        self._drafts = {step: files for step, files in self._drafts.items() if step > up_to}

    def _beats(self, record: dict[str, Any] | None, step: int, value: float, failed: float) -> bool:
        """The earlier step wins a tie."""
        if not record:
            return True
        if step <= record["step"]:  # evaluated again after a resume
            return False
        if record["mode"] == "max":
            return value > record["value"]
        # A failed episode counts as the lowest reward, which here would make the evaluation look better.
        is_flattered = failed > record["failed"] and re.search(r"/(reward|pass@\d+|mean)$", record["metric"])
        return value < record["value"] and not is_flattered

    def _commit(self, step: int, state: dict[str, Any]) -> None:
        draft = self._draft(step)
        write_whole(draft / STATE, [json.dumps(state)])
        write_manifest(draft, self._checksums, self._drafts.pop(step))
        sync(*draft.rglob("*"), draft)
        if (record := best_record(self.path)) and not self._is_changed(self.path):
            self._former.mkdir(exist_ok=True)
            os.rename(self.path, free_name(self._former / f"step_{record['step']}"))
        elif os.path.lexists(self.path):
            self._set_aside("had files that realsys did not write")
        os.rename(draft, self.path)
        sync(self._run_dir)
        self.prune()

    def _draft(self, step: int) -> Path:
        return self._run_dir / f".best_step_{step}.draft"

    def _formers(self) -> dict[int, Path]:
        return {step: folder for step, folder in by_step(self._former).items() if best_record(folder)}

    def _is_changed(self, folder: Path) -> bool:
        return bool((found := Inspection(folder, self._compare)).damage or found.has_additions)

    def _set_aside(self, reason: str) -> None:
        record = best_record(self.path)
        aside = set_aside(self.path, f"best_step_{record['step']}" if record else "your_best")
        say(f"{self.path} {reason}. It is now {aside}, with the weights that it had")
