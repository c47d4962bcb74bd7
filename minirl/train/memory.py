"""The memory model: what a run needs before activations, and the sizes that `auto` picks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minirl.config.settings import Config, OptimizerSettings
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.sharding import is_sharded
from minirl.runtime import Runtime

GB = 1e9
HEADROOM = 0.85  # the share of a limit that `minirl tune` lets a size use


class Footprint(NamedTuple):
    """Bytes held before any activation."""

    weights: float
    gradients: float
    optimizer: float

    @property
    def total(self) -> float:
        return sum(self)


def trained_footprint(
    count: float, largest: float, itemsize: int, settings: OptimizerSettings, device: str
) -> Footprint:
    """For `count` trained numbers of `itemsize` bytes, of which `largest` are in one tensor."""
    state = 2 + 8 / 256 if "8bit" in settings.name.lower() else 2 * itemsize if settings.name == "adamw" else 8
    if settings.name.startswith("paged_") and device == "cuda":
        state = 0  # it is paged out to the host's memory
    return Footprint(count * itemsize, (largest if settings.in_backward else count) * itemsize, count * state)


class ModelShape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    kv: int  # numbers in one layer's keys, per token
    vocab: int

    @classmethod
    def of(cls, config: Any) -> "ModelShape":
        config = config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # its layers differ, and the last has full attention
            config = config.per_layer_config[config.num_hidden_layers - 1]

        def get(name: str, default: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value > 0 else default

        hidden, heads = get("hidden_size", 4096), get("num_attention_heads", 1)
        inner = get("moe_intermediate_size", get("intermediate_size", 4 * hidden)) * get("num_experts_per_tok", 1)
        kv = get("num_key_value_heads", heads) * get("head_dim", hidden // heads)
        return cls(get("num_hidden_layers", 32), hidden, inner, kv, get("vocab_size", 0))


def _power_of_two(room: float, each: float, most: int) -> int:
    return min(most, 2 ** int(math.log2(max(room / each, 1))))


def _room(networks: Sequence[Network], config: Config, runtime: Runtime) -> float:
    """Half of what gradients and the optimizer's state will leave. If that is too much, running out halves it."""
    weights = [p for network in networks for p in network.named_parameters().values()]
    counts = [p.numel() / (runtime.world_size if is_sharded(p) else 1) for p in weights]
    itemsize = max((p.element_size() for p in weights), default=0)
    coming = trained_footprint(sum(counts), max(counts, default=0), itemsize, config.optimizer, runtime.device.type)
    free = runtime.free_memory()
    return max(free - coming.gradients - coming.optimizer, free / 8) / 2


def auto_micro_batch_tokens(networks: Sequence[Network], config: Config, runtime: Runtime) -> int:
    """As many as fit, up to where the matrix products stop getting faster.

    A CPU still gains a tenth from 512 tokens to 1,024. A policy and a critic that take turns have the memory for that.
    """
    most = 16384 if runtime.device.type != "cpu" else 1024 if len(networks) > 1 else 512
    return min(tokens_that_fit(networks, config, runtime), most)


def tokens_that_fit(networks: Sequence[Network], config: Config, runtime: Runtime) -> int:
    itemsize, per_token = 4 if runtime.precision == "fp32" else 2, 1
    for network in networks:
        shape = ModelShape.of(network.model.config)
        layer = 12 * shape.hidden + 4 * shape.intermediate  # what a gated transformer layer keeps for backward
        kept = (
            shape.layers * shape.hidden + 2 * layer if config.model.activation_checkpointing else shape.layers * layer
        )
        own_logits = isinstance(network, Policy) and network.logit_transform is None
        per_token += itemsize * kept + 16 * shape.vocab * own_logits
    return _power_of_two(_room(networks, config, runtime), per_token, 2**20)


def auto_rollout_batch_size(policy: Policy, config: Config, runtime: Runtime, length: int) -> int:
    shape = ModelShape.of(policy.model.config)
    length += 64  # a row's last block of the cache is half empty on average
    per_row = 2 * shape.layers * shape.kv * length * (4 if runtime.precision == "fp32" else 2) + 16 * shape.vocab
    return _power_of_two(_room([policy], config, runtime), per_row, 128 if runtime.device.type == "cpu" else 512)
