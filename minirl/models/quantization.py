"""Weights in few bits: those that `model.quantize` makes, and checkpoints that come so."""

import importlib.util
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from minirl.errors import InputError

FOUR_BITS, INT8 = "bitsandbytes", "LLM.int8"
# Dequantised as they are loaded. Two have no backward, and under LLM.int8 a row's result depends on its batch.
EXPANDED = "mxfp4", "fp8", INT8


def method(config: Any) -> str | None:
    """How a checkpoint was quantised, if it was."""
    saved = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not saved:
        return None
    saved = saved if isinstance(saved, dict) else saved.to_dict()
    name = saved.get("quant_method", FOUR_BITS)
    return INT8 if saved.get("load_in_8bit") else str(getattr(name, "value", name))


def loading_options(config: Any, dtype: torch.dtype, *, nf4: bool) -> dict[str, Any]:
    import transformers

    if (saved := method(config)) in ("mxfp4", "fp8"):
        kind = transformers.Mxfp4Config if saved == "mxfp4" else transformers.FineGrainedFP8Config
        return {"quantization_config": kind(dequantize=True)}
    if nf4 or saved in (FOUR_BITS, INT8):
        require_bitsandbytes("model.quantize" if nf4 else "a model that bitsandbytes has quantised")
    if not nf4 or saved:
        return {}
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    return {"quantization_config": transformers.BitsAndBytesConfig(**options)}


def prepare(model: Any, dtype: torch.dtype, saved: str | None) -> None:
    """Make a loaded model one that gradients pass through. `saved` is its checkpoint's `method`."""
    if saved == INT8:
        model.dequantize(dtype)
    if saved in EXPANDED:
        for weight in _as_plain(model).parameters():  # transformers 5.17 unpacks MXFP4 to bf16, whatever is asked for
            if weight.is_floating_point() and weight.element_size() < dtype.itemsize:
                weight.data = weight.data.to(dtype)
    for module in model.modules():
        # In eval() mode on such a CPU, bitsandbytes would repack its weights for a kernel that has no backward.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if type(module).__name__ == "Linear4bit":  # a checkpoint names the precision of whoever saved it
            module.compute_dtype = dtype


def scales(model: Any) -> Iterator[Tensor]:
    """The tensors that bitsandbytes keeps beside its weights."""
    for weight in model.parameters():
        state = getattr(weight, "quant_state", None)
        for holder in filter(None, [state, getattr(state, "state2", None)]):
            yield from (value for value in vars(holder).values() if isinstance(value, Tensor))


def dequantized(model: Any, dtype: torch.dtype) -> Any:
    """With plain weights, into which adapters can be merged."""
    return _as_plain(model.dequantize(dtype).eval()) if method(model.config) == FOUR_BITS else model


def _as_plain(model: Any) -> Any:
    """transformers 5.17 would save a dequantised model through the reverse of the steps that unpacked it."""
    vars(model).pop("_weight_conversions", None)
    return model


def import_bitsandbytes() -> Any:
    """The module, or None if it is not installed. Call this before importing peft, which imports it too.

    On some CPUs its import asks the hub for an inference kernel. minirl never runs that, and asks for nothing unbidden.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return None
    real = sys.modules.get("kernels")
    sys.modules["kernels"] = SimpleNamespace(get_kernel=lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None))  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if real is not None:
            sys.modules["kernels"] = real


def require_bitsandbytes(key: str) -> Any:
    if (module := import_bitsandbytes()) is None:
        raise InputError(f"{key} needs bitsandbytes: pip install bitsandbytes")
    return module
