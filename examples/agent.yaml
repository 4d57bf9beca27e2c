# An agent written against the `openai` package, on the quickstart's sums. It needs that package: pip install openai
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/agent
data: {train: sums/train.jsonl, eval: sums/test.jsonl}
workflow:
  path: agent
  args: {agent: "agent/agent.py:solve"}
rollout: {group_size: 8, max_staleness: 1}
trainer: {steps: 20, batch_size: 4, lr: 7e-6, micro_batch_tokens: 1024}
eval: {limit: 64}
