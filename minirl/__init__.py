"""Align language models on one device."""

import importlib
from typing import TYPE_CHECKING, Any

from minirl.core.errors import InputError, MinirlError

if TYPE_CHECKING:
    from minirl import ops
    from minirl.sampling.standalone import generate
    from minirl.training.evaluation import evaluate
    from minirl.training.launch import run

__version__ = "0.2.0"
__all__ = ["InputError", "MinirlError", "evaluate", "generate", "ops", "run"]


def __getattr__(name: str) -> Any:
    """torch and transformers take seconds to import, which `minirl --help` should not wait for."""
    if name == "ops":
        return importlib.import_module("minirl.ops")
    if home := {"run": "training.launch", "evaluate": "training.evaluation", "generate": "sampling.standalone"}.get(
        name
    ):
        return getattr(importlib.import_module(f"minirl.{home}"), name)
    raise AttributeError(f"module 'minirl' has no attribute {name!r}")
