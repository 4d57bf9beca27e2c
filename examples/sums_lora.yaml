# The quickstart with LoRA. An adapter starts from 0, and wants a far higher rate than the whole model does.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/sums_lora
data: {train: sums/train.jsonl, eval: sums/test.jsonl}
reward:
  - {path: "sums/rewards.py:right_and_finished", weight: 0.6}
  - {path: "sums/rewards.py:right", weight: 0.2}
  - {path: "sums/rewards.py:finished", weight: 0.2}
sampling: {max_new_tokens: 16, temperature: 1.0}
rollout: {group_size: 8, max_staleness: 2}
trainer:
  steps: 25
  batch_size: 8
  micro_batch_tokens: 512
  lr: 1e-4
  lora: {rank: 16, alpha: 32}
server: {kv_cache_tokens: 4096}  # with micro_batch_tokens, it keeps the run's memory small
