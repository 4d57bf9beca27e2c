"""A run's folder: its lock, and whether a config may resume the run that is in it."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from realsys.config import FORMAT_VERSION, RunConfig
from realsys.config.file import read_settings
from realsys.config.plan import DType
from realsys.config.recorded import comparable_file, comparable_run, config_text, describe_changes
from realsys.errors import ConfigError
from realsys.runs.folder.best import BEST, FORMER_BEST, best_record
from realsys.runs.folder.checkpoints import Checkpoints, fixed_inputs
from realsys.runs.folder.files import append_whole, by_step, json_line, set_aside, write_whole
from realsys.runs.folder.history import ROWS_FOLDER, History
from realsys.runs.folder.input_paths import refuse_inputs_within
from realsys.runs.folder.parent import Parent, parent_run, state_digest
from realsys.terminal import say

# Only these are ever moved or replaced: the folder may hold the user's own files too.
ENTRIES = (
    *("run.json", "config.yaml", "status.json", "metrics.jsonl", "ledger.jsonl", "changes.jsonl"),
    *("timeline.jsonl", "rollouts", "batches", "eval", "checkpoints", "final", "logs", "undone", ROWS_FOLDER),
    "failed_episodes",
)
_FORMER_DEFAULTS = {"trainer.micro_batch_tokens": "1280", "trainer.activation_checkpointing": "false"}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(path)
        self.parent: Parent | None = None  # set by `check`, for a branch that has yet to copy its first checkpoint

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder. The OS releases the lock when the process ends, so a dead run blocks nobody."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = open(self.path / ".lock", "a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"run_dir: {self.path} can't be written to: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                raise ConfigError(
                    f"{self.path} is in use by a live run ({lock.read()}); choose another run_dir"
                ) from None
            lock.seek(0)
            if (self.path / ".lock").is_symlink() or not "pid ".startswith(lock.read(4).rstrip("\0")):
                raise ConfigError(f"run_dir: {self.path} has a .lock that is not realsys's; choose another run_dir")
            lock.truncate(0)
            lock.write(f"pid {os.getpid()} on {socket.gethostname()}")
            lock.flush()
            yield

    def earlier_run(self, config: RunConfig, fresh: bool) -> Path | None:
        """The folder of the run that `config` goes on from: this one, or a new branch's parent."""
        if not fresh and self._has_trained():
            return self.path
        return parent_run(config.branch_from) if config.branch_from else None

    def check(self, config: RunConfig, digests: dict[str, str], fresh: bool) -> None:
        """Refuse a folder that is someone else's, or whose run has trained another model or on other data.

        A new branch's checkpoint must pass the same checks.
        """
        if is_run := (self.path / "run.json").exists():
            refuse_inputs_within(config, self._entries() if fresh else self._replaced_entries())
        elif taken := [name for name in ENTRIES if os.path.lexists(self.path / name)]:
            raise ConfigError(f"run_dir: {self.path} is not a run's folder, and a run would replace its {taken[0]}")
        if config.checkpoint.best and os.path.lexists(best := self.path / BEST) and not (is_run and best_record(best)):
            raise ConfigError(f"checkpoint.best: this run did not write {best}, and would replace it. Move it away")
        if resumes := is_run and not fresh:
            self._check_resume(config, digests)
        if config.branch_from and not (resumes and self.checkpoints.latest()):
            self.parent = _checked_parent(config.branch_from, config, digests)

    def _check_resume(self, config: RunConfig, digests: dict[str, str]) -> None:
        advice, record = "Choose another run_dir, or set the old run aside with --fresh", self.record()
        if config.branch_from and not _is_origin(config.branch_from, origin := record.get("branch_from")):
            began = f"branched from {origin['checkpoint']}" if origin else "is no branch"
            raise ConfigError(f"branch_from: {self.path} already has a run, which {began}. {advice}")
        self.checkpoints.check(config.trainer.trained_part)
        if (changed := _changed_inputs(record["digests"], digests)) and self._has_trained():
            raise ConfigError(
                f"{' and '.join(changed)} changed since the run in {self.path} began, so it can't be resumed. {advice}"
            )

    def set_aside(self) -> Path | None:
        if not (self.path / "run.json").exists():
            return None
        names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in itertools.count(1))
        aside = next(path for path in names if not os.path.lexists(path))
        try:
            aside.mkdir()
            for path in reversed(self._entries()):  # run.json last: until then the folder is known as ours
                shutil.move(path, aside / path.name)
        except OSError as error:
            raise ConfigError(f"--fresh: the run can't be moved to {aside} ({error}); choose another run_dir") from None
        return aside

    def begin(self, config: RunConfig, digests: dict[str, str]) -> list[str]:
        """Record the config and digests that the run now uses. Returns how they differ from the recorded ones.

        A new branch is compared with its parent's run, and gets its copy of the checkpoint.
        """
        parent, dtype = self.parent, self.trained_dtype()
        text = config_text(config, replacing=self.path / "config.yaml")
        if parent:
            changes = RunFolder(parent.run_dir)._changes(config, digests) if parent.run_dir else []
            changes = [each for each in changes if not each.startswith(("run_dir:", "branch_from:", "replay_of:"))]
        else:
            changes = self._changes(config, digests)
        self._write_config(text, digests, dtype, config.branch_from)
        if changes:
            step = parent.step if parent else self.checkpoints.latest_step()
            append_whole(self.path / "changes.jsonl", json_line({"after_step": step, "changes": changes}))
        if parent:
            parent.copy_into(self.path)
            self.parent = None
        return changes

    def keep_rows(self, files: dict[str, str]) -> dict[str, str]:
        """Copy the files of functions' rows into the folder, for the workers and a resume. Returns the new paths."""
        kept = {key: self.path / ROWS_FOLDER / os.path.basename(file) for key, file in files.items()}
        for key, path in kept.items():
            if path != Path(files[key]):
                with open(files[key], encoding="utf-8") as lines:
                    write_whole(path, lines, durable=True)
        return {key: str(path) for key, path in kept.items()}

    def _changes(self, config: RunConfig, digests: dict[str, str]) -> list[str]:
        if not (self.path / "config.yaml").exists() or not self._has_trained():
            return []
        old, new = comparable_file(read_settings(self.path / "config.yaml")), comparable_run(config)
        if "dtype" not in self.record():  # from the first release, which wrote these defaults out
            unset = (key for key in _FORMER_DEFAULTS if new[key] == "null")
            old |= {key: "null" for key in unset if old.get(key) == _FORMER_DEFAULTS[key]}
        before = self.record()["digests"]
        edited = [f"{key}: its content" for key in digests if before.get(key, digests[key]) != digests[key]]
        return describe_changes(old, new) + edited

    def trained_dtype(self, fresh: bool = False) -> DType | None:
        """The dtype in which the run has trained so far, if it has. A new branch has its parent's."""
        if self.parent:
            return RunFolder(self.parent.run_dir).trained_dtype() if self.parent.run_dir else None
        if fresh:
            return None
        return self.record().get("dtype") if (self.path / "run.json").exists() and self._has_trained() else None

    def record_dtype(self, dtype: DType) -> None:
        write_whole(self.path / "run.json", [json_line(self.record() | {"dtype": dtype})], durable=True)

    def _write_config(self, text: str, digests: dict[str, str], dtype: DType | None, branch_from: str | None) -> None:
        """Write `config.yaml`, and `run.json`, which later shows whether the user edited the config or moved the
        folder.
        """
        path, before = self.path / "config.yaml", self.record() if (self.path / "run.json").exists() else {}
        if path.is_symlink() or (path.exists() and _is_edited(path, before.get("config_sha256"))):
            say(f"{path} is written anew. Your edited one is now {set_aside(path, 'config_edited.yaml')}")
        record = {"format_version": FORMAT_VERSION, "digests": digests, "dtype": dtype}
        record["config_sha256"] = hashlib.sha256(text.encode()).hexdigest()
        record["run_dirs"] = sorted({*before.get("run_dirs", ()), str(self.path)})
        origin = self.parent.record if self.parent else self.checkpoints.latest() and before.get("branch_from")
        if origin:
            record["branch_from"] = origin | {"checkpoint": branch_from or origin["checkpoint"]}  # it may have moved
        write_whole(self.path / "run.json", [json_line(record)], durable=True)
        write_whole(path, [text], durable=True)

    def _entries(self) -> list[Path]:
        """All that belongs to the run, with the `final/` and `best/` folders that it has set aside."""
        finals = [*self.path.glob("final_step_*/trainer"), *self.path.glob("damaged_final*/trainer")]
        former = [*(each.parent for each in finals), *filter(best_record, self.path.glob("best_step_*"))]
        return [self.path / name for name in ENTRIES if os.path.lexists(self.path / name)] + former + self._bests()

    def _bests(self) -> list[Path]:
        """Earlier releases left these names to the user, so only their content shows that they are the run's."""
        best, former = self.path / BEST, self.path / FORMER_BEST
        return [best] * bool(best_record(best)) + [former] * any(map(best_record, by_step(former).values()))

    def _replaced_entries(self) -> list[Path]:
        """The entries that a resumed run may prune, replace or roll back."""
        found = [self.checkpoints.final, *by_step(self.path / "checkpoints").values(), *self._bests()]
        return found + [path for _, path in History(self.path).step_files()]

    def _has_trained(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return self.checkpoints.latest() is not None or (metrics.exists() and b'"loss"' in metrics.read_bytes())

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / "run.json").read_bytes())
            version = record["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{self.path / 'run.json'} can't be read ({error}); --fresh sets the run aside") from None
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade realsys"
            )
        return record


