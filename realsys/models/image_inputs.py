"""What images change in a pass of the text stack: embeddings, positions, deepstack features and attention masks.

All of it comes from the model's own forward pass, which runs on one image at a time and ends where the text stack would
begin. The model is never given pixels beside other tokens, so an image token that it samples is only a token.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.attention_options import AttentionOptions
from realsys.models.cuda.transfer import upload
from realsys.models.decoder import text_stack
from realsys.models.vision import Image, Images


class ImageFeatures(NamedTuple):
    """An image as the text stack takes it. Each tensor has a row for each of its tokens."""

    embeddings: Tensor
    is_image: Tensor  # False for the text between an image's tiles, which keeps its own embedding
    grid: Tensor | None  # multimodal RoPE: what to add to a token's position for its time, height and width
    deepstack: Tensor | None  # [tokens, layers, hidden size]: added to the outputs of the first layers
    masks: dict[str, Tensor]  # for each layer type that is not causal in an image: which of its tokens a token sees

    def part(self, start: int, end: int) -> "ImageFeatures":
        """The masks keep their columns for the tokens before `start`."""
        grid, deepstack = (None if each is None else each[start:end] for each in (self.grid, self.deepstack))
        masks = {kind: mask[start:end, :end] for kind, mask in self.masks.items()}
        return ImageFeatures(self.embeddings[start:end], self.is_image[start:end], grid, deepstack, masks)


class ImageRows(NamedTuple):
    """An image, or the part of one that a prefill chunk has, in a pass's row of tokens."""

    row: int  # of its first token
    start: int  # that token's index in its own sequence
    features: ImageFeatures

    @property
    def size(self) -> int:
        return len(self.features.embeddings)

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.size)


class ImageSpan(NamedTuple):
    start: int
    end: int
    digest: str
    shift: int  # multimodal RoPE gives an image fewer positions than tokens, so later positions move by this
    content: Image | ImageFeatures  # pixels while the tower has yet to run, as when it is trained


class ImageSpans:
    """The images of one sequence, if any. Arguments called `start` and `end` are indices in that sequence."""

    def __init__(self, spans: Sequence[ImageSpan] = (), shift: int = 0) -> None:
        """`shift` stands for images that come before all tokens still to be computed."""
        self.spans, self._first_shift = spans, shift
        self.shift = shift + sum(span.shift for span in spans)  # of the positions after the last image

    @classmethod
    def encoded(cls, model: Any, images: Images | None, start: int = 0) -> "ImageSpans":
        """Run the vision tower on the images that end after `start`. The others are in the KV cache."""
        spans = []
        for at, image in images.placed if images else ():
            end = at + len(image.tokens)
            content = encode(model, image) if end > start else image
            spans.append(ImageSpan(at, end, image.digest, position_shift(model, image), content))
        return cls(spans)

    def positions(self, start: int, end: int) -> list[int]:
        """The tokens' positions for RoPE. Within an image, `ImageFeatures.grid` is still to be added."""
        found: list[int] = []
        shift = self._first_shift
        for span in self.spans:
            found += range(start + len(found) + shift, min(span.end, end) + shift)
            shift += span.shift
        return found + list(range(start + len(found) + shift, end + shift))

    def chunk_end(self, start: int, end: int) -> int:
        """Move a prefill chunk's end out of an image whose tokens attend to later ones. The chunk is never empty."""
        for span in self.spans:
            if start < end and span.start < end < span.end and getattr(span.content, "masks", None):
                return span.start if span.start > start else span.end
        return end

    def rows(self, model: Any, start: int, end: int, row: int = 0) -> list[ImageRows]:
        """The images among the tokens from `start` to `end`, which lie in a pass from `row` on."""
        found = []
        for span in self.spans:
            first, last = max(span.start, start), min(span.end, end)
            if first < last:
                features = encode(model, span.content) if isinstance(span.content, Image) else span.content
                part = features.part(first - span.start, last - span.start)
                found.append(ImageRows(row + first - start, first, part))
        return found


