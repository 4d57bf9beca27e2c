# A second model judges the answers. The run serves it beside the model that it trains.
model: HuggingFaceTB/SmolLM2-135M-Instruct
models:
  judge: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
run_dir: ../runs/judge
data: {train: sums/train.jsonl}
reward: judge/rewards.py:judged_right
sampling: {max_new_tokens: 24}
rollout: {group_size: 8, max_staleness: 1}
trainer: {steps: 10, batch_size: 4, lr: 5e-6}
