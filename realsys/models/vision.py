"""Preprocessing images with the model's own processor, and finding their tokens in a sequence."""

import base64
import collections
import hashlib
import io
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from realsys.errors import ConfigError, needs
from realsys.limits import MAX_IMAGES, MAX_PIXELS, MIB
from realsys.models.source import is_vlm as is_vlm

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_CACHE_BYTES = 256 * MIB  # of preprocessed images: a group's requests and an episode's turns repeat them


@dataclass(frozen=True, eq=False)
class Image:
    """What the processor makes of one image and its placeholder."""

    digest: str
    ids: list[int]
    span: slice  # of `ids`, from the first image token to the last
    tensors: dict[str, Tensor]  # the model's other arguments

    @property
    def tokens(self) -> list[int]:
        return self.ids[self.span]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class Images:
    """A sequence's images, each with the index at which its `tokens` begin."""

    placed: tuple[tuple[int, Image], ...]

    def cache_key(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """All images have the same ids. So for the prefix cache, theirs become a negative number from the digest."""
        key = list(ids)
        for start, image in self.placed:
            key[start : start + len(image.tokens)] = [~(int(image.digest[:16], 16) >> 1)] * len(image.tokens)
        return tuple(key)


def pixel_bytes(sequences: Iterable[Images | None]) -> int:
    """The memory that the images of these sequences take. One that they share counts once."""
    return sum(image.size for image in {image for each in sequences if each for _, image in each.placed})


def locate(ids: Sequence[int], images: Sequence[Image]) -> Images | None:
    """Find each image's tokens in `ids`, in order, or return None. Image tokens that the model sampled are skipped."""
    placed, at, ids = [], 0, list(ids)
    for number, image in enumerate(images, 1):
        tokens, previous_end = image.tokens, at
        mark = tokens[0]
        while True:
            try:
                at = ids.index(mark, at)
            except ValueError:
                return None
            end = at + len(tokens)
            # A longer run of image tokens is another image's, unless two images follow each other directly.
            begins = at == previous_end or ids[at - 1] != mark
            ends = number < len(images) or ids[end : end + 1] != [mark]
            if begins and ends and ids[at:end] == tokens:
                break
            at += 1
        placed.append((at, image))
        at = end
    return Images(tuple(placed))


class ImageReader:
    """Decodes and preprocesses images. Thread-safe, and raises ConfigError for bad input."""

    def __init__(self, folder: str) -> None:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.processor, self._image_token_id = _load_processor(folder, config), config.image_token_id
        self._placeholder = str(self.processor.image_token)  # Gemma 3's is not its image token
        self._placeholder_id = self.processor.tokenizer.convert_tokens_to_ids(self._placeholder)
        self._lock = threading.RLock()
        self._alive = weakref.WeakValueDictionary[str, Image]()
        self._recent, self._recent_bytes = collections.deque[Image](), 0  # keeps these alive

    def read(self, prompt: str | Sequence[int], encoded: Sequence[str]) -> tuple[list[int], Images]:
        """Returns the expanded ids and their images. `prompt` has a placeholder for each, or is expanded already."""
        images = self.images(encoded)
        ids = self.expand(prompt, encoded) if isinstance(prompt, str) else list(prompt)
        marks, needed = ids.count(self._placeholder_id), sum(each.ids.count(self._image_token_id) for each in images)
        if not (found := locate(ids, images)) and marks == len(images):
            runs = (image.ids for image in images)
            ids = [each for token in ids for each in (next(runs) if token == self._placeholder_id else [token])]
            found = locate(ids, images) if ids.count(self._image_token_id) == needed else None
        if not found:
            raise ConfigError(
                f"the prompt has {marks} of {self._placeholder}, where these images need {len(images)}, "
                f"or {needed} image tokens once they are expanded"
            )
        return ids, found

    def expand(self, text: str, encoded: Sequence[str]) -> list[int]:
        """The ids of a text that has a placeholder for each image."""
        _check_count(encoded)
        if (marks := text.count(self._placeholder)) != len(encoded):
            raise ConfigError(f"the prompt has {marks} of {self._placeholder} for {len(encoded)} images")
        return self._process(text, encoded)["input_ids"][0].tolist()

    def images(self, encoded: Sequence[str]) -> list[Image]:
        _check_count(encoded)
        return [self._image(each) for each in encoded]

    def _image(self, encoded: str) -> Image:
        digest = hashlib.sha256(encoded.encode(errors="replace")).hexdigest()
        with self._lock:
            if image := self._alive.get(digest):
                return image
            inputs = self._process(self._placeholder, [encoded])
            ids = inputs["input_ids"][0].tolist()
            if not (places := [at for at, token in enumerate(ids) if token == self._image_token_id]):
                raise ConfigError(f"the model's processor gives no token {self._image_token_id}, its image_token_id")
            tensors = {name: x for name, x in inputs.items() if name not in ("input_ids", "attention_mask")}
            image = self._alive[digest] = Image(digest, ids, slice(places[0], places[-1] + 1), tensors)
            self._recent.append(image)
            self._recent_bytes += image.size
            while self._recent_bytes > _CACHE_BYTES:
                self._recent_bytes -= self._recent.popleft().size
            return image

    def _process(self, text: str, encoded: Sequence[str]) -> dict[str, Tensor]:
        pictures = [decode_image(each) for each in encoded]
        try:
            with self._lock:
                inputs = self.processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
        except (ValueError, TypeError) as error:
            raise ConfigError(f"the model's processor refuses them: {error}") from None
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def _load_processor(folder: str, config: Any) -> Any:
    import transformers

    with needs("vision"):
        import PIL  # noqa: F401 - without it, transformers would raise a ValueError

        try:
            return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        except ImportError:  # the part for videos needs torchvision, and realsys never uses that part
            kind: Any = transformers.PROCESSOR_MAPPING[type(config)]

        class WithoutVideos(kind):
            def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
                return None if name == "video_processor" else super().check_argument_for_proper_class(name, argument)

        return WithoutVideos.from_pretrained(folder, trust_remote_code=False, video_processor="unused")


def _check_count(encoded: Sequence[str]) -> None:
    if len(encoded) > MAX_IMAGES:
        raise ConfigError(f"a prompt may have {MAX_IMAGES} images, not {len(encoded)}")


def decode_image(encoded: str) -> Any:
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
