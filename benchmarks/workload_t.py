"""Workloads T and R, which every system in `train_step.py` runs.

As a program, it runs on TRL, with the `job.json` and `rows.jsonl` in the folder that it is given.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

PROMPTS, SAMPLES, MAX_NEW_TOKENS, LEARNING_RATE = 4, 8, 128, 1e-6
LONG_PROMPTS, LONG_TOKENS = 2, 1024  # workload R
TALLY = "BENCHMARK_TALLY"  # names a file


def reward(completion_ids, **columns):
    """It differs within every group, so that no pass can be skipped."""
    return [zlib.crc32(repr((index, ids)).encode()) / 2**32 for index, ids in enumerate(completion_ids)]


def tallied_reward(completion_ids, **columns):
    """It also notes when tokens have been generated, which a run's metrics do not."""
    with open(os.environ[TALLY], "a") as file:
        file.write(f"{sum(map(len, completion_ids))}\n")
    return reward(completion_ids)


def run_trl(out: Path, job: dict, reward_function=tallied_reward, config: dict | None = None, **options) -> None:
    """`config` goes to GRPOConfig, and `options` to GRPOTrainer."""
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
                line["completions/tokens"] = made = round(logs["completions/mean_length"] * batch)
                line["prompts/tokens"], self.seen = logs["num_tokens"] - self.seen - made, logs["num_tokens"]
                with open(out / "metrics.jsonl", "a") as file:
                    print(json.dumps(line), file=file)

    batch, dtype = job["prompts"] * job["samples"], job["dtype"]
    assert batch % job["micro_batch"] == 0, f"a micro-batch must divide the batch of {batch}"
    settings = trl.GRPOConfig(
        output_dir=str(out),
        use_cpu=not torch.cuda.is_available(),
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": getattr(torch, dtype)},
        gradient_checkpointing=False,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=batch // job["micro_batch"],
        num_generations=job["samples"],
        max_completion_length=job["tokens"],
        generation_kwargs=job["generation"],
        learning_rate=LEARNING_RATE,
        beta=0.0,
        max_steps=job["steps"],
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **(config or {}),
    )
    prompts = [json.loads(line)["prompt"] for line in (out / "rows.jsonl").read_text().splitlines()]
    chats = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
    rows = datasets.Dataset.from_list([{"prompt": chat} for chat in chats])
    trl.GRPOTrainer(job["model"], reward_function, settings, rows, callbacks=[Clock()], **options).train()


if __name__ == "__main__":
    run_trl(Path(sys.argv[1]), json.loads(Path(sys.argv[1], "job.json").read_text()))
