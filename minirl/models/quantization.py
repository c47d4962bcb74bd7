"""Weights in few bits: those that `model.quantize` makes, and checkpoints that come quantised."""

import importlib.util
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from minirl.errors import InputError

FOUR_BITS = "bitsandbytes"
INT8 = "LLM.int8"
# These are dequantised as they are loaded. The first two have no backward pass, and under LLM.int8
# a row's result depends on the other rows of its batch.
DEQUANTIZED_ON_LOAD = "mxfp4", "fp8", INT8


def method(config: Any) -> str | None:
    """Return how the checkpoint of `config` was quantised, or None if it was not."""
    saved = getattr(config, "quantization_config", None)
    if not saved:
        saved = getattr(config.get_text_config(), "quantization_config", None)
    if not saved:
        return None
    if not isinstance(saved, dict):
        saved = saved.to_dict()
    if saved.get("load_in_8bit"):
        return INT8
    name = saved.get("quant_method", FOUR_BITS)
    return str(getattr(name, "value", name))  # a string or an enum


def loading_options(config: Any, dtype: torch.dtype, *, nf4: bool) -> dict[str, Any]:
    """Return the options of `from_pretrained` that unpack the checkpoint, or pack it to NF4."""
    import transformers

    saved = method(config)
    if saved == "mxfp4":
        return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    if saved == "fp8":
        return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    if nf4:
        require_bitsandbytes("model.quantize")
    elif saved in (FOUR_BITS, INT8):
        require_bitsandbytes("a model that bitsandbytes has quantised")
    if saved or not nf4:
        return {}
    to_nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": to_nf4}


def prepare(model: Any, dtype: torch.dtype, saved: str | None) -> None:
    """Make a loaded model one that gradients pass through. `saved` is its checkpoint's `method`."""
    if saved == INT8:
        model.dequantize(dtype)
    if saved in DEQUANTIZED_ON_LOAD:
        _forget_unpacking(model)
        # transformers 5.17 unpacks MXFP4 to bf16, whatever it is asked for.
        for weight in model.parameters():
            if weight.is_floating_point() and weight.element_size() < dtype.itemsize:
                weight.data = weight.data.to(dtype)
    for module in model.modules():
        # In eval() mode on such a CPU, bitsandbytes would repack its weights for a kernel that has
        # no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        # A checkpoint names the precision of whoever saved it.
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype = dtype


def scales(model: Any) -> Iterator[Tensor]:
    """Yield the tensors that bitsandbytes keeps beside its weights."""
    for weight in model.parameters():
        state = getattr(weight, "quant_state", None)
        nested = getattr(state, "state2", None)  # the scales may be quantised in turn
        for holder in filter(None, [state, nested]):
            for value in vars(holder).values():
                if isinstance(value, Tensor):
                    yield value


def dequantized(model: Any, dtype: torch.dtype) -> Any:
    """Return the model with plain weights, into which adapters can be merged."""
    if method(model.config) == FOUR_BITS:
        model = model.dequantize(dtype).eval()
        _forget_unpacking(model)
    return model


def _forget_unpacking(model: Any) -> None:
    """Keep transformers 5.17 from saving a model through the reverse of what dequantised it."""
    vars(model).pop("_weight_conversions", None)


def import_bitsandbytes() -> Any:
    """Return bitsandbytes, or None if it is not installed. Call this before importing peft.

    On some CPUs, importing bitsandbytes asks the hub for an inference kernel, and peft imports it.
    minirl never runs that kernel and fetches nothing unbidden, so a stub answers the request.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return None

    def get_kernel(*args: Any, **kwargs: Any) -> SimpleNamespace:
        return SimpleNamespace(gemm_4bit_forward=None)

    stub: Any = SimpleNamespace(get_kernel=get_kernel)
    real = sys.modules.get("kernels")
    sys.modules["kernels"] = stub
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if real is not None:
            sys.modules["kernels"] = real


def require_bitsandbytes(key: str) -> Any:
    """Return bitsandbytes, or raise an error which says that `key` needs it."""
    module = import_bitsandbytes()
    if module is None:
        raise InputError(f"{key} needs bitsandbytes: pip install bitsandbytes")
    return module
