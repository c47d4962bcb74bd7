"""Atomic writes, and folders that are sealed with their files' checksums."""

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
BUNDLED = "bundled:"
RUN_FILE = "run.json"  # marks a folder as a run's


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in PACKAGE.glob("recipes/[!_]*.py"))


def shipped_configs() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(CONFIGS.glob("*/*.yaml"))}


def shipped_config(name: str) -> Path | None:
    return shipped_configs().get(name.removesuffix(".yaml"))


def locate(path: str) -> str:
    """A data path as the file system knows it: `bundled:NAME` and `~` are expanded."""
    if path.startswith(BUNDLED):
        return str(CONFIGS / "data" / path.removeprefix(BUNDLED))
    return os.path.expanduser(path)  # noqa: PTH111 - a Path would also rewrite URLs and hub names


def run_of(path: Path) -> Path | None:
    """Return the run that a model's folder belongs to, as its final model or as a checkpoint's."""
    return next((folder for folder in path.resolve().parents[:3] if (folder / RUN_FILE).is_file()), None)


def cache_dir(name: str) -> Path:
    """A folder for results that can be computed again. It is safe to delete between runs."""
    root = os.environ.get("MINIRL_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "minirl"
    folder = Path(root).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


MANIFEST = "manifest.json"


class Damaged(Exception):
    """A sealed folder is not as it was written."""


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def settle(path: Path) -> None:
    """Put it on the disk, with the permissions that the umask gives. safetensors makes its files private."""
    for item in [*path.rglob("*"), path]:
        if item.is_file() and item != path and (mode := item.parent.stat().st_mode & 0o666) & ~item.stat().st_mode:
            item.chmod(mode)
        sync(item)


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """All or nothing. The text may come in pieces, which are never held together."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        with aside.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([text] if isinstance(text, str) else text)
        sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


@contextlib.contextmanager
def write_folder(path: Path, retire: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` once it is complete and on the disk.

    What was at `path` is removed, unless `retire` moves it away.
    """
    aside = path.with_name(f".{path.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        yield aside
        settle(aside)
        (retire or remove_folder)(path)
        aside.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


@contextlib.contextmanager
def write_sealed(path: Path) -> Iterator[Path]:
    """`write_folder`, with a manifest for `verify`."""
    with write_folder(path) as folder:
        yield folder
        (folder / MANIFEST).write_text(json.dumps(checksums(folder), indent=1))


def copy_folder(source: Path, destination: Path) -> None:
    """Copy the files, and not their permissions: the copy of a read-only folder has to be written to."""
    for path in filter(Path.is_file, source.rglob("*")):
        (copy := destination / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def checksums(folder: Path) -> dict[str, str]:
    written = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest_file(path) for path in written}


def verify(folder: Path) -> None:
    try:
        for name, checksum in json.loads((folder / MANIFEST).read_bytes()).items():
            if digest_file(folder / name) != checksum:
                raise Damaged(f"{name} has changed or is cut short")
    except (FileNotFoundError, ValueError, AttributeError) as error:
        raise Damaged(first_line(error)) from error


def is_cached(folder: Path) -> bool:
    """Whether a sealed folder of the cache is there and whole. A damaged one is removed, to be computed again."""
    try:
        verify(folder)
    except Damaged as error:
        if folder.exists():
            console.warn(f"the cache entry {folder} is damaged ({error}), and is being computed again")
            remove_folder(folder)
        return False
    return True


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
