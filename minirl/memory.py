"""Memory worked out from a model's shape: what a run needs before activations, and the sizes that `auto` picks."""

import math
from typing import Any, NamedTuple

import torch

from minirl.models.policy import Policy
from minirl.models.sharding import is_sharded
from minirl.runtime import Runtime

GB = 1e9
HEADROOM = 0.85  # the share of a limit that `minirl tune` lets a size use


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    kv: int  # numbers in one layer's keys, per token
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        config = config.get_text_config()

        def get(name: str, default: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value > 0 else default

        hidden, heads = get("hidden_size", 4096), get("num_attention_heads", 1)
        inner = get("moe_intermediate_size", get("intermediate_size", 4 * hidden)) * get("num_experts_per_tok", 1)
        kv = get("num_key_value_heads", heads) * get("head_dim", hidden // heads)
        return cls(get("num_hidden_layers", 32), hidden, inner, kv, get("vocab_size", 0))


def _power_of_two(room: float, each: float, most: int) -> int:
    return min(most, 2 ** int(math.log2(max(room / each, 1))))


def _room(runtime: Runtime, trained: list[torch.nn.Parameter]) -> float:
    """Half of what gradients and AdamW's two moments will leave. If that is too much, running out halves it."""
    free = runtime.free_memory()
    return (
        max(
            free - 3 * sum(p.numel() * p.element_size() / (runtime.world if is_sharded(p) else 1) for p in trained),
            free / 8,
        )
        / 2
    )


def auto_micro_batch_tokens(networks: list[Any], runtime: Runtime, *, checkpointed: bool) -> int:
    """As many as fit, up to where the matrix products stop getting faster."""
    width, each = 4 if runtime.precision == "fp32" else 2, 0
    for network in networks:
        shape = Shape.of(network.model.config)
        layer = 12 * shape.hidden + 4 * shape.intermediate  # what a gated transformer layer keeps for backward
        each += width * (shape.layers * shape.hidden + 2 * layer if checkpointed else shape.layers * layer)
        each += 16 * shape.vocabulary if isinstance(network, Policy) and network.shaping is None else 0
    trained = [p for network in networks for p in network.named_parameters().values()]
    return _power_of_two(_room(runtime, trained), each, 512 if runtime.device.type == "cpu" else 16384)


def auto_rollout_batch_size(policy: Policy, runtime: Runtime, length: int) -> int:
    shape = Shape.of(policy.model.config)
    each = 2 * shape.layers * shape.kv * length * (4 if runtime.precision == "fp32" else 2) + 16 * shape.vocabulary
    room = _room(runtime, list(policy.named_parameters().values()))
    return _power_of_two(room, each, 128 if runtime.device.type == "cpu" else 512)
