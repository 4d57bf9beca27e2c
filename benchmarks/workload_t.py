"""Workload T, which every system in `train_step.py` runs.

As a program, it runs on TRL, with the `rows.jsonl` in FOLDER: MODEL DTYPE TOKENS STEPS FOLDER.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

PROMPTS, SAMPLES, MAX_NEW_TOKENS, LEARNING_RATE = 4, 8, 128, 1e-6
TALLY = "BENCHMARK_TALLY"  # names a file


def reward(completion_ids, **columns):
    """It differs within every group, so that no pass can be skipped."""
    return [zlib.crc32(repr((index, ids)).encode()) / 2**32 for index, ids in enumerate(completion_ids)]


def tallied_reward(completion_ids, **columns):
    """It also notes when tokens have been generated, which a run's metrics do not."""
    with open(os.environ[TALLY], "a") as file:
        file.write(f"{sum(map(len, completion_ids))}\n")
    return reward(completion_ids)


def run_trl(model: str, dtype: str, tokens: int, steps: int, out: Path) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.last, self.seen = time.monotonic(), 0

        def on_log(self, args, state, control, logs, **kwargs):
            if "reward" in logs:
                began, self.last = self.last, time.monotonic()
                line = {"step": state.global_step, "time/step": self.last - began, **logs}
                line["completions/tokens"] = made = round(logs["completions/mean_length"] * PROMPTS * SAMPLES)
                line["prompts/tokens"], self.seen = logs["num_tokens"] - self.seen - made, logs["num_tokens"]
                with open(out / "metrics.jsonl", "a") as file:
                    print(json.dumps(line), file=file)

    questions = [json.loads(line)["prompt"] for line in (out / "rows.jsonl").read_text().splitlines()]
    settings = trl.GRPOConfig(
        output_dir=str(out),
        use_cpu=not torch.cuda.is_available(),
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": getattr(torch, dtype)},
        gradient_checkpointing=False,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=PROMPTS * SAMPLES // 8,
        num_generations=SAMPLES,
        max_completion_length=tokens,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        max_steps=steps,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions])
    trl.GRPOTrainer(model, tallied_reward, settings, train_dataset=rows, callbacks=[Clock()]).train()


if __name__ == "__main__":
    run_trl(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
