# Two tasks in one run, each with its own columns, reward and evaluation. The second one's rows come from a function.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: ../runs/mix
data:
  train:
    sums:
      path: sums/train.jsonl
      weight: 3  # three of every four prompts
      reward: ["sums/rewards.py:right_and_finished", {path: "sums/rewards.py:finished", weight: 0.2}]
    words:
      path: words/task.py:rows
      args: {count: 256}
      weight: 1
      prompt_key: question
      reward: words/task.py:only_that_word
      sampling: {max_new_tokens: 12}
  eval:  # each set is read and scored like the source of its name
    sums: sums/test.jsonl
    words: {path: "words/task.py:rows", args: {count: 32, seed: 1}}
sampling: {max_new_tokens: 16}
eval: {limit: 32}
trainer: {steps: 12, batch_size: 8, lr: 5e-6}
