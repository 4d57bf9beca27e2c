"""Whether CPU time and memory grow faster than the job, along five dimensions.

Each measurement is a whole `realsys train` of one step, with top-k sampling and a repetition penalty, of a random
one-layer model of width 32. Its attention has a window of 64 tokens, so that its own arithmetic is linear in length.
Each case runs at a tenth of its size and at its size, and the figures are what a run takes beyond an idle run.
"""

import argparse
import collections
import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from harness import REALSYS, Child, apart, exit_on_signals, read_lines


class Job(NamedTuple):
    """The defaults are the idle run's."""

    tokens: int = 4  # of each answer
    turns: int = 1
    prompts: int = 1
    samples: int = 2
    rows: int = 512
    vocabulary: int = 64


# By the field of Job that varies: the job at its full size.
CASES = {
    "turns": Job(turns=30, samples=64, tokens=16),
    "rows": Job(rows=1_000_000),
    "vocabulary": Job(vocabulary=150_000, samples=16, tokens=64),
    "prompts": Job(prompts=512, samples=16, tokens=8),
    "tokens": Job(tokens=20_000),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
USER_CODE = """
def reward(completions, **columns):
    return [index % 2 for index in range(len(completions))]


class Environment:
    def step(self, action):
        return "w7 " * 200, None, False
"""


class Cost(NamedTuple):
    seconds: float = 0.0
    megabytes: float = 0.0


def save_model(folder: Path, vocabulary: int) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<eos>", "<unk>", "user", "assistant", *(f"w{index}" for index in range(4, vocabulary))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 1, "sliding_window": 64, "max_position_embeddings": 32_768}
    config = transformers.MistralConfig(vocab_size=vocabulary, bos_token_id=None, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.MistralForCausalLM(config).save_pretrained(folder)


def save_models(scratch: Path, vocabularies: set[int]) -> None:
    for vocabulary in vocabularies:
        save_model(scratch / f"model_{vocabulary}", vocabulary)


def write_config(folder: Path, model: Path, job: Job) -> Path:
    with open(folder / "train.jsonl", "w") as file:
        for row in range(job.rows):
            file.write(json.dumps({"prompt": f"w{4 + row % 60} w{4 + row // 60 % 60}", "row": row}) + "\n")
    (folder / "user.py").write_text(USER_CODE)
    config: dict[str, Any] = {
        "model": str(model),
        "run_dir": "run",
        "dtype": "float32",
        "data": {"train": "train.jsonl"},
        "reward": "user.py:reward",
        "sampling": {"max_new_tokens": job.tokens, "ignore_eos": True, "top_k": 20, "repetition_penalty": 1.1},
        "rollout": {"group_size": job.samples},
        "trainer": {"steps": 1, "batch_size": job.prompts},
    }
    if job.turns > 1:
        args = {"environment": "user.py:Environment", "max_turns": job.turns}
        config["workflow"] = {"path": "multi_turn", "args": args}
    (folder / "task.yaml").write_text(yaml.safe_dump(config))
    return folder / "task.yaml"


def role_of(process: psutil.Process, controller: psutil.Process) -> str:
    """The worker that a process is or that started it. The rest, such as the name store, count as the controller."""
    for each in (process, *process.parents()):
        if each.pid == controller.pid:
            break
        if names := [word for word in each.cmdline() if word.startswith("--worker-name=")]:
            return names[0].partition("=")[2].partition("/")[0]
    return "controller"


def watch(child: Child) -> dict[str, Cost]:
    """Until the command ends. The kernel keeps both figures, so only a process's last moments are missed."""
    seen: dict[psutil.Process, Cost] = {}
    roles: dict[psutil.Process, str] = {}
    while child.process.poll() is None:
        for process in child.tree():
            with contextlib.suppress(psutil.Error, OSError, IndexError):  # it has just ended
                if roles.get(process, "controller") == "controller":  # a worker may not have been executed yet
                    roles[process] = role_of(process, child.process)
                peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                seen[process] = Cost(sum(process.cpu_times()[:2]), int(peak) * 1024 / 1e6)
        time.sleep(0.25)
    if child.process.returncode:
        raise RuntimeError("the run failed")
    costs = collections.defaultdict[str, list[Cost]](list)
    for process, cost in seen.items():
        costs[roles[process]].append(cost)
    return {role: Cost(*map(sum, zip(*parts, strict=True))) for role, parts in sorted(costs.items())}


def measure(scratch: Path, job: Job) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        config = write_config(Path(name), scratch / f"model_{job.vocabulary}", job)
        # One thread each, since OpenMP threads spin while they wait, and that would count as CPU time.
        with Child("realsys", [*REALSYS, "train", config], {"OMP_NUM_THREADS": "1"}) as child:
            costs = watch(child)
        metrics = read_lines(Path(name, "run/metrics.jsonl"))[-1]
    if metrics["completions/mean_length"] < job.tokens * job.turns or not metrics["grad_norm"]:
        raise RuntimeError(f"the run did less than {job}: {metrics}")
    return costs | {"all": Cost(*map(sum, zip(*costs.values(), strict=True)))}


def print_costs(title: str, runs: list[dict[str, Cost]], idle: dict[str, Cost]) -> None:
    print(f"\n{title}")
    for role in runs[0]:
        base = idle.get(role, Cost())
        seconds = "".join(f"{run[role].seconds - base.seconds:8.1f}" for run in runs)
        megabytes = "".join(f"{run[role].megabytes - base.megabytes:8.0f}" for run in runs)
        print(f"  {role:18}{seconds} CPU s{megabytes} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="default: all")
    cases = parser.parse_args().cases
    exit_on_signals()
    jobs = {name: [CASES[name]._replace(**{name: getattr(CASES[name], name) // 10}), CASES[name]] for name in cases}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        apart(save_models, scratch, {job.vocabulary for pair in (*jobs.values(), [Job()]) for job in pair})
        idle = measure(scratch, Job())
        print_costs("The idle run", [idle], {})
        for case, pair in jobs.items():
            sizes = " and ".join(f"{getattr(job, case):,}" for job in pair)
            print_costs(f"{case}: {sizes}, beyond the idle run", [measure(scratch, job) for job in pair], idle)


if __name__ == "__main__":
    main()
