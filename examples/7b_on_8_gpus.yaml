# A 7B model with samples of 16k tokens, on one node with eight GPUs of 80 GB: four train, and four sample.
# It has not been run at that size. Its memory has been metered on a simulated device: see docs/memory.md.
# GSM8K, by Cobbe et al., stands in for your data. It needs the [data] and [math] extras.
#
#   realsys train examples/7b_on_8_gpus.yaml --dry-run
#
# To sample with vLLM or SGLang, add server.backend=vllm or server.backend=sglang
model: Qwen/Qwen2.5-7B-Instruct
run_dir: ../runs/7b_on_8_gpus
data:
  train: openai/gsm8k
  subset: main
  template: |-
    {question}

    Work it out step by step, and give the final number in \boxed{}.
  max_prompt_tokens: 384
reward: math
sampling: {max_new_tokens: 16000}
trainer: {batch_size: 64}
workers: {model_worker: 4, generation_server: 4}
