# A few steps on prompts with images. First: python examples/shapes/prepare.py
model: ../runs/shapes_inputs/model  # SmolVLM-256M-Instruct, with one tile an image
run_dir: ../runs/shapes
data: {train: ../runs/shapes_inputs/train.jsonl, eval: ../runs/shapes_inputs/test.jsonl}
reward:
  - {path: "shapes/rewards.py:colour_named", weight: 0.5}
  - {path: "shapes/rewards.py:shape_named", weight: 0.5}
sampling: {max_new_tokens: 8}
# With no staleness, sampling/sampling_logp_difference/mean shows only how far sampler and trainer disagree.
rollout: {group_size: 8, max_staleness: 0}
trainer: {steps: 4, batch_size: 2, lr: 1e-5}
server: {kv_cache_tokens: 4096}
