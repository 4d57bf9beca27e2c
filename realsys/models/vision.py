"""Models that read images: their processor, and the embeddings of a prompt that has some."""

import base64
import hashlib
import io
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys.errors import ConfigError, needs
from realsys.limits import MAX_IMAGES, MAX_PIXELS
from realsys.models.decoder import text_stack as text_stack
from realsys.models.source import is_vlm as is_vlm

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


@dataclass(frozen=True, eq=False)
class Images:
    """A prompt's images, as the model takes them."""

    digest: str
    tensors: dict[str, Tensor]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def inputs_for(self, model: Any) -> dict[str, Tensor]:
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in self.tensors.items()
        }


class _Embedded(Exception):
    """Ends a forward pass where the text stack would begin."""


def embed(model: Any, ids: list[int], images: Images) -> Tensor:
    """A prompt's embeddings, [tokens, hidden size], with the image features merged in by the model's own code."""

    def intercept(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        raise _Embedded(kwargs["inputs_embeds"][0])

    with text_stack(model).register_forward_pre_hook(intercept, with_kwargs=True):
        try:
            model(input_ids=torch.tensor([ids], device=model.device), use_cache=False, **images.inputs_for(model))
        except _Embedded as found:
            return found.args[0]
    raise ValueError("the model did not pass its embeddings to its text stack")


class ImageReader:
    """Decodes and preprocesses a prompt's images. Thread-safe, and raises ConfigError for bad input."""

    def __init__(self, folder: str) -> None:
        from transformers import AutoProcessor

        with needs("vision"):
            import PIL  # noqa: F401 - without it, transformers would raise a ValueError

            self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self._placeholder = str(self.processor.image_token)
        self._placeholder_id = self.processor.tokenizer.convert_tokens_to_ids(self._placeholder)
        self._lock = threading.Lock()

    def read(self, prompt: str | list[int], encoded: list[str]) -> tuple[list[int], Images]:
        """Returns the expanded ids and the pixels. `prompt` has one placeholder an image, or is expanded already."""
        if len(encoded) > MAX_IMAGES:
            raise ConfigError(f"a prompt may have {MAX_IMAGES} images, not {len(encoded)}")
        pictures = [_decode(each) for each in encoded]
        text = prompt if isinstance(prompt, str) else self._placeholder * len(pictures)
        if (marks := text.count(self._placeholder)) != len(pictures):
            raise ConfigError(f"the prompt has {marks} of {self._placeholder} for {len(pictures)} images")
        ids, tensors = self._process(text, pictures)
        if not isinstance(prompt, str):
            marks = prompt.count(self._placeholder_id)
            if marks not in (len(pictures), ids.count(self._placeholder_id)):
                raise ConfigError(
                    f"the prompt has {marks} of {self._placeholder}, where these images need {len(pictures)}, "
                    f"or {ids.count(self._placeholder_id)} once they are expanded"
                )
            ids = prompt if marks == ids.count(self._placeholder_id) else self._expand(prompt, pictures)
        return ids, Images(hashlib.sha256("\n".join(encoded).encode()).hexdigest(), tensors)

    def _expand(self, prompt: list[int], pictures: list[Any]) -> list[int]:
        runs = (self._process(self._placeholder, [picture])[0] for picture in pictures)
        return [each for token in prompt for each in (next(runs) if token == self._placeholder_id else [token])]

    def _process(self, text: str, pictures: list[Any]) -> tuple[list[int], dict[str, Tensor]]:
        try:
            with self._lock:
                inputs = self.processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
        except (ValueError, TypeError) as error:
            raise ConfigError(f"the model's processor refuses them: {error}") from None
        return inputs["input_ids"][0].tolist(), {name: x for name, x in inputs.items() if name.startswith("pixel_")}


def _decode(encoded: str) -> Any:
    from PIL import Image, ImageOps

    try:
        data = "".join(encoded.partition(",")[2].split() if encoded.startswith("data:") else encoded.split())
        picture = Image.open(io.BytesIO(base64.b64decode(data, validate=True)), formats=FORMATS)
        if picture.width * picture.height <= MAX_PIXELS:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except Image.DecompressionBombError:
        pass
    except (ValueError, OSError, SyntaxError):
        raise ConfigError(
            f"an image must be inline, as base64 or a data: URL of a whole {', '.join(FORMATS)} file. "
            "The server fetches no URL and opens no path"
        ) from None
    raise ConfigError(f"an image may have {MAX_PIXELS:,} pixels at most")
