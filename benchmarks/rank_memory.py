"""Each trainer rank's peak memory against its share, through a start, steps, versions, a checkpoint and a resume.

A random Llama is fully fine-tuned in float32, on the CPU, with activation checkpointing. Several ranks take step 1,
and write its checkpoint beside step 2. Two ranks resume and take step 2 again. One rank takes both, for reference.
A rank's share is its part of 16 bytes a parameter. Its peak is its resident memory's, less that after the imports.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers

from realsys.config import Job
from realsys.config.file import load_config
from realsys.config.plan import Plan, TrainerPlan
from realsys.control.security import Secret
from realsys.launch.resources import RETURN_MEMORY, usable_cores
from realsys.models.stored import StoredTensors
from realsys.rollout.episode import Episode, Sample
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.training.checkpoint_writer import CheckpointFollower, CheckpointWriter
from realsys.training.rank import Rank
from realsys.training.writer import Writer

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.tiny import make_tokenizer, write_task

HOST, GROUPS = "127.0.0.1", 4
LIMIT, TOLERANCE = 1.3, 1e-5
# With Adam's usual epsilon, the rounding in a gradient near 0 would become a whole step.
TRAINER = {"lr": 1e-2, "adam_eps": 1e-3, "batch_size": GROUPS}


def model_config(args: argparse.Namespace) -> transformers.LlamaConfig:
    """TinyLlama-1.1B's proportions, at any size: the width and the vocabulary shrink together."""
    scale = (args.parameters / (131e6 + 44e6 * args.layers)) ** 0.5
    heads = 8 * max(1, round(4 * scale))
    head_size = 2 * round(1024 * scale / heads)
    return transformers.LlamaConfig(
        vocab_size=args.vocabulary or 64 * round(500 * scale),
        hidden_size=heads * head_size,
        intermediate_size=16 * round(352 * scale),
        num_hidden_layers=args.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 8,
        tie_word_embeddings=args.tied,
    )


