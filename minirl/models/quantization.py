"""Weights in few bits: those that `model.quantize` makes, and checkpoints that come quantised."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from minirl.errors import InputError
from minirl.models import families
from minirl.ops.grouped import Matrices

FOUR_BITS = "bitsandbytes"
INT8 = "LLM.int8"
MXFP4 = "mxfp4"
# These are dequantised as they are loaded. The first two have no backward pass, and under LLM.int8
# a row's result depends on the other rows of its batch.
DEQUANTIZED_ON_LOAD = MXFP4, "fp8", INT8

NF4_BLOCK = 64  # numbers that share a scale
_MXFP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # by a code's lower three bits. The fourth is the sign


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
    options = {}
    if saved == MXFP4 and nf4:  # transformers is told nothing of it, and `take_mxfp4` reads the experts
        del config.quantization_config
        options["config"] = config
        saved = None
    if saved == MXFP4:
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
    return options | {"quantization_config": to_nf4}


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


# Experts in four bits. transformers quantises only linear layers, and would leave them as they are.


def pack_experts(module: Any, name: str, weight: Tensor) -> nn.Parameter | None:
    """Return the NF4 codes of a weight that is being loaded, if it is a stack of experts."""
    if not families.is_experts(module) or name not in families.expert_stacks(module):
        return None
    functional = require_bitsandbytes("model.quantize").functional
    stack = weight.detach().mT if module.is_transposed else weight.detach()
    experts, outputs, inputs = stack.shape
    blocks = -(-inputs // NF4_BLOCK)
    codes = stack.new_empty((experts, outputs, blocks * NF4_BLOCK // 2), dtype=torch.uint8)
    scales = stack.new_empty(experts, outputs, blocks)  # each is the size of a weight, so its type holds it
    for expert, matrix in enumerate(stack):
        padded = nn.functional.pad(matrix, (0, blocks * NF4_BLOCK - inputs)).contiguous()
        packed, state = functional.quantize_4bit(padded, blocksize=NF4_BLOCK, quant_type="nf4")
        codes[expert] = packed.view(outputs, -1)
        scales[expert] = state.absmax.view(outputs, blocks)
    _note_shape(module, name, weight)
    _keep_beside(module, name, scales, torch.cartesian_prod(state.code, state.code))
    return nn.Parameter(codes, requires_grad=False)


def _note_shape(module: Any, name: str, unpacked: Tensor) -> None:
    vars(module).setdefault("unpacked", {})[name] = tuple(unpacked.shape), unpacked.dtype


def _keep_beside(module: Any, name: str, scales: Tensor, table: Tensor) -> None:
    """Give the module what its codes need. They are frozen weights, which copies of a model share."""
    setattr(module, f"{name}_scales", nn.Parameter(scales, requires_grad=False))
    setattr(module, f"{name}_table", nn.Parameter(table, requires_grad=False))


def leave_out_experts(model: Any) -> None:
    """Keep transformers from making room for the experts, which it will find no weights for."""
    for module in families.experts(model).values():
        for name in families.expert_stacks(module):
            stack = getattr(module, name)
            _note_shape(module, name, stack)
            setattr(module, name, nn.Parameter(stack.new_empty(0, 0, 0)))


def take_mxfp4(model: Any, files: list[Path]) -> set[str]:
    """Give the experts the four bits that an MXFP4 checkpoint has for them. Return their names."""
    sizes = torch.tensor(_MXFP4_SIZES, device=model.device)
    numbers = torch.cat([sizes, -sizes])
    table = torch.cartesian_prod(numbers, numbers).flip(1)  # a byte's lower half comes first
    taken = set()
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(safe_open(path, "pt")) for path in files]
        file_of = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        for path, module in families.experts(model).items():
            for name in families.expert_stacks(module):
                keys = [f"{path}.{name}_{part}" for part in ("blocks", "scales")]
                if not file_of.keys() >= set(keys):
                    continue
                codes, scales = (file_of[key].get_tensor(key).to(model.device) for key in keys)
                setattr(module, name, nn.Parameter(codes.flatten(2), requires_grad=False))
                _keep_beside(module, name, scales, table)
                taken.add(f"{path}.{name}")
    return taken


def has_packed_experts(model: Any) -> bool:
    return any("unpacked" in vars(module) for module in model.modules())


def expert_matrices(module: Any, name: str) -> Matrices:
    """Return one of the module's stacks of experts, whether it is packed or not."""
    stack = getattr(module, name)
    if stack.is_floating_point():
        stack = stack.mT if module.is_transposed else stack
        return Matrices(stack, stack.shape[2])
    shape, _ = module.unpacked[name]
    inputs = shape[1 if module.is_transposed else 2]
    return Matrices(stack, inputs, getattr(module, f"{name}_scales"), getattr(module, f"{name}_table"))


@contextlib.contextmanager
def unpacked_shapes(model: Any) -> Iterator[None]:
    """Make packed experts look as they did, without their memory, so that peft can fit adapters to them."""
    with contextlib.ExitStack() as undo:
        for module in families.experts(model).values():
            for name, (shape, dtype) in vars(module).get("unpacked", {}).items():
                codes = getattr(module, name)
                undo.callback(setattr, module, name, codes)
                setattr(module, name, nn.Parameter(codes.new_zeros((), dtype=dtype).expand(shape), False))
        yield


# The library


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
