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
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.files import append_whole, by_step, json_line, set_aside, write_whole
from realsys.runs.folder.history import History
from realsys.runs.folder.input_paths import refuse_inputs_within
from realsys.terminal import say

ROWS_FOLDER = "rows"  # the rows that functions gave
# Only these are ever moved or replaced: the folder may hold the user's own files too.
ENTRIES = (
    *("run.json", "config.yaml", "status.json", "metrics.jsonl", "ledger.jsonl", "changes.jsonl"),
    *("timeline.jsonl", "rollouts", "batches", "eval", "checkpoints", "final", "logs", "undone", ROWS_FOLDER),
)
_FORMER_DEFAULTS = {"trainer.micro_batch_tokens": "1280", "trainer.activation_checkpointing": "false"}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(path)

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

    def check(self, config: RunConfig, digests: dict[str, str], fresh: bool) -> None:
        """Refuse a folder that is someone else's, or whose run has trained another model or on other data."""
        if not (self.path / "run.json").exists():
            if taken := [name for name in ENTRIES if os.path.lexists(self.path / name)]:
                raise ConfigError(f"run_dir: {self.path} is not a run's folder, and a run would replace its {taken[0]}")
            return
        refuse_inputs_within(config, self._entries() if fresh else self._replaced_entries())
        if not fresh:
            self.checkpoints.check(config.trainer.trained_part)
            before = self._record()["digests"]
            changed = ["model"] if before["model"] != digests.get("model", before["model"]) else []
            changed += [
                key for key in before | digests if _is_training_data(key) and before.get(key) != digests.get(key)
            ]
            if changed and self._has_trained():
                raise ConfigError(
                    f"{' and '.join(changed)} changed since the run in {self.path} began, so it can't be resumed. "
                    "Choose another run_dir, or set the old run aside with --fresh"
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
        """Record the config and digests that the run now uses. Returns how they differ from the recorded ones."""
        changes, dtype = [], self.trained_dtype()
        text = config_text(config, replacing=self.path / "config.yaml")
        if (self.path / "config.yaml").exists() and self._has_trained():
            old, new = comparable_file(read_settings(self.path / "config.yaml")), comparable_run(config)
            if "dtype" not in self._record():  # from the first release, which wrote these defaults out
                unset = (key for key in _FORMER_DEFAULTS if new[key] == "null")
                old |= {key: "null" for key in unset if old.get(key) == _FORMER_DEFAULTS[key]}
            changes = describe_changes(old, new)
            before = self._record()["digests"]
            changes += [f"{key}: its content" for key in digests if before.get(key, digests[key]) != digests[key]]
        if changes:
            append_whole(
                self.path / "changes.jsonl",
                json_line({"after_step": self.checkpoints.latest_step(), "changes": changes}),
            )
        self._write_config(text, digests, dtype)
        return changes

    def keep_rows(self, files: dict[str, str]) -> dict[str, str]:
        """Copy the files of functions' rows into the folder, for the workers and a resume. Returns the new paths."""
        kept = {key: self.path / ROWS_FOLDER / os.path.basename(file) for key, file in files.items()}
        for key, path in kept.items():
            if path != Path(files[key]):
                with open(files[key], encoding="utf-8") as lines:
                    write_whole(path, lines, durable=True)
        return {key: str(path) for key, path in kept.items()}

    def trained_dtype(self) -> DType | None:
        """The dtype in which the run has trained so far, if it has."""
        return self._record().get("dtype") if (self.path / "run.json").exists() and self._has_trained() else None

    def record_dtype(self, dtype: DType) -> None:
        write_whole(self.path / "run.json", [json_line(self._record() | {"dtype": dtype})], durable=True)

    def _write_config(self, text: str, digests: dict[str, str], dtype: DType | None) -> None:
        """Write `config.yaml`, and `run.json`, which later shows whether the user edited the config or moved the
        folder.
        """
        path, before = self.path / "config.yaml", self._record() if (self.path / "run.json").exists() else {}
        if path.is_symlink() or (path.exists() and _is_edited(path, before.get("config_sha256"))):
            say(f"{path} is written anew. Your edited one is now {set_aside(path, 'config_edited.yaml')}")
        record = {"format_version": FORMAT_VERSION, "digests": digests, "dtype": dtype}
        record["config_sha256"] = hashlib.sha256(text.encode()).hexdigest()
        record["run_dirs"] = sorted({*before.get("run_dirs", ()), str(self.path)})
        write_whole(self.path / "run.json", [json_line(record)], durable=True)
        write_whole(path, [text], durable=True)

    def _entries(self) -> list[Path]:
        """All that belongs to the run, with the `final/` folders that it has set aside."""
        former = [*self.path.glob("final_step_*/trainer"), *self.path.glob("damaged_final*/trainer")]
        return [self.path / name for name in ENTRIES if os.path.lexists(self.path / name)] + [x.parent for x in former]

    def _replaced_entries(self) -> list[Path]:
        """The entries that a resumed run may prune, replace or roll back."""
        found = [self.checkpoints.final, *by_step(self.path / "checkpoints").values()]
        return found + [path for _, path in History(self.path).step_files()]

    def _has_trained(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return self.checkpoints.latest() is not None or (metrics.exists() and b'"loss"' in metrics.read_bytes())

    def _record(self) -> dict[str, Any]:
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


def _is_training_data(digest_key: str) -> bool:
    return digest_key == "data.train" or digest_key.startswith("data.train.")


def _is_edited(config: Path, sha256: str | None) -> bool:
    if sha256:
        return hashlib.sha256(config.read_bytes()).hexdigest() != sha256
    # The first release recorded no checksum, so detect an edit by comments or layout that a dump would not have.
    return config.read_bytes() != yaml.safe_dump(read_settings(config), sort_keys=False, allow_unicode=True).encode()
