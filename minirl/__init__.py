"""Post-train language models on one device."""

import importlib
from typing import TYPE_CHECKING, Any

from minirl.errors import InputError, MinirlError

if TYPE_CHECKING:
    from minirl import ops
    from minirl.api.evaluate import evaluate
    from minirl.api.generate import generate
    from minirl.api.run import run

__version__ = "0.2.0"
__all__ = ["InputError", "MinirlError", "evaluate", "generate", "ops", "run"]


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that `minirl --help` does not wait for torch."""
    if name == "ops":
        return importlib.import_module("minirl.ops")
    if name in ("run", "evaluate", "generate"):
        return getattr(importlib.import_module(f"minirl.api.{name}"), name)
    raise AttributeError(f"module 'minirl' has no attribute {name!r}")