def _changed_inputs(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Those that rule a resume out. A dry run may have no digest of the model."""
    keys = fixed_inputs(before | now)
    return [key for key in keys if before.get(key) != now.get(key) and (key != "model" or key in now)]


def _checked_parent(checkpoint: str, config: RunConfig, digests: dict[str, str]) -> Parent:
    parent = Parent(checkpoint)
    before = parent.state.get("digests") or (parent.run_dir and RunFolder(parent.run_dir).record()["digests"])
    if not before:
        raise ConfigError(
            f"branch_from: {checkpoint} does not say which model and data it was trained on, and is not in its run's "
            "folder, which would. Give the checkpoint in that folder, or give this one as `model`"
        )
    if "model" in (changed := _changed_inputs(before, digests)):
        raise ConfigError(
            f"branch_from: {checkpoint} was trained from another model than {config.model}. `model` must be the one "
            "with which that run began, and stays the KL's reference"
        )
    if changed:
        raise ConfigError(
            f"branch_from: {checkpoint} was trained on another {' and '.join(changed)}, so its place in the data does "
            "not apply. To train its weights on other data, give it as `model` in place of `branch_from`"
        )
    parent.check(config.trainer)
    return parent


def _is_origin(checkpoint: str, origin: dict[str, Any] | None) -> bool:
    """Whether a branch began at that checkpoint, which may have been deleted or moved since."""
    if not origin:
        return False
    is_same_path = os.path.realpath(checkpoint) == os.path.realpath(origin["checkpoint"])
    return is_same_path or state_digest(Path(checkpoint)) == origin["state_sha256"]


def _is_edited(config: Path, sha256: str | None) -> bool:
    if sha256:
        return hashlib.sha256(config.read_bytes()).hexdigest() != sha256
    # The first release recorded no checksum, so detect an edit by comments or layout that a dump would not have.
    return config.read_bytes() != yaml.safe_dump(read_settings(config), sort_keys=False, allow_unicode=True).encode()
