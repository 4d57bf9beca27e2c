# The quickstart's RL, from the result of warm_up.yaml. Run that first.
model: ../runs/warm_up/final
run_dir: ../runs/after_warm_up
data: {train: sums/train.jsonl, eval: sums/test.jsonl}
reward: sums/rewards.py:right_and_finished
sampling: {max_new_tokens: 16}
trainer: {algorithm: grpo, steps: 4, batch_size: 8, lr: 5e-6}
