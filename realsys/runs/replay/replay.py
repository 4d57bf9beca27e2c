"""A replay as the controller sees it: the checks before any worker starts, its workers' config, and its result."""

import os
import re
from pathlib import Path
from typing import Any

import xxhash

from realsys.config import RunConfig
from realsys.config.file import filled_in, read_config
from realsys.config.recorded import origin_notes
from realsys.errors import ConfigError
from realsys.manifest import read_manifest
from realsys.models.outline import outline
from realsys.models.source import is_vlm
from realsys.runs.folder.checkpoints import Checkpoints, fixed_inputs
from realsys.runs.folder.history import History
from realsys.runs.folder.integrity import find_state
from realsys.runs.folder.parent import Parent
from realsys.runs.folder.saved_steps import SavedStep
from realsys.runs.preflight import check_inputs
from realsys.runs.replay.first_release import EARLIER
from realsys.runs.replay.original import Original
from realsys.runs.replay.settings import LOSS_KEYS, check_settings, differences

_WORKER = "realsys_workers.replay_worker:ReplayWorker"
_WEIGHT_FILE = r"(trainer/master_weights|(?!trainer/)).*\.safetensors"
_KEPT = (
    "model run_dir replay_of seed dtype sampling trainer checkpoint profile watchdog launcher ray name_store network"
)


