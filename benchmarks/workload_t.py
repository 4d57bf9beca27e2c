"""Workload T, which every system in `train_step.py` runs. As a program, it runs on TRL: MODEL DATA STEPS OUT."""

import json
import sys
import time
import zlib
from pathlib import Path

PROMPTS, SAMPLES, MAX_NEW_TOKENS, LEARNING_RATE = 4, 8, 128, 1e-6


def reward(completion_ids, **columns):
    """It differs within every group, so that no pass can be skipped."""
    return [zlib.crc32(repr((index, ids)).encode()) / 2**32 for index, ids in enumerate(completion_ids)]


def run_trl(model: str, data: str, steps: int, out: Path) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.last = time.monotonic()

        def on_log(self, args, state, control, logs, **kwargs):
            if "reward" in logs:
                began, self.last = self.last, time.monotonic()
                line = {"step": state.global_step, "time/step": self.last - began, **logs}
                with open(out / "metrics.jsonl", "a") as file:
                    print(json.dumps(line), file=file)

    questions = [json.loads(line)["question"] for line in Path(data).read_text(encoding="utf-8").splitlines()]
    settings = trl.GRPOConfig(
        output_dir=str(out),
        use_cpu=not torch.cuda.is_available(),
        bf16=True,
        model_init_kwargs={"dtype": torch.bfloat16},
        gradient_checkpointing=False,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=PROMPTS * SAMPLES // 8,
        num_generations=SAMPLES,
        max_completion_length=MAX_NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        max_steps=steps,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions])
    trl.GRPOTrainer(model, reward, settings, train_dataset=rows, callbacks=[Clock()]).train()


if __name__ == "__main__":
    run_trl(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
