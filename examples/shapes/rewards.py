"""Rewards for shapes. `colour` and `shape` are the dataset's columns."""

import re

COLOURS, SHAPES = {"red", "green", "blue", "yellow", "purple", "orange"}, {"circle", "square"}


def named(text, choices):
    """Whole words only, and all of them, so that listing every colour earns nothing."""
    return choices & set(re.findall(r"[a-z]+", text.lower()))


def colour_named(completions, colour, **columns):
    return [named(text, COLOURS) == {word} for text, word in zip(completions, colour, strict=True)]


def shape_named(completions, shape, **columns):
    return [named(text, SHAPES) == {word} for text, word in zip(completions, shape, strict=True)]
