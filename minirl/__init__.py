"""Align language models on one device."""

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
    """torch and transformers take seconds to import, which `minirl --help` should not wait for."""
    if name == "ops":
        return importlib.import_module("minirl.ops")
    if home := {"run": "api.run", "evaluate": "api.evaluate", "generate": "api.generate"}.get(name):
        return getattr(importlib.import_module(f"minirl.{home}"), name)
    raise AttributeError(f"module 'minirl' has no attribute {name!r}")
