# Several turns with a tool. The model can't multiply such numbers; it learns to call the tool, and to report its result.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/calculator
data: {train: calculator/train.jsonl, eval: calculator/test.jsonl}
workflow:
  path: multi_turn
  args: {tools: "calculator/tools.py:multiply", max_turns: 2}
reward: calculator/tools.py:right
sampling: {max_new_tokens: 48}
rollout: {group_size: 8, max_staleness: 1}
trainer: {steps: 8, batch_size: 2, lr: 5e-6, micro_batch_tokens: 1024}
eval: {temperature: 1.0}  # it is slips in sampling that the run takes away
