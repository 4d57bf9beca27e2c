"""Finding a row's images, and placing them in its prompt. No URL is ever fetched."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any, Literal

from realsys.chat.messages import Message
from realsys.data.rows import BadRow, Row
from realsys.data.templates import IMAGE_PARTS, parts_of
from realsys.errors import needs
from realsys.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_PIXELS, MIB

ImageFile = bytes | str  # a file's bytes, or its absolute path

MARK = "<image>"
_CONTAINER = re.compile(r"\w[\w.-]*(:\d+)?(/[\w.-]+)*(:[\w.-]+|@sha256:\w+)")  # a name, with a tag or a digest


def column_images(row: Row, image_key: str | Literal[False] | None) -> list[Any]:
    if image_key is False:
        return []
    for column in [image_key] if image_key else ["images", "image"]:
        if (value := row.get(column)) and (image_key or not _names_container(value)):
            return value if isinstance(value, list) else [value]
    return []


def _names_container(value: Any) -> bool:
    """Tasks for coding agents often have a column called `image`, with a value such as python:3.11-slim."""
    return isinstance(value, str) and bool(_CONTAINER.fullmatch(value)) and not looks_like_image(value)


def looks_like_image(value: Any) -> bool:
    """Whether a value is meant as a picture. A column called `image` may also name a container's image, say."""
    if isinstance(value, str):
        return bool(re.search(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)($|\?)", value, re.IGNORECASE))
    return isinstance(value, bytes) or (isinstance(value, dict) and bool(value.keys() & {"bytes", "path", "image"}))


def place_images(
    messages: list[Message], row: Row, image_key: str | Literal[False] | None, folder: str
) -> tuple[list[Message], list[ImageFile]]:
    """Returns the messages as parts, with `{"type": "image"}` for each image, and the images in the same order."""
    given, contents = column_images(row, image_key), list(map(parts_of, messages))
    split = (lambda part: [part]) if image_key is False else _split  # with no column, a mark is only text
    contents = [[each for part in content for each in split(part)] for content in contents]
    places = [part for content in contents for part in content if part["type"] in IMAGE_PARTS]
    values = [next(filter(None, map(part.get, ("image", "image_url", "path", "url"))), None) for part in places]
    if given and not places:
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        contents[first][:0] = [{"type": "image"}] * len(given)
        values = given
    elif values.count(None) == len(given):
        remaining = iter(given)
        values = [value or next(remaining) for value in values]
    else:
        hint = "data.image_key" if given else f"name their column in data.image_key, or set it false if {MARK} is text"
        raise BadRow(f"has {len(given)} images for the {values.count(None)} that its prompt marks ({hint})")
    placed = [
        message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in content]}
        for message, content in zip(messages, contents, strict=True)
    ]
    return placed, [_locate(value, folder) for value in values]


def encoded(picture: ImageFile) -> str:
    return base64.b64encode(_read(picture)).decode()


def shape(picture: ImageFile) -> tuple[Any, ...]:
    """The image's size and orientation, which decide its token count. Only the file's header is decoded."""
    from realsys.models.vision import FORMATS

    with needs("vision"):
        from PIL import ExifTags, Image
    named = f"an image, {picture}," if isinstance(picture, str) else "an image"
    try:
        with Image.open(io.BytesIO(_read(picture)), formats=FORMATS) as image:
            if image.width * image.height <= MAX_PIXELS:
                return image.size, image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    except Image.DecompressionBombError:
        pass
    except (OSError, SyntaxError):
        raise BadRow(f"has {named} that is none of {', '.join(FORMATS)}") from None
    raise BadRow(f"has {named} of over {MAX_PIXELS:,} pixels")


def check_prompt(pictures: list[ImageFile]) -> None:
    """Raises BadRow if the images exceed the limits of one request."""
    for picture in pictures[:MAX_IMAGES]:
        shape(picture)
    sizes = [len(each) if isinstance(each, bytes) else os.path.getsize(each) for each in pictures[:MAX_IMAGES]]
    if problem := excess(len(pictures), sum(sizes)):
        raise BadRow(problem)


def excess(count: int, size: int) -> str | None:
    """Which limit of one request `count` images with files of `size` bytes exceed, if any."""
    if count > MAX_IMAGES:
        return f"has {count} images, and a prompt may have {MAX_IMAGES}"
    if size > MAX_IMAGE_BYTES:
        most = f"a prompt may have {MAX_IMAGE_BYTES // MIB} MiB"
        return f"has {size / MIB:.1f} MiB of images, and {most}; scale them down, or save them as JPEG"
    return None


def _split(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces = filter(None, re.split(f"({MARK})", part["text"]))
    return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def _locate(value: Any, folder: str) -> ImageFile:
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, ("bytes", "path", "image", "url"))), None)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadRow(f"has an image that should be a path, bytes or a data: URL, not {value!r:.60}")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except ValueError:
            raise BadRow("has an image whose data: URL is not base64") from None
    if re.match(r"\w+://", path := value.removeprefix("file://")):
        raise BadRow(f"has an image at {value:.80}, and no URL is fetched; download it, and give its path")
    return os.path.join(folder, os.path.expanduser(path))


def _read(picture: ImageFile) -> bytes:
    try:
        if (len(picture) if isinstance(picture, bytes) else os.path.getsize(picture)) <= MAX_IMAGE_BYTES:
            return picture if isinstance(picture, bytes) else Path(picture).read_bytes()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise BadRow(f"has an image, {picture!s:.200}, that can't be read: {reason}") from None
    named = f", {picture}," if isinstance(picture, str) else ""
    raise BadRow(f"has an image{named} of over {MAX_IMAGE_BYTES // MIB} MiB; scale it down, or save it as JPEG")
