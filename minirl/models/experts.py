"""The forward pass of a mixture's experts, with their adapters and in four bits, and their load.

transformers keeps a layer's experts in stacks [experts, out, in]. peft would add every expert's
whole delta to a copy of the stack in each pass. Here the tokens are sorted by expert, and go through
the stack and through LoRA's two narrow matrices as grouped products.
"""

import copy
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl.errors import InputError
from minirl.metrics import Metrics
from minirl.models import families, quantization, selfcheck, sharding
from minirl.models.attention import Unsupported
from minirl.ops.grouped import Matrices, grouped_linear, sort_into_groups

_CHECKED_EXPERTS = 2
_SCALES = 1.0, 0.1, 1.0, 8.0, 1.0  # of the check's tokens


class _Projection(NamedTuple):
    """One of the two linear maps of all experts."""

    matrices: Matrices
    bias: Tensor | None  # [experts, out]
    lora_a: Tensor | None = None  # [experts, rank, in]
    lora_b: Tensor | None = None  # [experts, out, rank]
    scaling: float = 1.0

    def __call__(self, x: Tensor, chosen: Tensor, ends: Tensor, fused: bool) -> Tensor:
        out = grouped_linear(x, self.matrices, ends, fused=fused)
        if self.bias is not None:
            out += self.bias.to(x.dtype).index_select(0, chosen)
        if self.lora_a is not None and self.lora_b is not None:
            narrow = grouped_linear(x, Matrices(self.lora_a, x.shape[1]), ends, fused=fused) * self.scaling
            # In peft's order, an expert's entries lie far apart.
            lora_b = self.lora_b.to(x.dtype).contiguous()
            out += grouped_linear(narrow, Matrices(lora_b, narrow.shape[1]), ends, fused=fused)
        return out


def _unwrapped(module: Any) -> tuple[Any, list[_Projection]]:
    """Return the experts inside peft's wrappers, and their two projections with any adapters."""
    wrappers = {}
    while hasattr(module, "base_layer"):
        if not module.disable_adapters:
            wrappers[module.parameter_name] = module
        module = module.base_layer

    projections = []
    for name in families.expert_stacks(module):
        matrices = quantization.expert_matrices(module, name)
        projection = _Projection(matrices, getattr(module, f"{name}_bias", None))
        if name in wrappers:
            wrapper = wrappers[name]
            experts = matrices.values.shape[0]
            projection = projection._replace(
                lora_a=wrapper.lora_A.default.weight.unflatten(0, (experts, -1)),
                lora_b=wrapper.lora_B.default.weight.unflatten(1, (-1, experts)).permute(2, 0, 1),
                scaling=wrapper.scaling["default"],
            )
        projections.append(projection)
    return module, projections


def _mixture(
    experts: Any, projections: list[_Projection], x: Tensor, choices: Tensor, weights: Tensor, *, fused: bool
) -> Tensor:
    """Return [L, H]: the outputs of each token's `choices` [L, k] of experts, summed by `weights`."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    first, second = projections
    order, ends = sort_into_groups(choices, first.matrices.values.shape[0])
    chosen = choices.flatten().index_select(0, order)
    if not fused:  # one wait for the device, and not one for each product
        ends = ends.cpu()

    # Rows are copied and then permuted, so that no gradient is added up in an order that may vary.
    rows = x.to(dtype).repeat_interleave(choices.shape[1], 0).index_select(0, order)
    rows = first(rows, chosen, ends, fused)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = second(rows.to(dtype), chosen, ends, fused)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, chosen)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, choices.shape)
    return (rows * weights.to(dtype)[..., None]).sum(1).to(x.dtype)


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    experts, projections = _unwrapped(self)
    return _mixture(experts, projections, hidden_states, top_k_index, top_k_weights, fused=self.has_fused_products)


def use_grouped_products(model: Any, name: str) -> None:
    """Give the model's experts the fastest forward pass here that proves equal to their own."""
    verdicts: dict[type, bool | None] = {}
    for path, experts in families.experts(model).items():
        module = model.get_submodule(path)
        if type(experts) not in verdicts:
            verdicts[type(experts)] = _prove(model, module, name)
        if verdicts[type(experts)] is not None:
            module.has_fused_products = verdicts[type(experts)]
            module.forward = MethodType(_forward, module)


def _prove(model: Any, module: Any, name: str) -> bool | None:
    """Return whether the products may be fused, or None if the experts must keep their own forward."""
    if model.device.type == "cuda":
        reason = selfcheck.failure_of(partial(_check, model, module, fused=True))
        selfcheck.report_fallback(name, reason, "one product for each expert")
        if reason is None:
            return True
    reason = selfcheck.failure_of(partial(_check, model, module, fused=False))
    if reason is None:
        return False
    if quantization.has_packed_experts(module):
        raise InputError(f"model.quantize: the experts of {name} cannot be quantised, because it {reason}")
    selfcheck.report_fallback(name, reason, "its own experts")
    return None


