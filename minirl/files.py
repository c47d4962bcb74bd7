"""Where minirl's own files are, and how to write files that a crash cannot leave half done.

A file or folder is written under a hidden name, flushed to the disk, and then renamed, which is
atomic. A sealed folder also has a manifest of its files' checksums, by which later damage is found.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from minirl import console
from minirl.errors import first_line

PACKAGE = Path(__file__).parent
CONFIGS = PACKAGE / "configs"
BUNDLED = "bundled:"  # the prefix of a data file that is shipped with the configs
RUN_FILE = "run.json"  # marks a folder as a run's
MANIFEST = "manifest.json"  # holds the checksums of a sealed folder


# Where things are


def shipped_recipes() -> list[str]:
    """Return the names of the shipped recipes."""
    return sorted(path.stem for path in PACKAGE.glob("recipes/[!_]*.py"))


def shipped_configs() -> dict[str, Path]:
    """Return the files of the shipped configs, by their names of the form `RECIPE/NAME`."""
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(CONFIGS.glob("*/*.yaml"))}


def shipped_config(name: str) -> Path | None:
    """Return the file of the shipped config `name`, which may end in `.yaml`, or None."""
    return shipped_configs().get(name.removesuffix(".yaml"))


def locate(path: str) -> str:
    """Return a data path as the file system knows it, with `bundled:NAME` and `~` expanded."""
    if path.startswith(BUNDLED):
        return str(CONFIGS / "data" / path.removeprefix(BUNDLED))
    return os.path.expanduser(path)  # noqa: PTH111 - a Path would also rewrite URLs and hub names


def run_of(path: Path) -> Path | None:
    """Return the run that a model's folder belongs to, as its final model or as a checkpoint's."""
    for folder in path.resolve().parents[:3]:  # as far as RUN is from RUN/checkpoints/STEP/MODEL
        if (folder / RUN_FILE).is_file():
            return folder
    return None


def cache_dir(name: str) -> Path:
    """Return a folder for results that can be computed again. It is safe to delete between runs."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("MINIRL_CACHE") or user_cache / "minirl")
    folder = root.expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


# Writing and removing, all or nothing


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Write a file atomically. The text may come in pieces, which are never held together."""
    pieces = [text] if isinstance(text, str) else text
    partial = _hidden(path, "partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(pieces)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value` as JSON, atomically."""
    write_text(path, json.dumps(value, indent=1) + "\n")


@contextlib.contextmanager
def write_folder(path: Path, retire: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yield a folder to fill, which takes the place of `path` once it is complete and on the disk.

    What was at `path` is removed, unless `retire` is given to move it away.
    """
    retire = retire or remove_folder
    partial = _hidden(path, "partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        settle(partial)
        retire(path)
        partial.rename(path)
        sync(path.parent)  # the new name is an entry of the parent
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy_folder(source: Path, destination: Path) -> None:
    """Copy the files without their permissions, so that a read-only folder's copy is writable."""
    for path in source.rglob("*"):
        if path.is_file():
            copy = destination / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def remove_folder(path: Path) -> None:
    """Remove a folder if it exists. It is renamed first, so that half of it never has its name."""
    if path.exists():
        removed = _hidden(path, "removed")
        shutil.rmtree(removed, ignore_errors=True)
        path.rename(removed)
        shutil.rmtree(removed)


def remove_leftovers(folder: Path) -> None:
    """Remove what a process left in `folder` when it was killed in one of the functions above."""
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.removed")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def settle(path: Path) -> None:
    """Flush a folder and all in it to the disk, with the permissions that the umask gives.

    safetensors makes its files private. The umask cannot be read without setting it, so a file gets
    the permissions of its folder, less those to execute.
    """
    for item in path.rglob("*"):
        if item.is_file():
            mode = item.parent.stat().st_mode & 0o666
            missing = mode & ~item.stat().st_mode
            if missing:
                item.chmod(mode)
        sync(item)
    sync(path)


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, to the disk."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden(path: Path, state: str) -> Path:
    """Return the name that `path` has while it is being written or removed."""
    return path.with_name(f".{path.name}.{state}")


# Checksums, and folders that are sealed with them


class Damaged(Exception):
    """A sealed folder is not as it was written."""


def digest(data: bytes) -> str:
    """Return a fast hash of `data` in hex. It finds changes, and is no defence against forgery."""
    return xxhash.xxh3_128_hexdigest(data)


def digest_file(path: Path) -> str:
    """Return the `digest` of a file, which is read in pieces."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    """Return the digest of each file under `folder`, by its relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest_file(path) for path in paths}


@contextlib.contextmanager
def write_sealed(path: Path) -> Iterator[Path]:
    """Yield a folder to fill as `write_folder` does, and add the manifest that `verify` reads."""
    with write_folder(path) as folder:
        yield folder
        manifest = json.dumps(checksums(folder), indent=1)
        (folder / MANIFEST).write_text(manifest)


def verify(folder: Path) -> None:
    """Raise `Damaged` unless each file of a sealed folder is as it was written."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        for name, checksum in manifest.items():
            if digest_file(folder / name) != checksum:
                raise Damaged(f"{name} has changed or is cut short")
    except (FileNotFoundError, ValueError, AttributeError) as error:
        # A file is missing, or the manifest is no JSON, or it is JSON and no mapping.
        raise Damaged(first_line(error)) from error


def is_cached(folder: Path) -> bool:
    """Return whether a sealed folder of the cache is there and whole. A damaged one is removed."""
    try:
        verify(folder)
    except Damaged as error:
        if folder.exists():
            console.warn(f"the cache entry {folder} is damaged ({error}), and is being computed again")
            remove_folder(folder)
        return False
    return True
