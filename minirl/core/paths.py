"""Where the shipped configs and recipes are, and the cache."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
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
