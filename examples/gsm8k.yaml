# Grade-school maths: GSM8K, by Cobbe et al., from the hub. It needs the [data] and [math] extras. It is sized for one
# GPU of 80 GB, on which sampling and training take turns. With two GPUs, each has its own. An epoch is 117 steps.
# It has not been run on a GPU. Its memory has been metered on a simulated one.
#
#   realsys train examples/gsm8k.yaml --dry-run
#   realsys eval examples/gsm8k.yaml --limit 8
#   realsys train examples/gsm8k.yaml
#
# On a GPU of 24 GB, add trainer.lora=true trainer.lr=1e-5 and install the [lora] extra too.
# For a copy of your own, add data.train=PATH/train.jsonl data.eval=PATH/test.jsonl
# To see it run on a laptop, with a model that hardly ever solves a problem, add
#
#   model=HuggingFaceTB/SmolLM2-135M-Instruct sampling.max_new_tokens=128 trainer.batch_size=4 trainer.minibatches=1
#   trainer.steps=5 eval.limit=16
model: Qwen/Qwen2.5-1.5B-Instruct
run_dir: ../runs/gsm8k
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  subset: main
  template: |-
    {question}

    Work it out step by step, and give the final number in \boxed{}.
  max_prompt_tokens: 512
reward: math
sampling: {max_new_tokens: 768, temperature: 1.0}
rollout: {group_size: 8, max_staleness: 2}
trainer: {algorithm: grpo, epochs: 2, batch_size: 64, minibatches: 2, lr: 1e-6}
eval: {every: 20}
checkpoint: {every: 20, keep: 2}
