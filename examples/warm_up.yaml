# Supervised warm-up on the sums' own answers. after_warm_up.yaml goes on from its result with RL.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/warm_up
data: {train: sums/train.jsonl, completion_key: answer}
trainer: {algorithm: sft, steps: 6, batch_size: 16}
