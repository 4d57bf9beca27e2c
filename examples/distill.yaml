# On-policy distillation: the quickstart's result teaches the model that it began as. Train examples/sums.yaml first.
# The teacher's log-probabilities are the only signal. The reward only scores the evaluation.
model: HuggingFaceTB/SmolLM2-135M-Instruct
models:
  teacher: {path: ../runs/sums/final}
run_dir: ../runs/distill
data:
  train: sums/train.jsonl
  eval:
    sums: {path: sums/test.jsonl, reward: "sums/rewards.py:right_and_finished"}
sampling: {max_new_tokens: 16, temperature: 1.0}
rollout: {group_size: 4, max_staleness: 2}
trainer: {algorithm: distill, steps: 25, batch_size: 8, lr: 1e-5}