def _check(model: Any, module: Any, *, fused: bool) -> None:
    """Raise `Unsupported` unless a few experts give their own values and gradients, with adapters merged."""
    device = model.device
    dtype = model.get_input_embeddings().weight.dtype
    if fused:
        selfcheck.require_triton(device)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    with sharding.gathered(module), torch.no_grad():
        experts, projections = _unwrapped(module)
        projections = [_first_experts(projection) for projection in projections]
    own = copy.copy(experts)
    own._parameters = dict(own._parameters)
    own.num_experts = _CHECKED_EXPERTS

    x = normal(len(_SCALES), projections[0].matrices.inputs) * torch.tensor(_SCALES).to(device, dtype)[:, None]
    choices = torch.tensor([[0, 1], [1, 0], [0, 1], [0, 1], [1, 0]], device=device)
    weights = normal(*choices.shape)
    leaves = [x.requires_grad_(), weights.requires_grad_()]
    with torch.enable_grad():
        for number, name in enumerate(families.expert_stacks(experts)):
            matrices, bias, *_ = projections[number]
            lora_a = (0.02 * normal(_CHECKED_EXPERTS, 3, matrices.inputs)).requires_grad_()
            lora_b = (0.02 * normal(_CHECKED_EXPERTS, matrices.values.shape[1], 3)).requires_grad_()
            leaves += [lora_a, lora_b]
            projections[number] = _Projection(matrices, bias, lora_a, lora_b, 2.0)
            stack = torch.stack([matrices.of(expert, dtype) for expert in range(_CHECKED_EXPERTS)])
            merged = stack.baddbmm_(lora_b, lora_a, alpha=2.0)
            own._parameters |= {name: merged.mT if experts.is_transposed else merged, f"{name}_bias": bias}
        expected = type(experts).forward.__wrapped__(own, x, choices, weights)
        ours = _mixture(experts, projections, x, choices, weights, fused=fused)

    upstream = normal(*expected.shape)
    selfcheck.expect_close(ours, expected, model, "gets other values from grouped products")
    gradients = [torch.autograd.grad(out, leaves, upstream) for out in (ours, expected)]
    for our_gradient, own_gradient in zip(*gradients, strict=True):
        failure = "gets other gradients from grouped products"
        selfcheck.expect_close(our_gradient, own_gradient, model, failure, gradient=True)


def _first_experts(projection: _Projection) -> _Projection:
    """Return a projection of only the experts to check, without adapters."""
    values, inputs, scales, table = projection.matrices
    if len(values) < _CHECKED_EXPERTS:
        raise Unsupported("has only one expert")
    if scales is not None:
        scales = scales[:_CHECKED_EXPERTS]
    bias = None if projection.bias is None else projection.bias[:_CHECKED_EXPERTS].detach()
    return _Projection(Matrices(values[:_CHECKED_EXPERTS].detach(), inputs, scales, table), bias)


# How evenly the experts are used


def count_load(model: Any, choices: list[Tensor], layout: Any) -> Tensor | None:
    """Return [layers, experts]: how many of the tokens that `layout` reads each expert was given.

    `choices` are those of its pass. Prompts and padding are left out, since how much of them is fed
    depends on the micro-batches.
    """
    sizes = [len(each.down_proj) for each in families.experts(model).values()]
    ids = layout.inputs["input_ids"]
    if sum(map(len, choices)) != len(sizes) * ids.numel():
        return None
    by_layer = torch.cat(choices).to(ids.device).view(len(sizes), *ids.shape, -1)
    read = layout.gather(by_layer.permute(1, 2, 0, 3)).transpose(0, 1).flatten(1)
    load = torch.zeros(len(sizes), max(sizes), device=ids.device)
    return load.scatter_add_(1, read, torch.ones_like(read, dtype=load.dtype))


def load_metrics(load: Tensor) -> Metrics:
    """Return the metrics of an update's `count_load`, as means over the layers. Both are 1 for even use."""
    load = load.cpu().double()
    if not load.any():
        return {}
    shares = load / load.sum(1, keepdim=True)
    experts = load.shape[1]
    perplexity = torch.special.entr(shares).sum(1).exp()
    return {
        "experts/evenness": float(perplexity.mean()) / experts,
        "experts/busiest": float(shares.amax(1).mean()) * experts,
    }
