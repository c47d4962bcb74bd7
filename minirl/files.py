"""Writing so that a kill at any moment leaves the old contents or the new, and telling contents apart."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_file(path: Path) -> str:
    running = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            running.update(block)
    return running.hexdigest()


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.write_text(text, "utf-8", errors="backslashreplace")
        sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


@contextlib.contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` once it is complete and on the disk."""
    aside = path.with_name(f".{path.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        yield aside
        for item in [*aside.rglob("*"), aside]:
            sync(item)
        remove_folder(path)
        aside.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames it first, so that half a folder is never left under its name."""
    if path.exists():
        aside = path.with_name(f".{path.name}.removed")
        shutil.rmtree(aside, ignore_errors=True)
        shutil.rmtree(path.rename(aside))


def remove_leftovers(folder: Path) -> None:
    """What the functions above left in `folder` when they were killed."""
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.removed")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
