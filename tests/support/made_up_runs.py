"""Run folders that no run wrote: of any length, and with any text."""

import json
import math
import random

import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from realsys.config.file import load_config


def byte_tokenizer():
    """A token a byte, so that it can spell anything, and splits each character beyond ASCII."""
    import transformers

    tokens = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokens)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def step_line(step, wait=1.0, train=1.0, held=0.0, **others):
    """`others` are metrics, with _ for the first /."""
    line = {"step": step, "reward": 0.5, "staleness/max": 1, "staleness/mean": 0.5, "completions/tokens": 64}
    line |= {"completions/mean_length": 8, "completions/max_length": 10, "tokens_per_second": 64 / (wait + train)}
    line |= {"time/wait": wait, "time/train": train, "time/publish": 0.0, "time/step": wait + train + held}
    return line | {name.replace("_", "/", 1): value for name, value in others.items()}


def sample_line(text, version=0, row=0, reward=0.0, tokenizer=None, **others):
    prompt, ids = (tokenizer or byte_tokenizer())(["Say something", text]).input_ids
    line = {"row": row, "epoch": 0, "reward": reward, "prompt_ids": prompt, "output_ids": ids, "text": text}
    line |= {"loss_mask": [1] * len(ids), "logprobs": [-1.0] * len(ids), "versions": [version] * len(ids)}
    return line | {"stop_reason": "stop"} | others


def write_run(folder, metrics, events=None, rollouts=None, status=None, **settings):
    (folder / "final").mkdir(parents=True)
    (folder / "final" / "config.json").write_text('{"model_type": "llama"}')
    byte_tokenizer().save_pretrained(folder / "final")
    given = {"model": str(folder / "gone"), "run_dir": str(folder), "data": {"train": "rows.jsonl"}, "reward": "math"}
    (folder / "config.yaml").write_text(yaml.safe_dump(load_config(given | settings).plain()))
    (folder / "run.json").write_text('{"format_version": 1, "digests": {}}')
    ended = {"state": "finished", "step": len(metrics), "steps": len(metrics), "error": None, "time": 0}
    (folder / "status.json").write_text(json.dumps(ended | {"waiting": [], "workers": []} | (status or {})))
    write_lines(folder / "metrics.jsonl", metrics)
    if events is not None:
        write_lines(folder / "timeline.jsonl", events)
    for step, lines in (rollouts or {}).items():
        write_lines(folder / "rollouts" / f"step_{step}.jsonl", lines)
    return folder


def write_long_run(folder, steps, samples, seed=0):
    """With 40 metrics and 6 spans a step, a fault every 1,000 steps, and `samples` of 200 tokens in groups of 8."""
    rng, now, metrics, events = random.Random(seed), 1e9, [], [{"kind": "start", "time": 1e9, "format_version": 1}]
    for step in range(1, steps + 1):
        wait, train = rng.expovariate(1) * 3 * step / steps, rng.gauss(4, 0.2)
        line = step_line(step, wait, train, time_generation=8.0, time_reward=0.5, time_update=0.4)
        line |= {f"rewards/part{n}/mean": rng.random() for n in range(25)}
        metrics.append(line | {"reward": 1 - math.exp(-4 * step / steps) + rng.gauss(0, 0.08)})
        spans = [("batch", 0, wait), ("train", wait, train), ("generation", wait - 9, 8), ("reward", wait - 1, 1)]
        spans += [("publish", wait + train, 0.1), ("update", wait + train + 0.1, 0.3)]
        events += [{"kind": k, "time": round(now + at, 3), "seconds": round(s, 3), "step": step} for k, at, s in spans]
        if step % 1000 == 500:
            events.append({"kind": "fault", "time": now, "worker": "generation_server/0", "error": "it was killed"})
            events.append({"kind": "recovery", "time": now + 3, "worker": "generation_server/0"})
        now += wait + train
    write_run(folder, metrics, events)
    sample = sample_line("All work and no play. " * 9 + "42", logprobs=[-rng.expovariate(1) for _ in range(200)])
    write_lines(first := folder / "rollouts" / "step_1.jsonl", [sample | {"row": n // 8} for n in range(samples)])
    for step in range(2, steps + 1):
        first.with_name(f"step_{step}.jsonl").hardlink_to(first)
    return folder
