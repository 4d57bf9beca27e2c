"""Writes train.jsonl and test.jsonl: products that the model can't work out by itself, after two worked examples."""

import json
import random
from pathlib import Path


def worked(a, b):
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return [
        {"role": "user", "content": f"What is {a} times {b}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


rng = random.Random(0)
pairs = rng.sample([(a, b) for a in range(101, 1000) for b in range(12, 100)], 96)
for name, chosen in (("test", pairs[:64]), ("train", pairs[64:])):
    rows = ({"prompt": worked(61, 27) + worked(30, 14) + worked(a, b)[:1], "answer": a * b} for a, b in chosen)
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
