"""The checkpoint that `branch_from` names. A branch copies it into its own folder, and then resumes like any run."""

import functools
import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from realsys.config import TrainerConfig
from realsys.errors import ConfigError
from realsys.manifest import MANIFEST
from realsys.runs.folder.checkpoints import has_reached, link_files, trained_part_change
from realsys.runs.folder.files import by_step, whole_folder
from realsys.runs.folder.history import ROWS_FOLDER, History
from realsys.runs.folder.integrity import STATE, Inspection, by_checksums


def parent_run(checkpoint: str | Path) -> Path | None:
    """The folder of the run that a checkpoint or a `final/` lies in. None if it has been copied out of its run."""
    folder = Path(os.path.realpath(checkpoint)).parent
    folder = folder.parent if folder.name == "checkpoints" else folder
    return folder if (folder / "run.json").is_file() else None


def state_digest(checkpoint: Path) -> str | None:
    """Identifies a checkpoint wherever it has been moved. None if it is gone."""
    path = checkpoint / STATE
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


class Parent:
    """A verified checkpoint of another run, which is only ever read."""

    def __init__(self, checkpoint: str) -> None:
        self.folder, self.run_dir = Path(checkpoint), parent_run(checkpoint)
        if not (self.folder / "trainer").is_dir():
            problem = "is not a checkpoint of realsys" if self.folder.exists() else "does not exist"
            raise ConfigError(f"branch_from: {checkpoint} {problem}. {self._alternatives()}")
        self._found = found = Inspection(self.folder, by_checksums())
        if found.damage or not found.state:
            raise ConfigError(f"branch_from: the checkpoint is damaged or edited: {found}. {self._alternatives()}")
        if outside := [name for name in found.names if os.path.isabs(name) or ".." in Path(name).parts]:
            raise ConfigError(f"branch_from: {self.folder / MANIFEST} names {outside[0]}, which is not in that folder")
        if "ledger" not in found.state:
            raise ConfigError(f"branch_from: {checkpoint} has only weights. To train them, give it as `model` instead")
        self.state: dict[str, Any] = found.state
        self.step: int = found.state["step"]

    def check(self, trainer: TrainerConfig) -> None:
        if change := trained_part_change(self.folder, trainer.trained_part):
            raise ConfigError(
                f"branch_from: {change}, so its weights and optimiser don't fit. Restore the setting, or give the "
                "checkpoint as `model` in place of `branch_from`"
            )
        if has_reached(self.state, trainer.goal):
            raise ConfigError(
                f"branch_from: {self.folder} is at step {self.step}, which leaves nothing to train. A branch goes on "
                "counting from there, so raise trainer.steps or trainer.epochs"
            )

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """What the branch's `run.json` says of its origin."""
        return {"checkpoint": str(self.folder), "step": self.step, "state_sha256": state_digest(self.folder)}

    def copy_into(self, run_dir: Path) -> None:
        """The checkpoint comes last: while a branch has none, its next start does all of this again."""
        try:
            if self.run_dir:
                History(self.run_dir).copy_to(run_dir, self.step)
                if (self.run_dir / ROWS_FOLDER).is_dir() and not (run_dir / ROWS_FOLDER).exists():
                    with whole_folder(run_dir / ROWS_FOLDER) as draft:
                        shutil.copytree(self.run_dir / ROWS_FOLDER, draft, dirs_exist_ok=True)
            with whole_folder(run_dir / "checkpoints" / f"step_{self.step}") as draft:
                if link_files(self._found, draft):  # format 1 has no manifest
                    shutil.copyfile(self.folder / MANIFEST, draft / MANIFEST)
        except OSError as error:  # a live parent may have pruned it just now
            raise ConfigError(f"branch_from: {self.folder} can't be copied to {run_dir}: {error}") from None

    def _alternatives(self) -> str:
        run_dir = self.folder if (self.folder / "run.json").is_file() else self.run_dir
        found = [*by_step(run_dir / "checkpoints").values(), *run_dir.glob("final")] if run_dir else []
        if others := [str(path) for path in found if path.resolve() != self.folder.resolve()]:
            return f"That run has {', '.join(others)}"
        return "Give a run's checkpoints/step_N or final"
