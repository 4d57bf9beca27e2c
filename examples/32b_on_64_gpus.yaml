# A 32B model with samples of 16k tokens, on a Ray cluster of eight nodes with eight GPUs of 80 GB each.
# 32 GPUs train, and the others are eight servers of four. Set run_dir to a folder that all nodes share.
# It has not been run at that size. Its memory has been metered on a simulated device: see docs/memory.md.
# GSM8K, by Cobbe et al., stands in for your data. It needs the [data], [math] and [ray] extras.
#
#   realsys train examples/32b_on_64_gpus.yaml --dry-run
#
# It samples with vLLM, which even the dry run needs. server.backend=builtin needs nothing more and fits too, but at
# this size its weight updates are much slower: see docs/clusters.md, which also covers Slurm.
model: Qwen/Qwen2.5-32B-Instruct
run_dir: ../runs/32b_on_64_gpus
data:
  train: openai/gsm8k
  subset: main
  template: |-
    {question}

    Work it out step by step, and give the final number in \boxed{}.
  max_prompt_tokens: 384
reward: math
sampling: {max_new_tokens: 16000}
trainer: {batch_size: 256}
server: {backend: vllm, tensor_parallel: 4}
workers: {model_worker: 32, generation_server: 8, rollout_worker: 8}
launcher: ray
network: {interface: auto}
