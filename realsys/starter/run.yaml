# Paths are relative to this file. `realsys train run.yaml --dry-run` shows every other setting.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder
run_dir: runs/first

data:
  train: train.jsonl  # or CSV, Parquet or a hub name. A row has a prompt, and any columns that the reward needs
  eval: test.jsonl    # answered before and after training
reward: rewards.py:correct

sampling:
  max_new_tokens: 16
rollout:
  group_size: 8     # answers to each prompt. The model learns from how their rewards differ
  max_staleness: 2  # how many steps generation may run ahead of training; 0 is synchronous
trainer:
  algorithm: grpo
  steps: 25
  batch_size: 8  # prompts a step
  lr: 5e-6
