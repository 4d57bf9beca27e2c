# Small sums from the reasoning-gym package, whose scorer gives less the more text surrounds the right number.
# It needs the [reasoning_gym] extra.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/reasoning_gym
data:
  train:
    sums:
      path: realsys.environments.reasoning_gym:rows
      args: &task {name: chain_sum, size: 512, seed: 1, max_terms: 2, max_digits: 2, instruction: ""}
  eval:
    sums:
      path: realsys.environments.reasoning_gym:rows
      args: {<<: *task, size: 64, seed: 2}
reward: reasoning_gym
sampling: {max_new_tokens: 16}
rollout: {group_size: 8}
trainer: {steps: 20, batch_size: 8, lr: 5e-6}
