"""How an image travels through code that otherwise knows only text and token ids.

In a message, a mark in the `content` stands for each of the message's `images`. Among token ids, the
first of an image's placeholders is an `ImageToken`. So whatever compares, slices or joins tokens
keeps images apart and in their places, and needs to know nothing of them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

MARK = "\ufdd2"  # a Unicode noncharacter
WRITTEN = "<image>"  # the mark, as people write it

BASE64_IMAGE = "iVBORw0|/9j/|R0lGOD|UklGR"  # how a PNG, a JPEG, a GIF and a WebP begin in base64

Picture = Any  # `vision.pictures.Picture`, which a run on text does not import
Grid = tuple[int, int]


class ImageToken(int):
    """A placeholder's id that also names its picture, and so differs from that of another picture.

    `grid` has the rows and columns of the image's tokens, in a model whose positions follow them.

    It equals the plain id, so code that looks for that finds it. Ids that have been through a tensor
    have lost their pictures, so derive rows from each other as lists.
    """

    picture: Picture
    grid: Grid | None

    def __new__(cls, id: int, picture: Picture, grid: Grid | None) -> "ImageToken":
        token = super().__new__(cls, id)
        token.picture = picture
        token.grid = grid
        return token

    def __reduce__(self) -> tuple[type, tuple]:
        return ImageToken, (int(self), self.picture, self.grid)

    def __repr__(self) -> str:
        return f"<{int(self)} of {self.picture}>"

    def __eq__(self, other: object) -> bool:
        return self.picture == other.picture if isinstance(other, ImageToken) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return str(self.picture) < str(other.picture) if isinstance(other, ImageToken) else int(self) < other

    __hash__ = int.__hash__

    @property
    def shift(self) -> int:
        """How many fewer positions the image takes than it has tokens."""
        return 0 if self.grid is None else self.grid[0] * self.grid[1] - max(self.grid)


def image_tokens(tokens: Sequence[int]) -> list[tuple[int, ImageToken]]:
    """Return the token at which each image begins, with its place."""
    if ImageToken not in map(type, tokens):  # which is much quicker than the loop
        return []
    return [(place, token) for place, token in enumerate(tokens) if isinstance(token, ImageToken)]


def total_shift(tokens: Sequence[int]) -> int:
    return sum(token.shift for _, token in image_tokens(tokens))


def has_images(message: Any) -> bool:
    return isinstance(message, dict) and "images" in message and MARK in str(message.get("content"))


def pictures_of(messages: Iterable[Any]) -> list[Picture]:
    """Return a conversation's pictures in order. Plain text has none."""
    if isinstance(messages, str):
        return []
    return [picture for message in messages if has_images(message) for picture in message["images"]]


def in_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a message's content as a list of parts, in which an image is a bare placeholder."""
    if not has_images(message):
        return [{"type": "text", "text": message["content"]}]
    parts = []
    for text in message["content"].split(MARK):
        if text:
            parts.append({"type": "text", "text": text})
        parts.append({"type": "image"})
    return parts[:-1]


def for_user_code(value: Any, decoded: dict[Picture, Any]) -> Any:
    """Return a value with its pictures as PIL images, which in messages are parts, as TRL has them.

    `decoded` has those of one call, in which a picture is decoded once however often it occurs.
    """
    if hasattr(value, "to_pil"):
        if value not in decoded:
            decoded[value] = value.to_pil()
        return decoded[value]
    if isinstance(value, list):
        return [for_user_code(item, decoded) for item in value]
    if not has_images(value):
        return value
    images = iter(for_user_code(value["images"], decoded))
    parts = [part | {"image": next(images)} if part["type"] == "image" else part for part in in_parts(value)]
    return {key: item for key, item in value.items() if key != "images"} | {"content": parts}


def for_logs(value: Any) -> Any:
    """Return a value as JSON can hold it, with each picture's path and thumbnail."""
    if hasattr(value, "to_pil"):
        return value.logged()
    if isinstance(value, list):
        return [for_logs(item) for item in value]
    if not has_images(value):
        return value
    return value | {"content": value["content"].replace(MARK, WRITTEN), "images": for_logs(value["images"])}