NO_IMAGES = ImageSpans()


class _Intercepted(Exception):
    """Ends a forward pass at the text stack, and carries the stack's arguments."""


def encode(model: Any, image: Image) -> ImageFeatures:
    """Run the vision tower, and whatever else the model does before its text stack."""

    def intercept(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        raise _Intercepted(kwargs)

    # The copy shares all layers. It makes eager attention's explicit masks, and takes the state that Qwen would keep.
    body = copy.copy(model.base_model)
    body.config = copy.deepcopy(body.config)
    body.config._attn_implementation = "eager"
    ids = upload([image.ids], model.device, torch.long)
    inputs = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in image.tensors.items()
    }
    try:
        with text_stack(model).register_forward_pre_hook(intercept, with_kwargs=True):
            body.forward(input_ids=ids, use_cache=False, **inputs)
        raise ValueError("the model did not call its text stack")
    except _Intercepted as intercepted:
        given = intercepted.args[0]
    own, grid, deepstack = image.span, None, None
    embeddings, is_image = given["inputs_embeds"][0, own], ids[0, own] == model.config.image_token_id
    if (positions := given.get("position_ids")) is not None and positions.ndim == 3:
        grid = (positions[-3:, 0] - torch.arange(len(image.ids), device=ids.device)).T[own]
    if layers := given.get("deepstack_visual_embeds"):
        deepstack = embeddings.new_zeros(len(embeddings), len(layers), embeddings.shape[1])
        deepstack[is_image] = torch.stack(layers, 1).to(deepstack.dtype)
    masks = given["attention_mask"] if isinstance(given.get("attention_mask"), dict) else {}
    seen = {kind: mask[0, 0, own, own] == 0 for kind, mask in masks.items() if mask is not None}
    return ImageFeatures(
        embeddings, is_image, grid, deepstack, {kind: x for kind, x in seen.items() if x.triu(1).any()}
    )


def position_shift(model: Any, image: Image) -> int:
    """`ImageSpan.shift`, without running the vision tower."""
    if not hasattr(model.base_model, "get_rope_index"):
        return 0
    layout = {name: value for name, value in image.tensors.items() if not value.is_floating_point()}
    return int(model.base_model.get_rope_index(torch.tensor([image.ids]), **layout)[1])


def stack_inputs(model: Any, ids: Tensor, positions: Tensor, images: Sequence[ImageRows]) -> dict[str, Any]:
    """The text stack's arguments on the fast path. `ids` and `positions` are [1, tokens]."""
    stack, config = text_stack(model), model.config
    if config.model_type == "gemma4":  # its wrapper embeds these as padding, even where they are sampled
        marks = (ids == config.image_token_id) | (ids == config.video_token_id) | (ids == config.audio_token_id)
        ids = ids.masked_fill(marks, stack.config.pad_token_id)
    if not images:
        return {"input_ids": ids, "position_ids": positions}
    inputs = _with_images(model.get_input_embeddings()(ids), positions, images)
    if getattr(stack, "hidden_size_per_layer_input", None):
        inputs["per_layer_inputs"] = stack.get_per_layer_inputs(ids, None)
    return inputs


@contextlib.contextmanager
def images_inserted(model: Any, spans: ImageSpans, length: int) -> Iterator[None]:
    """For the plain path: within this, a pass of `model` on a sequence's first `length` ids has its images."""
    if not (images := spans.rows(model, 0, length)):
        yield
        return

    def insert(stack: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings = kwargs["inputs_embeds"]
        positions = upload([spans.positions(0, length)], embeddings.device, torch.long)
        kwargs = kwargs | _with_images(embeddings, positions, images)
        for kind in {kind for image in images for kind in image.features.masks}:
            window = stack.config.sliding_window if kind == "sliding_attention" else None
            seen = _causal_mask(length, length, window, embeddings.device)
            for image in (image for image in images if kind in image.features.masks):
                seen[image.rows, image.rows] = image.features.masks[kind]
            mask = embeddings.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(embeddings.dtype).min)
            kwargs["attention_mask"] = kwargs["attention_mask"] | {kind: mask[None, None]}
        return args, kwargs

    with text_stack(model).register_forward_pre_hook(insert, with_kwargs=True):
        yield


