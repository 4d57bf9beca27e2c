"""A run's folder: who holds it, and whether a config may go on with what is in it."""

import contextlib
import fcntl
import itertools
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from realsys.errors import ConfigError
from realsys.runs.checkpoints import Checkpoints
from realsys.runs.config import FORMAT_VERSION, RunConfig
from realsys.runs.config.plan import DType
from realsys.runs.config_file import read_settings
from realsys.runs.files import json_line, write_whole
from realsys.runs.sharing import without_credentials

# Only these are ever moved or replaced: the folder may hold the user's own files too.
ENTRIES = (
    *("run.json", "config.yaml", "status.json", "metrics.jsonl", "ledger.jsonl", "changes.jsonl"),
    *("timeline.jsonl", "rollouts", "eval", "checkpoints", "final", "logs"),
)
_FORMER_DEFAULTS = {"trainer.micro_batch_tokens": "1280", "trainer.activation_checkpointing": "false"}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(path)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The system releases the lock when its process ends, so a dead run holds nobody up."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = open(self.path / ".lock", "a+", encoding="utf-8")  # noqa: SIM115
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
            lock.truncate(0)
            lock.write(f"pid {os.getpid()} on {socket.gethostname()}")
            lock.flush()
            yield

    def check(self, config: RunConfig, digests: dict[str, str], fresh: bool) -> None:
        """Refuse a folder that is someone else's, or whose run has trained another model or on other data."""
        if not (self.path / "run.json").exists():
            if taken := [name for name in ENTRIES if (self.path / name).exists()]:
                raise ConfigError(f"run_dir: {self.path} is not a run's folder, and a run would replace its {taken[0]}")
        elif not fresh:
            self.checkpoints.check(config.trainer.trained_part)
            before = self._record()["digests"]
            changed = [key for key in ("model", "data.train") if before[key] != digests.get(key, before[key])]
            if changed and self._has_trained():
                raise ConfigError(
                    f"{' and '.join(changed)} changed since the run in {self.path} began, so it can't be resumed. "
                    "Choose another run_dir, or set the old run aside with --fresh"
                )

    def set_aside(self) -> Path | None:
        if not (self.path / "run.json").exists():
            return None
        names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        aside.mkdir()
        for name in reversed(ENTRIES):  # run.json last: until then the folder is known as ours
            if (self.path / name).exists():
                os.rename(self.path / name, aside / name)
        return aside

    def begin(self, config: RunConfig, digests: dict[str, str]) -> list[str]:
        """Write down what the run goes on with. Returns how that differs from what it had."""
        settings, changes, dtype = config.plain(), [], self.trained_dtype()
        settings["name_store"] = settings["name_store"] and without_credentials(settings["name_store"])
        if (self.path / "config.yaml").exists() and self._has_trained():
            old, new = flatten(read_settings(self.path / "config.yaml")), flatten(settings)
            if "dtype" not in self._record():  # from the first release, which wrote these defaults out
                unset = (key for key in _FORMER_DEFAULTS if new[key] == "null")
                old |= {key: "null" for key in unset if old.get(key) == _FORMER_DEFAULTS[key]}
            changes = [f"{key}: {old[key]} -> {new[key]}" for key in new if key in old and old[key] != new[key]]
            before = self._record()["digests"]
            changes += [f"{key}: its content" for key in digests if before.get(key, digests[key]) != digests[key]]
        if changes:
            with open(self.path / "changes.jsonl", "a", encoding="utf-8") as file:
                file.write(json_line({"after_step": self.checkpoints.latest_step(), "changes": changes}))
        record = {"format_version": FORMAT_VERSION, "digests": digests, "dtype": dtype}
        write_whole(self.path / "run.json", [json_line(record)])
        write_whole(self.path / "config.yaml", [yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)])
        return changes

    def trained_dtype(self) -> DType | None:
        """The dtype in which the run has trained so far, if it has."""
        return self._record().get("dtype") if (self.path / "run.json").exists() and self._has_trained() else None

    def record_dtype(self, dtype: DType) -> None:
        write_whole(self.path / "run.json", [json_line(self._record() | {"dtype": dtype})])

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


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": json.dumps(value)}
    return flat
