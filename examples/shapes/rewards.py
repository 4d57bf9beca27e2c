"""Rewards for shapes. `colour` and `shape` are the dataset's columns."""


def colour_named(completions, colour, **columns):
    return [word in text.lower() for text, word in zip(completions, colour, strict=True)]


def shape_named(completions, shape, **columns):
    return [word in text.lower() for text, word in zip(completions, shape, strict=True)]
