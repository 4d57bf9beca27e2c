"""The images of a batch's prompts, read once for all the samples and passes that have them."""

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
    """Give each item with images its expanded prompt and its `seen`. Yields after each prompt.

    `frozen` is a model whose vision tower is not trained. Then its features are kept, and not the pixels.
    """
    prompts: dict[tuple[tuple[int, ...], tuple[str, ...]], tuple[list[int], ImageFeatures]] = {}
    known: dict[str, ImageFeatures] = {}  # the turns of an episode have other ids, and the same images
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
        ids, item.seen = prompts[key]
        item.sample = dataclasses.replace(sample, prompt_ids=ids)


def prompt_embeddings(model: Any, ids: list[int], seen: ImageFeatures) -> Tensor:
    if isinstance(seen.content, Images):
        return embed(model, ids, seen.content)
    embeddings = model.get_input_embeddings()(upload(ids, model.device))
    return embeddings.index_copy(0, _image_places(model, ids), seen.content)


@torch.no_grad()
def _features(model: Any, ids: list[int], images: Images) -> Tensor:
    return embed(model, ids, images).index_select(0, _image_places(model, ids))


def _image_places(model: Any, ids: list[int]) -> Tensor:
    places = [place for place, token in enumerate(ids) if token == model.config.image_token_id]
    return upload(places, model.device, torch.long)
