"""The images of a step's samples, each processed once and reused by all samples and passes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from realsys.errors import ConfigError
from realsys.models.image_inputs import ImageSpan, ImageSpans, encode, position_shift
from realsys.models.vision import ImageReader, Images, locate
from realsys.training.packing import Item


def encode_images(items: list[Item], reader: ImageReader | None, model: Any, frozen: bool) -> Iterator[None]:
    """Set each item's `images`, and expand any placeholders in its prompt. Yields after each new image.

    If the vision tower is `frozen`, its features are kept, and not the pixels.
    """
    known: dict[str, ImageSpan] = {}
    for item in items:
        if not item.sample.images:
            continue
        if reader is None:
            raise ConfigError("a sample has images, and the model can't read any")
        spans = []
        for start, image in _placed(item, reader).placed:
            if image.digest not in known:
                with torch.no_grad():
                    content = encode(model, image) if frozen else image
                known[image.digest] = ImageSpan(0, 0, image.digest, position_shift(model, image), content)
                yield
            spans.append(known[image.digest]._replace(start=start, end=start + len(image.tokens)))
        item.images = ImageSpans(spans)


def _placed(item: Item, reader: ImageReader) -> Images:
    """A tool's images lie among the sample's output tokens."""
    sample = item.sample
    images = reader.images(sample.images)
    if found := locate(sample.prompt_ids, images) or locate(sample.prompt_ids + sample.output_ids, images):
        return found
    ids, found = reader.read(sample.prompt_ids, sample.images)
    item.sample = dataclasses.replace(sample, prompt_ids=ids)
    return found
