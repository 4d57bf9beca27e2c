"""The run that is replayed. Its folder is only ever read, and its config's secrets are not filled in."""

import contextlib
import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from realsys.config.file import read_config
from realsys.data.dataset import Dataset
from realsys.data.sources import open_source
from realsys.errors import ConfigError
from realsys.protocol import BatchGroup, PlainEpisode
from realsys.rollout.episode import as_json, from_plain, to_plain
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.files import by_step
from realsys.runs.folder.history import ROWS_FOLDER, History
from realsys.runs.folder.run_folder import RunFolder
from realsys.runs.folder.saved_steps import SavedGroup, SavedStep, read_lines, read_step
from realsys.runs.replay.first_release import read_old_step


class Original:
    def __init__(self, run_dir: str | Path) -> None:
        self.folder = Path(run_dir)
        if not (self.folder / "run.json").is_file() or not (self.folder / "config.yaml").is_file():
            raise ConfigError(f"{run_dir} is not the folder of a run, which has a run.json and a config.yaml")
        self.record = RunFolder(run_dir).record()
        self.config = read_config(self.folder / "config.yaml")
        self.checkpoints = by_step(self.folder / "checkpoints")
        self.first_step: int = self.record.get("branch_from", {}).get("step", 0)  # its own rollouts come after this
        self._datasets: dict[str, Dataset] = {}

    @functools.cached_property
    def metrics(self) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self._records("metrics.jsonl", "step")}

    @functools.cached_property
    def last_step(self) -> int:
        """A run that was killed may have checkpointed a step that its metrics lack."""
        return max([Checkpoints(self.folder).latest_step(), *self.metrics])

    @property
    def function_rows(self) -> dict[str, str]:
        """The latest file of each function's rows, by `DataSource.key`."""
        files = sorted((self.folder / ROWS_FOLDER).glob("*-*.jsonl"), key=lambda path: path.stat().st_mtime)
        return {path.name.rpartition("-")[0]: str(path) for path in files}

    def changes_after(self, step: int) -> dict[str, int]:
        """For each key that was changed when the run resumed after `step`, the last step before it had its value."""
        resumes = [each for each in self._records("changes.jsonl", "after_step") if each["after_step"] > step]
        return {text.partition(": ")[0]: each["after_step"] for each in resumes for text in each.get("changes", ())}

    def step(self, step: int) -> SavedStep:
        """Raises ConfigError, with the cause, unless all of the step has been saved."""
        lines, batch = (History(self.folder).step_file(kind, step) for kind in ("rollouts", "batches"))
        if needed := self.metrics.get(step, {}).get("rollouts/needed_bytes"):
            raise ConfigError(
                f"the rollouts of step {step} were not saved in full: they needed about {needed} bytes, which was over "
                "rollout.max_saved_bytes. Raise that setting in a run that you want to replay"
            )
        if not lines.exists():
            raise ConfigError(f"the rollouts of step {step} are not saved: there is no {lines}")
        if batch.exists():
            saved = read_step(lines, batch)
            if (found := saved.header["batch"]["step"]) != step:
                raise ConfigError(f"{batch} holds step {found}")
            return saved
        _, first, _ = next(read_lines(lines), (0, {}, 0))
        if not first or "episode" in first:
            raise ConfigError(
                f"the rollouts of step {step} are not saved in full: there is no {batch}. Either it was deleted, or "
                "the step did not fit in rollout.max_saved_bytes. Raise that setting in a run that you want to replay"
            )
        return read_old_step(lines, self.config, self._ledger.get(step), self.metrics.get(step), self.checkpoints)

    def with_extras(self, lease: BatchGroup, group: SavedGroup, extras: Collection[str]) -> list[PlainEpisode]:
        """A group's episodes with the `extras` of `to_plain`, which a run saves only if its own functions take them."""
        episodes = [episode.copy() for episode in group.episodes]
        if "row" in extras and "row_json" not in episodes[0]:
            row = as_json(self._dataset(lease["source"])[lease["row"]])
            episodes = [episode | {"row_json": row} for episode in episodes]
        if "messages" in extras and "messages_json" not in episodes[0]:
            if self.config.train_sources[lease["source"]].run.own_workflows:
                raise ConfigError(
                    "your advantage or loss takes `messages`. A run saves a workflow's only if its own advantage or "
                    f"loss takes them, and that of {self.folder} did not"
                )
            for episode in episodes:
                made = to_plain(from_plain(episode, group.images), group.images, ["messages"])
                episode["messages_json"] = made["messages_json"]
        return episodes

    def _dataset(self, name: str) -> Dataset:
        if name not in self._datasets:
            source = self.config.train_sources[name]
            try:
                dataset = open_source(source, self.function_rows)
            except (ConfigError, KeyError) as error:
                raise ConfigError(
                    f"your advantage or loss takes `row`, and data.{source.key} is gone: {error}"
                ) from None
            if dataset.digest != self.record["digests"][f"data.{source.key}"]:
                raise ConfigError(f"your advantage or loss takes `row`, and {source.path} has changed since the run")
            self._datasets[name] = dataset
        return self._datasets[name]

    @functools.cached_property
    def _ledger(self) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self._records("ledger.jsonl", "step") if line.get("trained")}

    def _records(self, name: str, key: str) -> list[dict[str, Any]]:
        """The lines that have a whole number under `key`. A live run's last line may be incomplete."""
        path, records = self.folder / name, []
        for text in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if isinstance((record := json.loads(text))[key], int):
                    records.append(record)
        return records
