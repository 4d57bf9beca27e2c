# The quickstart, with an advantage and a loss from a file of one's own.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/own_algorithm
data: {train: sums/train.jsonl, eval: sums/test.jsonl}
reward:
  - {path: "sums/rewards.py:right_and_finished", weight: 0.6}
  - {path: "sums/rewards.py:right", weight: 0.2}
  - {path: "sums/rewards.py:finished", weight: 0.2}
sampling: {max_new_tokens: 16, temperature: 1.0}
rollout: {group_size: 8, max_staleness: 2}
trainer:
  advantage: own_algorithm/algorithm.py:by_rank
  loss: own_algorithm/algorithm.py:capped_reinforce
  steps: 12
  batch_size: 4
  micro_batch_tokens: 512
  lr: 1e-5
server: {kv_cache_tokens: 4096}  # with micro_batch_tokens, it keeps the run's memory small
