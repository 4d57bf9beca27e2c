# The quickstart. What the model learns here is to answer at once, instead of starting an essay that is cut off.
# It could mostly add already.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/sums
data: {train: sums/train.jsonl, eval: sums/test.jsonl}
reward:  # 1 for both, and 0.2 for either alone
  - {path: "sums/rewards.py:right_and_finished", weight: 0.6}
  - {path: "sums/rewards.py:right", weight: 0.2}
  - {path: "sums/rewards.py:finished", weight: 0.2}
sampling: {max_new_tokens: 16, temperature: 1.0}
rollout: {group_size: 8, max_staleness: 2}
# Noisier steps, such as 4 prompts at 1e-5, teach the form as well but can wear the arithmetic away.
trainer: {algorithm: grpo, steps: 25, batch_size: 8, lr: 5e-6}
