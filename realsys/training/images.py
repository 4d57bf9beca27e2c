"""The images of a batch's prompts, each processed once and reused by all samples and passes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from realsys.errors import ConfigError
from realsys.models.cuda.transfer import upload
from realsys.models.vision import ImageReader, Images, embed
from realsys.training.packing import ImageFeatures, Item


def encode_images(items: list[Item], reader: ImageReader | None, frozen: Any | None) -> Iterator[None]:
    """For each item with images, expand its prompt's placeholders and set `image_features`. Yields after a prompt.

    `frozen` is a model whose vision tower is not trained. Then its features are kept, and not the pixels.
    """
    prompts: dict[tuple[tuple[int, ...], tuple[str, ...]], tuple[list[int], ImageFeatures]] = {}
    known: dict[str, ImageFeatures] = {}  # by digest: an episode's turns differ in their ids, but share images
    for item in items:
        if not (sample := item.sample).images:
            continue
        if reader is None:
            raise ConfigError("a sample has images, and the model can't read any")
        if (key := (tuple(sample.prompt_ids), tuple(sample.images))) not in prompts:
            ids, images = reader.read(sample.prompt_ids, sample.images)
            if images.digest not in known:
                known[images.digest] = ImageFeatures(images if frozen is None else _features(frozen, ids, images))
            prompts[key] = ids, known[images.digest]
            yield
        ids, item.image_features = prompts[key]
        item.sample = dataclasses.replace(sample, prompt_ids=ids)


def prompt_embeddings(model: Any, ids: list[int], image_features: ImageFeatures) -> Tensor:
    if isinstance(image_features.content, Images):
        return embed(model, ids, image_features.content)
    embeddings = model.get_input_embeddings()(upload(ids, model.device))
    return embeddings.index_copy(0, _image_positions(model, ids), image_features.content)


@torch.no_grad()
def _features(model: Any, ids: list[int], images: Images) -> Tensor:
    return embed(model, ids, images).index_select(0, _image_positions(model, ids))


def _image_positions(model: Any, ids: list[int]) -> Tensor:
    positions = [position for position, token in enumerate(ids) if token == model.config.image_token_id]
    return upload(positions, model.device, torch.long)