def _with_images(embeddings: Tensor, positions: Tensor, images: Sequence[ImageRows]) -> dict[str, Any]:
    rows = upload([row for image in images for row in range(image.row, image.rows.stop)], embeddings.device, torch.long)
    features = [image.features for image in images]
    is_image = torch.cat([each.is_image for each in features])[:, None]
    mixed = torch.where(is_image, torch.cat([each.embeddings for each in features]), embeddings[0, rows])
    inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, rows, mixed[None]), "position_ids": positions}
    if grids := [each.grid for each in features if each.grid is not None]:
        inputs["position_ids"] = positions.expand(3, -1).index_add(1, rows, torch.cat(grids).T)[:, None]
    if deepstacks := [each.deepstack for each in features if each.deepstack is not None]:
        inputs["visual_pos_masks"] = torch.zeros_like(positions, dtype=torch.bool).index_fill_(1, rows, True)
        inputs["deepstack_visual_embeds"] = list(torch.cat(deepstacks).unbind(1))
    return inputs


def with_image_attention(model: Any, layout: Any, images: Sequence[ImageRows]) -> Any:
    """`layout`, or a wrapper of it if tokens of these images attend to later ones."""
    images = [image for image in images if image.features.masks]
    return _ImageLayout(layout, images, text_stack(model).config.layer_types) if images else layout


class _ImageLayout:
    """The kernels are causal, so the rows of images are computed again, under the model's own mask.

    That needs the layout's `sequence_kv`: the keys and values of a sequence of `length` tokens that ends at `row`.
    """

    def __init__(self, layout: Any, images: list[ImageRows], layer_types: list[str]) -> None:
        self._layout, self._images, self._layer_types = layout, images, layer_types

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layout, name)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap or options.sinks is not None:
            raise ValueError("bidirectional attention in images does not support soft caps or sinks")
        causal, parts, row = self._layout.attend(layer, q, k, v, options), [], 0
        for image in self._images:
            if (within := image.features.masks.get(self._layer_types[layer])) is None:
                continue
            length = image.start + image.size
            keys, values = self._layout.sequence_kv(layer, k, v, image.rows.stop - 1, length)
            reach = min(length, max(within.shape[1], image.size + (options.window or length) - 1))
            seen = _causal_mask(image.size, reach, options.window, q.device)
            seen[:, -within.shape[1] :] = within
            # With `enable_gqa` and a mask, a GPU would fall back to the kernel that stores every score.
            keys, values = (x[-reach:].repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
            queries, keys, values = (x.transpose(0, 1)[None] for x in (q[image.rows], keys, values))
            out = F.scaled_dot_product_attention(queries, keys, values, seen, scale=options.scale)
            parts += [causal[row : image.row], out[0].transpose(0, 1)]
            row = image.rows.stop
        return torch.cat([*parts, causal[row:]]) if parts else causal


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees. The queries are those of the last keys."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return seen.triu_(keys - queries - window + 1) if window else seen


def to_message(images: Sequence[ImageRows]) -> list[Any]:
    """For tensor-parallel followers, which have no vision tower."""
    message = []
    for row, start, features in images:
        named = features._asdict() | features.masks
        tensors = {name: each.cpu().contiguous() for name, each in named.items() if isinstance(each, Tensor)}
        message.append([row, start, safetensors.torch.save(tensors)])
    return message


def from_message(message: list[Any], device: torch.device) -> list[ImageRows]:
    images = []
    for row, start, data in message:
        tensors = {name: each.to(device) for name, each in safetensors.torch.load(data).items()}
        own = tensors.pop("embeddings"), tensors.pop("is_image"), tensors.pop("grid", None)
        images.append(ImageRows(row, start, ImageFeatures(*own, tensors.pop("deepstack", None), tensors)))
    return images
