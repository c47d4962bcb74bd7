"""What a run needs of memory: an estimate before loading, and the sizes that `auto` picks."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minirl.config import Job, schema
from minirl.config.settings import Config, LoraSettings, OptimizerSettings
from minirl.models import families, lora
from minirl.models.families import BACKBONE, CLASSIFIER, text_modules
from minirl.models.layers import LONG_PASS, Activations
from minirl.models.load import frozen_dtype, skeleton
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.sharding import local, share_of
from minirl.models.source import ModelSource
from minirl.runtime import Runtime

GB = 1e9
HEADROOM = 0.85  # the share of a limit that `minirl tune` lets a size use
NF4_BYTES = 0.5 + 4 / 64  # four bits, and a float32 scale for each block of 64
EXPERT_BYTES = 0.5 + 2 / 64  # their scales are in half precision


class Footprint(NamedTuple):
    """The bytes that are held before any activation."""

    weights: float
    gradients: float
    optimizer: float

    @property
    def total(self) -> float:
        return sum(self)


def trained_footprint(
    count: float, largest: float, itemsize: int, settings: OptimizerSettings, device: str
) -> Footprint:
    """Return that of `count` trained numbers of `itemsize` bytes, with `largest` in one tensor."""
    if settings.name.startswith("paged_") and device == "cuda":
        state_bytes = 0.0  # it is paged out to the host's memory
    elif "8bit" in settings.name.lower():
        state_bytes = 2 + 8 / 256
    elif settings.name == "adamw":
        state_bytes = 2 * itemsize
    else:
        state_bytes = 8
    gradients = largest if settings.in_backward else count
    return Footprint(count * itemsize, gradients * itemsize, count * state_bytes)


# The sizes that `auto` picks, once the models are loaded.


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

        hidden = get("hidden_size", 4096)
        heads = get("num_attention_heads", 1)
        mlp_size = get("moe_intermediate_size", get("intermediate_size", 4 * hidden))
        chosen = families.experts_per_token(config)
        # Each of a token's experts also has a copy of its input and of its output.
        intermediate = mlp_size if chosen == 1 else chosen * (mlp_size + hidden)
        kv = get("num_key_value_heads", heads) * get("head_dim", hidden // heads)
        return cls(get("num_hidden_layers", 32), hidden, intermediate, kv, get("vocab_size", 0))


def asked_activations(config: Config) -> Activations:
    offloaded = config.model.activation_offloading
    checkpointed = offloaded or config.model.activation_checkpointing
    return Activations(checkpointed, offloaded, LONG_PASS if checkpointed else None)


def auto_micro_batch_tokens(networks: Sequence[Network], config: Config, runtime: Runtime) -> int:
    """Return as many tokens as fit, up to where the matrix products stop getting faster."""
    most = LONG_PASS
    if runtime.device.type == "cpu":
        # A CPU gains a tenth from 512 tokens to 1,024. A policy and a critic that take turns have
        # the memory for that.
        most = 1024 if len(networks) > 1 else 512
    return min(tokens_that_fit(networks, config, runtime), most)


def tokens_that_fit(networks: Sequence[Network], config: Config, runtime: Runtime) -> int:
    bytes_per_token = 1
    for network in networks:
        shape = ModelShape.of(network.model.config)
        per_layer = 12 * shape.hidden + 4 * shape.intermediate  # what a gated layer keeps for backward
        kept = shape.layers * per_layer
        if network.activations.checkpointed:
            kept = 2 * per_layer
            if not (network.activations.offloaded and runtime.device.type == "cuda"):
                kept += shape.layers * shape.hidden
        bytes_per_token += _activation_bytes(runtime) * kept
        if isinstance(network, Policy) and network.logit_transform is None:  # it has all its logits
            bytes_per_token += 16 * shape.vocab
    return _power_of_two(_room(networks, config, runtime) / bytes_per_token, most=2**20)


def auto_rollout_batch_size(policy: Policy, config: Config, runtime: Runtime, length: int) -> int:
    """Return how many sequences of `length` tokens to decode at once."""
    shape = ModelShape.of(policy.model.config)
    length += 64  # a row's last block of the cache is half empty on average
    cache_bytes = 2 * shape.layers * shape.kv * length * _activation_bytes(runtime)
    bytes_per_row = cache_bytes + 16 * shape.vocab
    most = 128 if runtime.device.type == "cpu" else 512
    return _power_of_two(_room([policy], config, runtime) / bytes_per_row, most)


def _activation_bytes(runtime: Runtime) -> int:
    return 4 if runtime.precision == "fp32" else 2


def _power_of_two(fitting: float, most: int) -> int:
    return min(most, 2 ** int(math.log2(max(fitting, 1))))


def _room(networks: Sequence[Network], config: Config, runtime: Runtime) -> float:
    """Return half of the bytes that the gradients and the optimizer's state will leave.

    If that is too much after all, running out of memory halves the size.
    """
    weights = [weight for network in networks for weight in network.named_parameters().values()]
    counts = [local(share_of(weight)).numel() for weight in weights]
    itemsize = max((weight.element_size() for weight in weights), default=0)
    coming = trained_footprint(sum(counts), max(counts, default=0), itemsize, config.optimizer, runtime.device.type)
    free = runtime.free_memory()
    return max(free - coming.gradients - coming.optimizer, free / 8) / 2


# The estimate of `minirl tune`, from the models' configs alone.


class ParameterCount(NamedTuple):
    """A model's parameters, counted on the meta device."""

    size: int
    head: int  # in an output head that is not tied to the embedding
    largest: int  # in one tensor
    in_linears: int  # in the text part's linear layers, but for the head
    in_experts: int
    model: Any

    @classmethod
    def of(cls, source: ModelSource, auto_class: str) -> "ParameterCount":
        model = skeleton(source, auto_class)
        sizes = [weight.numel() for weight in model.parameters()]
        backbone = sum(weight.numel() for weight in model.base_model.parameters())
        linears = lora.linear_layers(model, text_modules(model))
        in_linears = sum(model.get_submodule(name).weight.numel() for name in linears)
        in_experts = sum(model.get_parameter(name).numel() for name in lora.expert_stacks(model, []))
        return cls(sum(sizes), sum(sizes) - backbone, max(sizes), in_linears, in_experts, model)

    def in_adapters(self, settings: LoraSettings) -> int:
        total = 0
        for name in lora.text_layers(self.model, settings.targets):
            total += settings.rank * sum(self.model.get_submodule(name).weight.shape)
        for name in lora.expert_stacks(self.model, settings.targets):
            experts, rows, columns = self.model.get_parameter(name).shape
            total += lora.expert_rank(self.model, settings.rank) * experts * (rows + columns)
        return total

    def saved_by_nf4(self, itemsize: int) -> float:
        return self.in_linears * (itemsize - NF4_BYTES) + self.in_experts * (itemsize - EXPERT_BYTES)


