"""Tells images, video and sound in a record from text that only looks like them."""

import re
from typing import Any

from minirl.images import BASE64_IMAGE

IMAGE_COLUMNS = ("images", "image")
KEY = re.compile(r"(image|video|audio)s?(_(url|path)s?)?")
_MEDIA_SUFFIXES = "png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|mp[34]|mov|avi|webm|wav|flac|ogg"
_MEDIA_FILE = re.compile(rf"\A((data|https?):|{BASE64_IMAGE})|\.({_MEDIA_SUFFIXES})\s*\Z", re.IGNORECASE)
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp)\Z", re.IGNORECASE)
PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)(\w*| \d+)\|?>|\[IMG\]|\\ufdd2")  # and no tag of HTML


def items_of(value: Any) -> list[Any]:
    """Return the items that are not empty, of a list or of a single value."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item]


def is_media(item: Any) -> bool:
    """Return whether an item is the data, path or address of an image, a video or a sound."""
    return not isinstance(item, str | int) or bool(_MEDIA_FILE.search(str(item)))


def unread_images(columns: dict[str, Any]) -> dict[str, bool]:
    """Return those of a row's unread columns that may hold images, each with whether it surely does."""
    found = {}
    for name, value in columns.items():
        for item in items_of(value)[:1]:
            if isinstance(item, dict) and item.keys() == {"bytes", "path"}:  # as `datasets` stores one
                found[name] = True
            elif isinstance(item, str) and (name in IMAGE_COLUMNS or _IMAGE_FILE.search(item[-8:])):
                found[name] = False
    return found