def make_model(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(model_config(args), dtype=torch.bfloat16)
    model.save_pretrained(args.scratch / "model")
    make_tokenizer().save_pretrained(args.scratch / "model")
    print(json.dumps({"parameters": model.num_parameters()}))


def fetch_groups(vocabulary: int, tokens: int):
    """Stands in for the rollout workers."""

    def group(rng: random.Random) -> list[Episode]:
        prompt, scores = rng.choices(range(vocabulary), k=tokens), [-torch.tensor(vocabulary).log().item()] * tokens
        outputs = (rng.choices(range(vocabulary), k=tokens) for _ in range(2))
        samples = (Sample(prompt, ids, [1] * tokens, scores, [0] * tokens, "stop") for ids in outputs)
        return [Episode([sample], reward) for reward, sample in enumerate(samples)]

    return lambda panel, leases, routed, extras: [group(random.Random(lease["id"])) for lease in leases]


class Meeting:
    """Stands in for the controller, which tells the ranks where rank 0 listens."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def controller_request(self, command: str, arguments: dict, seconds: float) -> list:
        if arguments["offer"]:
            (draft := self._path.with_suffix(".draft")).write_text(json.dumps(arguments["offer"]))
            draft.rename(self._path)
        while not self._path.exists():
            time.sleep(0.1)
        return json.loads(self._path.read_text())


def resident(field: str) -> int:
    return next(1024 * int(x.split()[1]) for x in Path("/proc/self/status").read_text().splitlines() if field in x)


class MeteredRank(Rank):
    def __init__(self, *args) -> None:
        self.idle, self.idle_code, self.peaks = resident("VmRSS"), resident("RssFile"), {}
        self.end_phase("imports")
        super().__init__(*args)

    def end_phase(self, name: str) -> None:
        self.peaks[name] = resident("VmHWM") - self.idle
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is resident now


def run_rank(args: argparse.Namespace) -> None:
    """What `workers/model_worker.py` does, without a master."""
    size, index, scratch = args.ranks, args.rank, args.scratch
    run = load_config(scratch / "task.yaml", [f"workers.model_worker={size}", f"run_dir={scratch / args.run}"])
    plan = TrainerPlan(micro_batch_tokens=1280, activation_checkpointing=True)
    job = Job(
        run=run,
        model_folder=run.model,
        weights_folder=str(scratch / "weights"),
        digests={},
        plan=Plan(dtype="float32", prompt_tokens=args.tokens, trainer=plan),
    )
    with contextlib.ExitStack() as owned:
        fetch = fetch_groups(transformers.AutoConfig.from_pretrained(run.model).vocab_size, args.tokens)
        owned.enter_context(mock.patch("realsys.training.trainer.fetch_groups", fetch))
        rank, secret = (
            MeteredRank(job, index, HOST, Meeting(scratch / f"address_{size}")),
            Secret(scratch / "ranks_secret"),
        )
        sources, steps = rank.open_publisher(secret, HOST, lambda: None, owned), {}
        if index:
            owned.enter_context(contextlib.closing(CheckpointFollower(job, rank, lambda error: os.abort())))
            rank.follow(None).run()
        else:
            writer = owned.enter_context(contextlib.closing(Writer(job, rank, 0, secret, sources)))
            checkpoints = owned.enter_context(contextlib.closing(CheckpointWriter(job, rank, 0)))
            steps = lead(rank, writer, checkpoints)
            if size == 1:
                steps["2"]["weights"] = compare_weights(rank, scratch)
    print(json.dumps({"peaks": rank.peaks, "code": resident("RssFile") - rank.idle_code, "steps": steps}))


def lead(rank: MeteredRank, writer: Writer, checkpoints: CheckpointWriter) -> dict:
    def wait_for_writes() -> None:
        writer.wait()
        checkpoints.wait()

    first, steps = 2 if rank.saved else 1, {}
    rank.leader.call(rank.end_phase, "resume" if rank.saved else "start")
    writer.publish(first - 1)
    for step in range(first, 3):
        leases = [
            {"id": f"{step}/{row}", "source": "train", "row": row, "epoch": 0, "tokens": 1} for row in range(GROUPS)
        ]
        work = rank.train({"step": step, "groups": leases}, 1.0, wait_for_writes)
        try:
            while True:
                next(work)
        except StopIteration as end:
            norm = end.value.update_metrics["grad_norm"]
        rank.leader.call(rank.end_phase, "checkpoint beside step 2" if step > first else f"step {step}")
        writer.publish(step)
        steps[str(step)] = {"grad_norm": norm, "probe": writer.version(step).result()["probe_logprobs"]}
        writer.release(step)
        rank.leader.call(rank.end_phase, f"version {step}")
        if step == first and rank.process_group.size > 1:
            checkpoints.save({"step": step, "ledger": None, "recent": []}, final=step == 2)
    checkpoints.stop_followers()
    checkpoints.wait()
    if rank.saved:
        rank.leader.call(rank.end_phase, "checkpoint")
    rank.leader.stop_followers()
    return steps


def compare_weights(rank: Rank, scratch: Path) -> list[float]:
    """The largest differences of one rank's weights: from the several ranks' `final/`, and from the original."""
    differences = []
    for stored in map(StoredTensors, (Checkpoints(scratch / "run").final, scratch / "model")):
        weights = rank.trainer.policy.trained.items()
        differences.append(max(float(torch.dist(stored.read(name), x.detach(), torch.inf)) for name, x in weights))
    return differences


def launch(scratch: Path, *commands: list[str]) -> list[dict]:
    env = os.environ | RETURN_MEMORY | {"OMP_NUM_THREADS": str(max(1, usable_cores() // len(commands)))}
    start = [sys.executable, __file__, *sys.argv[1:], f"--scratch={scratch}"]
    processes = [subprocess.Popen([*start, *each], env=env, stdout=subprocess.PIPE, text=True) for each in commands]
    while None in (codes := [each.poll() for each in processes]) and not any(codes):
        time.sleep(0.2)
    if any(codes):
        for each in processes:
            each.kill()
        sys.exit(f"a process failed: {codes}")
    return [json.loads(each.stdout.read().splitlines()[-1]) for each in processes]


def main(args: argparse.Namespace, scratch: Path) -> bool:
    parameters = launch(scratch, ["--make-model"])[0]["parameters"]
    write_task(scratch, str(scratch / "model"), trainer=TRAINER, checkpoint={"keep": 1})
    shutil.copyfile(Secret.for_new_run(scratch).path, scratch / "ranks_secret")
    for name in ("run", "alone", "weights"):
        (scratch / name).mkdir()
    print(f"{parameters / 1e6:,.0f}M parameters")
    results, worst = {}, 0.0
    for size in (args.ranks, 2, 1):
        run = "run" if size > 1 else "alone"
        ranks = launch(scratch, *([f"--ranks={size}", f"--rank={n}", f"--run={run}"] for n in range(size)))
        results[size], share = ranks[0]["steps"], 16 * parameters / size
        print(f"{size} ranks, each with a share of {share / 1e9:.2f} GB. Each rank's peak, in shares", end=" ")
        print(f"({ranks[0]['code'] / share:.2f} is libraries' code that an idle process has not paged in):")
        for phase in list(ranks[0]["peaks"])[1:]:
            ratios = [each["peaks"][phase] / share for each in ranks]
            worst = max(worst, *ratios) if size > 1 else worst
            print(f"  {phase:26}", *(f"{ratio:.2f}" for ratio in ratios), flush=True)
    weights, moved = results[1]["2"]["weights"]
    print(f"weights after the resume differ from one rank's by {weights:.1e}; training moved them by {moved:.1e}")
    gaps = [weights]
    for size, step in ((args.ranks, "1"), (args.ranks, "2"), (2, "2")):
        found, expected = results[size][step], results[1][step]
        norm = abs(found["grad_norm"] / expected["grad_norm"] - 1)
        probe = max(abs(ours - theirs) for ours, theirs in zip(found["probe"], expected["probe"], strict=True))
        print(f"{size} ranks, step {step}: the gradient's norm differs by a fraction of {norm:.1e}, ", end="")
        print(f"and log-probabilities by {probe:.1e}")
        gaps.append(norm)
    print(f"the highest peak is {worst:.2f} shares, against a limit of {LIMIT}")
    return worst <= LIMIT and max(gaps) <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parameters", type=float, default=1e9, help="takes 23 bytes of memory and 34 of disk for each"
    )
    parser.add_argument("--ranks", type=int, default=4, help="before the resume; more than 2")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--vocabulary", type=int, help="in place of one in proportion; it adds to the parameters")
    parser.add_argument("--tied", action="store_true", help="tie the output head to the embeddings")
    parser.add_argument("--tokens", type=int, default=16, help="of a prompt, and of each of its two completions")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk")
    parser.add_argument("--make-model", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--run", help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.make_model:
        make_model(args)
    elif args.rank is not None:
        run_rank(args)
    else:
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            sys.exit(0 if main(args, Path(folder)) else 1)