class Estimator:
    """Counts the models that the recipe declares in `uses`, and the reward models."""

    def __init__(self, job: Job, start: ModelSource, device: str, precision: str) -> None:
        self._config = job.config
        uses = job.uses
        self._uses = uses
        self._device = device
        self._precision = precision

        def count(name: str, key: str, auto_class: str | None = None) -> ParameterCount:
            source = start.other(name, key)
            return ParameterCount.of(source, auto_class or source.auto_class("teacher"))

        self._start = ParameterCount.of(start, CLASSIFIER if start.is_classifier() else start.auto_class("policy"))
        backbone = self._start._replace(size=self._start.size - self._start.head)
        self._loaded = []  # the models that train, and have weights of their own even under LoRA
        if uses.policy:
            self._loaded.append(self._start)
        if uses.reward_model:
            self._loaded.append(backbone)
        if isinstance(uses.critic, str):
            self._loaded.append(count(uses.critic, "the critic", BACKBONE))
        self._trained = list(self._loaded)
        if uses.critic is True:  # a copy of the policy's backbone
            self._trained.append(backbone)

        self._frozen = []
        for name, reward in job.config.rewards.items():
            if reward.model:
                self._frozen.append(count(reward.model, f"rewards.{name}.model", CLASSIFIER))
        for key, name in uses.frozen_models.items():
            self._frozen.append(count(name, key))

    def footprint(self, config: Config | None = None) -> Footprint:
        config = config or self._config
        model = config.model
        precision = self._precision if model.precision == "auto" else model.precision
        frozen_itemsize = frozen_dtype(model, precision).itemsize
        frozen_bytes: float = sum(each.size for each in self._frozen) * frozen_itemsize

        if model.lora.rank:
            adapters = [each.in_adapters(model.lora) for each in self._trained]
            trained = trained_footprint(sum(adapters), 0, 4, config.optimizer, self._device)
            frozen_bytes += sum(each.size for each in self._loaded) * frozen_itemsize
            if model.quantize == "nf4":
                frozen_bytes -= sum(each.saved_by_nf4(frozen_itemsize) for each in self._loaded)
            copy_bytes = adapters[0] * 4
        else:
            count = sum(each.size for each in self._trained)
            largest = max(each.largest for each in self._trained)
            itemsize = 2 if precision == "bf16" else 4
            trained = trained_footprint(count, largest, itemsize, config.optimizer, self._device)
            copy_bytes = self._start.size * frozen_dtype(model, precision, reference=True).itemsize
        if self._uses.frozen_copy:
            frozen_bytes += copy_bytes
        return trained._replace(weights=trained.weights + frozen_bytes)

    def remedies(self) -> Iterator[tuple[list[str], Footprint]]:
        """Yield overrides that need less memory, from the mildest on, each with its footprint."""
        bf16 = {"model.precision": "bf16"}
        eight_bits = {"optimizer.name": "adamw_8bit"}
        in_backward = {"optimizer.in_backward": True, "optimizer.max_grad_norm": None}
        adapters = {"model.lora.rank": self._config.model.lora.rank or 16, "model.frozen_precision": "bf16"}
        remedies: list[dict[str, Any]] = [
            eight_bits,
            bf16,
            bf16 | eight_bits,
            bf16 | eight_bits | in_backward,
            adapters,
            adapters | {"model.quantize": "nf4"},
        ]
        for remedy in remedies:
            config = self._config
            overrides = []
            for key, value in remedy.items():
                config = schema.replaced(config, key.split("."), value)
                overrides.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
            yield overrides, self.footprint(config)
