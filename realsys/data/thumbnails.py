"""Small copies of an episode's images, which a run saves with its answers so that the report can show them."""

import base64
import hashlib
import io
import re
from collections.abc import Sequence
from typing import Any

from realsys.errors import ConfigError

MAX_EDGE = 320  # in pixels
MAX_PER_GROUP = 64
_PREFIX = "data:image/jpeg;base64,"
_THUMBNAIL = re.compile(re.escape(_PREFIX) + "[A-Za-z0-9+/=]{1,200000}")


class Thumbnails:
    """Makes the thumbnails of one group. Each is saved once, on the first line that has its image."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._unsaved: dict[str, str] = {}

    def digests(self, images: Sequence[str]) -> list[str]:
        """Identify `images`, which are in base64, and make the thumbnails of the new ones."""
        for image in images:
            if image not in self._digests:
                digest = self._digests[image] = hashlib.sha256(image.encode(errors="replace")).hexdigest()[:16]
                if len(self._digests) <= MAX_PER_GROUP and (small := _thumbnail(image)):
                    self._unsaved[digest] = small
        return [self._digests[image] for image in images]

    def fields(self, images: Sequence[str]) -> dict[str, Any]:
        """What a line with `images` gains: their digests, and all thumbnails that no earlier line has."""
        fields = {"image_digests": self.digests(images), "thumbnails": self._unsaved}
        self._unsaved = {}
        return {name: value for name, value in fields.items() if value}


def is_thumbnail(value: Any) -> bool:
    """Whether a value from a run's file is a small inline JPEG, and so safe to put on a page."""
    return isinstance(value, str) and bool(_THUMBNAIL.fullmatch(value))


def _thumbnail(image: str) -> str | None:
    """None if the image can't be read, which must not stop a run: a workflow may never have shown it to the model."""
    from realsys.models.vision import decode_image  # late, since it imports torch

    try:
        picture = decode_image(image)
    except (ConfigError, ImportError):
        return None
    picture.thumbnail((MAX_EDGE, MAX_EDGE))
    picture.info.clear()  # Pillow would copy the original's comment, which can be large
    picture.save(file := io.BytesIO(), "JPEG", quality=70)
    return _PREFIX + base64.b64encode(file.getvalue()).decode()
