"""Writes train.jsonl and test.jsonl. No test question is trained on, not even with its two numbers swapped."""

import itertools
import json
import random
from pathlib import Path

rng = random.Random(0)
pairs = [rng.sample(pair, 2) for pair in itertools.combinations(range(10, 100), 2)]
rng.shuffle(pairs)
for name, chosen in (("test", pairs[:128]), ("train", pairs[128:640])):
    rows = ({"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in chosen)
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
