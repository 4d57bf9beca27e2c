# Grade-school maths: GSM8K, by Cobbe et al. (https://github.com/openai/grade-school-math). Give your copy's path:
#
#   realsys train examples/gsm8k.yaml data.train=PATH/train.jsonl data.eval=PATH/test.jsonl
#
# This model runs on a laptop, and hardly ever solves a problem. One that does, on a GPU:
#
#   model=Qwen/Qwen2.5-1.5B-Instruct sampling.max_new_tokens=512 trainer.batch_size=32 trainer.steps=200 eval.limit=null
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/gsm8k
data: {train: gsm8k/train.jsonl, prompt_key: question}
reward: gsm8k/rewards.py:correct
sampling: {max_new_tokens: 256, temperature: 1.0}
rollout: {group_size: 8, max_staleness: 2}
trainer: {algorithm: grpo, steps: 20, batch_size: 4, lr: 1e-6}
eval: {every: 50, limit: 64}
