"""A task that a function makes: repeat the first or the last word of a list."""

import random
import re

WORDS = ["apple", "river", "stone", "cloud", "tiger", "piano", "lemon", "garden", "window", "candle", "forest"]


def rows(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        words, (place, index) = rng.sample(WORDS, 3), rng.choice([("first", 0), ("last", -1)])
        yield {"question": f"Say only the {place} word of this list: {', '.join(words)}", "word": words[index]}


def only_that_word(completions, word, **columns):
    """The wanted word's share of the list words in the answer."""
    said = [[each for each in re.findall(r"[a-z]+", text.lower()) if each in WORDS] for text in completions]
    return [words.count(wanted) / max(1, len(words)) for words, wanted in zip(said, word, strict=True)]
