"""Reading an image in any form that data has, and placing it in a conversation."""

import base64
import binascii
import io
import os
import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from minirl import files
from minirl.errors import InputError, first_line
from minirl.images import BASE64_IMAGE, MARK, WRITTEN

Message = dict[str, Any]

MAX_PIXELS = 2**27  # a little above the largest photos that phones take
MAX_BYTES = 2**28
# Pillow reads others too, and some of them by starting another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_THUMBNAIL = 160, 160


@dataclass(frozen=True)
class Picture:
    """An image that has proved readable. Its pixels are decoded only when they are needed."""

    digest: str  # of its file's bytes
    size: tuple[int, int] = field(compare=False)  # the width and the height, once it is upright
    path: str | None = field(default=None, compare=False)
    data: bytes | None = field(default=None, compare=False, repr=False)  # where it has no file

    def __str__(self) -> str:
        return self.digest

    def __deepcopy__(self, memo: dict) -> "Picture":
        return self

    def to_pil(self) -> Image.Image:
        data = _read_file(Path(str(self.path))) if self.data is None else self.data
        if files.digest(data) != self.digest:
            raise InputError(f"the image {self.path} has changed since the run read it")
        return _decoded(data)

    def logged(self) -> dict[str, str | None]:
        return {"path": self.path, "thumbnail": self._thumbnail}

    @cached_property
    def _thumbnail(self) -> str:
        image = self.to_pil()
        image.thumbnail(_THUMBNAIL)
        return f"data:image/jpeg;base64,{base64.b64encode(_encoded(image, 'JPEG')).decode()}"

    def stored(self) -> "Picture":
        """Return the picture with a file, which is made in the cache if it has none."""
        if self.data is None:
            return self
        path = files.cache_dir("images") / self.digest
        if not path.is_file() or path.stat().st_size != len(self.data):
            aside = path.with_suffix(f".{os.getpid()}")
            aside.write_bytes(self.data)
            aside.replace(path)
        return Picture(self.digest, self.size, str(path))


# Reading


def read(given: Any, folder: Path | None) -> Picture:
    """Return the picture that is given as a path, bytes, a `data:` URL, an array or a PIL image.

    A path is relative to `folder`, or else to the working directory. With None, no file is read.
    """
    if isinstance(given, Picture):
        return given
    given = _unwrapped(given)
    path = None
    if isinstance(given, str | os.PathLike) and not str(given).startswith("data:"):
        path = _located(str(given), folder)
    data = _read_file(path) if path else to_bytes(given)
    try:
        size = _decoded(data).size
    except InputError as error:
        raise InputError(f"the image {path} {error}" if path else f"an image {error}") from error
    digest = files.digest(data)
    return Picture(digest, size, str(path)) if path else Picture(digest, size, data=data)


def _unwrapped(given: Any) -> Any:
    """Return the image in one of the objects that `datasets`, OpenAI and Anthropic put around it."""
    match given:
        case {"bytes": bytes() | str() as data} if data:
            return _unwrapped(data)
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
        case {"path": str(place)} | {"url": str(place)}:
            return place
        case str() if re.match(BASE64_IMAGE, given):
            return f"data:;base64,{given}"
    return given


def to_bytes(given: Any) -> bytes:
    """Return the contents of a file that holds an image which is given in memory."""
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if isinstance(given, str):
        try:
            return base64.b64decode(given.partition(";base64,")[2])
        except (binascii.Error, ValueError) as error:
            raise InputError(f"an image's `data:` URL is not valid base64: {error}") from error
    if isinstance(given, np.ndarray):
        given = Image.fromarray(given)
    if not isinstance(given, Image.Image):
        raise InputError(f"an image must be a path, bytes, a `data:` URL or a PIL image, not {given!r:.60}")
    return _encoded(_upright_rgb(given), "PNG")


def _located(name: str, folder: Path | None) -> Path:
    if re.match(r"(?!file:)\w{2,}://", name):
        raise InputError(f"minirl fetches no image from a URL, such as {name:.100}. Give a file, or a `data:` URL")
    if folder is None:
        raise InputError(f"an image must be a `data:` URL here, not {name!r:.100}")
    name = os.path.expanduser(name.strip().removeprefix("file://"))  # noqa: PTH111 - which never raises
    places = [folder / name, folder / name.replace("\\", "/"), Path(name)]
    found = next(filter(os.path.isfile, places), None)
    if found is None:
        raise InputError(f"there is no image {places[0]!s:.300}")
    return found.absolute()


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"the image {path} has more than {MAX_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"the image {path} cannot be read: {error.strerror}") from error


def _decoded(data: bytes) -> Image.Image:
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    too_large = f"has more than {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            return _upright_rgb(image)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"is damaged, or is none of {', '.join(formats)}") from error
    except Exception as error:  # each decoder fails in its own ways
        raise InputError(f"is damaged: {first_line(error)}") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image as a viewer shows it: turned as its EXIF says, on white, in 8 bits."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip all but the darkest shades
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535
        if not image.mode.startswith("I;16"):  # these modes have no range of their own
            white = next((limit for limit in (1, 255, 65535) if values.max() <= limit), values.max())
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # a file's comments must not reach a thumbnail
    return image


def _encoded(image: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


# Placing


def placed(conversation: list[Message], given: list[Any], folder: Path | None) -> list[Message]:
    """Return a conversation in which each image is a `Picture`, at a mark in its message.

    `given` are the images of a row's column. Their places are the image parts that have no image of
    their own, or else the `<image>` marks, or else the start of the first user turn.
    """
    conversation = [_with_own_images_marked(message) for message in conversation]
    asking = [message for message in conversation if message["role"] != "assistant"]
    if given and not _open_places(conversation):
        for message in asking:
            if "images" not in message:
                message["images"] = [None] * message["content"].count(WRITTEN)
                message["content"] = message["content"].replace(WRITTEN, MARK)
    if given and not _open_places(conversation):
        first = next((message for message in asking if message["role"] == "user"), None)
        if first is None:
            raise InputError("the row has an image, and no user turn to put it in")
        first["content"] = MARK * len(given) + first["content"]
        first["images"] = [None] * len(given) + first["images"]
    places = _open_places(conversation)
    if places != len(given):
        raise InputError(f"there are places for {places} images, and {len(given)} are given")

    remaining = iter(given)
    for message in conversation:
        images = message.pop("images", None)
        if not images:
            continue
        if message["role"] == "assistant":
            raise InputError("an assistant's turn has an image, and a model can only read images")
        if message["content"].count(MARK) != len(images):
            raise InputError(f"a turn has {len(images)} images, and places for {message['content'].count(MARK)}")
        message["images"] = [read(next(remaining) if each is None else each, folder) for each in images]
    return conversation


def _open_places(conversation: list[Message]) -> int:
    """Return how many marks have no image yet, which is None among their message's `images`."""
    return sum(each is None for message in conversation for each in message.get("images", ()))


def _with_own_images_marked(message: Message) -> Message:
    """Return a copy of a message, whose own `images` stand at its `<image>`s or else before its text."""
    own = message.get("images")
    text = message["content"]
    if not own:
        return {key: value for key, value in message.items() if key != "images"}
    own = own if isinstance(own, list) else [own]
    if MARK not in text:
        text = text.replace(WRITTEN, MARK) if WRITTEN in text else MARK * len(own) + text
    return message | {"content": text, "images": own}