class Replay:
    """Raises ConfigError if `config`, whose secrets are not filled in, can't be replayed.

    `run` is the config of the workers, and `inputs` stands for those of an ordinary run.
    """

    def __init__(self, config: RunConfig, fresh: bool = False) -> None:
        assert config.replay_of
        self._config, self._original = config, Original(config.replay_of)
        original = self._original
        check_settings(config, original.config)
        begun = self._begun(fresh)
        self._steps = self._choose_steps(begun)
        if begun:
            self._check_resume(begun)
        self.run = filled_in(read_config(self._workers_settings() | origin_notes(config)))
        inputs = check_inputs(self.run, with_data=False)
        config.trainer.lora = self.run.trainer.lora  # an adapter that `model` names has given its shape to that
        if inputs.digests["model"] != original.record["digests"]["model"]:
            raise ConfigError(f"model: {config.model} has changed since it sampled the rollouts in {original.folder}")
        self._folder, self._extras = inputs.model_folder, _extras(self.run)
        # Why the weights will not be the run's.
        self._causes = differences(original.config, config, LOSS_KEYS) + self._earlier_changes(inputs.digests)
        self._resolved: dict[str, Any] = {}
        self._prompts = self._prompt_tokens = 0
        for step in self._steps:
            self._check_step(step, self._read(step))
        self._repeat_choices()
        self.inputs = inputs._replace(
            rows={"train": self._prompts},
            digests=fixed_inputs(original.record["digests"]) | inputs.digests | {"rollouts": self._digest()},
            prompt_tokens=self._prompt_tokens,
            function_rows=original.function_rows,
        )

    def introduction(self) -> list[str]:
        first, last, original = self._steps[0], self._steps[-1], self._original
        lines = [f"replaying steps {first} to {last} of {original.folder}, with no server, reward or evaluation"]
        if own := sorted(self._config.workers.keys() - self.run.workers.keys()):
            lines.append(f"your own workers do not start in a replay: {', '.join(own)}")
        if self._causes:
            lines.append(
                f"the weights will differ from the run's, because of: {', '.join(dict.fromkeys(self._causes))}"
            )
        return lines

    def outcome(self) -> list[str]:
        """Where nothing was changed, whether the finished replay has the weights of the run's checkpoint."""
        step, original = self._steps[-1], self._original
        kept = [original.checkpoints.get(step), original.folder / "final"]
        theirs = next((x for x in kept if x and (find_state(x) or {}).get("step") == step and _weights(x)), None)
        if self._causes or not theirs:
            return []
        if _weights(Path(self._config.run_dir, "checkpoints", f"step_{step}")).items() <= _weights(theirs).items():
            return [f"its weights are those of {theirs}, bit for bit"]
        return [
            f"warning: its weights are not exactly those of {theirs}. Rounding differs between processors and between "
            "versions of realsys or torch, and on a GPU from run to run; and so does any random number that you draw"
        ]

    def _begun(self, fresh: bool) -> Original | None:
        """The same replay, if the output folder has made steps of it. Anything else in there is refused."""
        output, original = Path(os.path.realpath(self._config.run_dir)), os.path.realpath(self._original.folder)
        if output.is_relative_to(original):
            raise ConfigError(f"--output {output} is within the run's own folder, which a replay never writes to")
        if not output.exists() or fresh or (output.is_dir() and set(os.listdir(output)) <= {".lock"}):
            return None
        begun = Original(output) if (output / "run.json").is_file() else None
        if not begun or not begun.config.replay_of:
            raise ConfigError(f"--output {output} holds something other than a replay; choose another")
        return begun if Checkpoints(output).latest() else None

    def _choose_steps(self, begun: Original | None) -> range:
        original, checkpoint = self._original, self._config.branch_from
        start = 0 if not checkpoint else begun.first_step if begun else Parent(checkpoint).step
        last = self._config.trainer.steps or original.last_step
        if last > original.last_step:
            raise ConfigError(
                f"trainer.steps is {last}, and {original.folder} has rollouts up to step {original.last_step}"
            )
        if last <= start:
            raise ConfigError(f"trainer.steps is {last}, which leaves nothing to replay after step {start}")
        return range(start + 1, last + 1)

    def _check_resume(self, begun: Original) -> None:
        last = int(begun.record["digests"]["rollouts"].partition(":")[0])
        if begun.config.branch_from != self._config.branch_from:
            other = f"from step {begun.first_step}"
        elif begun.record["digests"]["rollouts"] != self._digest(last):
            other = f"of other rollouts, from {begun.config.replay_of}"
        elif changed := differences(begun.config, self._config, LOSS_KEYS):
            other = f"with another {changed[0]}"
        else:
            return
        raise ConfigError(f"--output {begun.folder} holds a replay {other}; choose another")

    def _digest(self, last: int = 0) -> str:
        """Identifies the rollouts up to a step, wherever their folder has been moved."""
        last, digest, history = last or self._steps[-1], xxhash.xxh3_128(), History(self._original.folder)
        for path in (history.step_file("rollouts", step) for step in range(self._steps.start, last + 1)):
            digest.update(path.read_bytes() if path.is_file() else b"")
        return f"{last}:{digest.hexdigest()}"

    def _workers_settings(self) -> dict[str, Any]:
        """Only what the trainer needs. So the run's data, code and secrets may be gone."""
        config, plain = self._config, self._config.plain()
        settings = {key: plain[key] for key in _KEPT.split() if key in plain}
        settings["trainer"] |= {"steps": self._steps[-1], "epochs": None}
        settings["trainer"] |= {} if self._original.config.replays_routing else {"routing_replay": False}
        rollouts = str(self._original.folder / "rollouts")
        sources = {
            name: {"path": rollouts, "sampling": x.run.sampling.model_dump()}
            for name, x in config.train_sources.items()
        }
        settings["data"], settings["server"] = {"train": sources}, {"max_context": config.server.max_context}
        settings["rollout"] = config.rollout.model_dump(include={"group_size", "max_saved_bytes"})
        settings["rollout"] |= {"reject_equal": False}
        # The run has bounded the staleness, by a limit that it may have changed on the way.
        settings["rollout"] |= {} if config.trainer.is_supervised else {"max_staleness": 1000}
        settings["workers"] = {name: plain["workers"][name] for name in ("model_worker", "master_worker")}
        return settings

    def _earlier_changes(self, digests: dict[str, str]) -> list[str]:
        """Of the user's code since the run, and of what the loss reads while the run went on."""
        before, changes = self._original.record["digests"], self._original.changes_after(self._steps.start - 1)
        edited = [key for key, digest in digests.items() if before.get(key, digest) != digest or key in changes]
        budgets = [key for key in changes if key.endswith("sampling.max_new_tokens")]
        reads_budget = self.run.trainer.penalises_length or self.run.trainer.average == "constant"
        resumed = [key for key in changes if re.fullmatch(LOSS_KEYS, key)]
        return [f"an edit of {key.partition(' ')[2]}" for key in edited] + [
            f"the change of {key} after step {changes[key]}" for key in resumed + (budgets if reads_budget else [])
        ]

    def _read(self, step: int) -> SavedStep:
        try:
            return self._original.step(step)
        except ConfigError as error:
            hint = (
                f". With trainer.steps={step - 1}, the steps before it are replayed" if step > self._steps.start else ""
            )
            raise ConfigError(f"{error}{hint}") from None

    def _check_step(self, step: int, saved: SavedStep) -> None:
        trainer, resolved, where = self.run.trainer, saved.header["resolved"], f"step {step} of {self._original.folder}"
        episodes = [episode for group in saved.groups for episode in group.episodes]
        samples = [sample for episode in episodes for sample in episode["samples"]]
        if trainer.distill and not all("teacher_logprobs" in sample["per_token"] for sample in samples):
            raise ConfigError(
                f"trainer.distill needs a teacher's log-probabilities, and {where} was saved without them"
            )
        if trainer.needs_reward and any(episode["reward"] is None for episode in episodes):
            raise ConfigError(f"{trainer.algorithm} needs rewards, and {where} was saved without them")
        for lease, group in zip(saved.header["batch"]["groups"], saved.groups, strict=True):
            if lease["source"] not in self.run.train_sources:
                raise ConfigError(f"{where} has the source {lease['source']!r}, which its config.yaml does not")
            self._original.with_extras(lease, group, self._extras)
        if not resolved:
            self._check_old_step(where, [token for x in samples for token in (*x["prompt_ids"], *x["output_ids"])])
        else:
            resolved = {"trainer.trunk_tokens": 0} | resolved  # a step that does not record it had no trunks
        if saved.rescored:
            self._causes.append("rewards that were edited in rollouts/")
        self._resolved = self._resolved or resolved
        varying = [key for key in resolved if key != "seed" and resolved[key] != self._resolved[key]]
        self._causes += [f"the change of {key} during the run" for key in varying]
        self._prompts += len(saved.groups)
        # The memory plan adds the answer's budget to the prompt, and a sample of several turns may be longer than that.
        beyond = (
            max(0, len(x["output_ids"]) - self.run.sampling.max_new_tokens) + len(x["prompt_ids"]) for x in samples
        )
        self._prompt_tokens = max(self._prompt_tokens, *beyond)

    def _check_old_step(self, where: str, tokens: list[int]) -> None:
        if is_vlm(self._folder):
            raise ConfigError(f"{where}: {EARLIER}, without any images")
        if not 0 <= min(tokens) <= max(tokens) < outline(self._folder).vocabulary:
            raise ConfigError(f"{where} is damaged: it has a token that the model's vocabulary lacks")
        before, changes = self._original.config.trainer, self._original.changes_after(self._steps.start - 1)
        if self.run.trainer.lr_schedule != "constant" and (before.epochs or "trainer.steps" in changes):
            raise ConfigError(
                f"{where}: {EARLIER}, without the step at which the learning rate's decay was to end. "
                "Give trainer.lr_schedule=constant"
            )
        self._causes.append("the earlier release that made the run")

    def _repeat_choices(self) -> None:
        """Choose what the run chose. With other settings, the memory plan and the number of threads are free."""
        run, resolved = self.run, self._resolved
        run.seed = resolved.get("seed", run.seed)  # it made the first weights of an adapter or a critic
        if run.dtype == "auto":
            run.dtype = resolved.get("dtype") or self._original.record.get("dtype") or run.dtype
        given = {
            "dtype": run.dtype,
            "trainer.micro_batch_tokens": run.trainer.micro_batch_tokens,
            "trainer.trunk_tokens": run.trainer.trunk_tokens,
            "trainer.activation_checkpointing": run.trainer.activation_checkpointing,
            "workers.model_worker.count": run.workers["model_worker"].count,
        }
        self._causes += [key for key, value in given.items() if value not in (None, resolved.get(key, value))]
        if not self._causes:
            run.trainer.micro_batch_tokens = resolved["trainer.micro_batch_tokens"]
            run.trainer.trunk_tokens = resolved["trainer.trunk_tokens"]
            run.trainer.activation_checkpointing = resolved["trainer.activation_checkpointing"]
        manager = run.workers["gserver_manager"]
        manager.worker, manager.config = _WORKER, {"repeats_threads": not self._causes}


def _extras(run: RunConfig) -> list[str]:
    """The fields of an episode that the user's functions take, and that a run saves only if its own functions do."""
    if not run.trainer.own_functions:
        return []
    from realsys.training.user_functions import load_user_functions  # late, since it imports torch

    return [name for function in load_user_functions(run.trainer) for name in function.extras]


def _weights(checkpoint: Path) -> dict[str, str | None]:
    """The checksum of each file of the model or the adapter, and of a bfloat16 model's master weights."""
    files = (read_manifest(checkpoint) or {}).items()
    return {name: x.xxh3_128 for name, x in files if re.fullmatch(_WEIGHT_FILE, name)}
