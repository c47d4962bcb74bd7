"""What a run's weights, gradients and optimizer need, worked out from its models' configs alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from minirl.config import Job
from minirl.models import build
from minirl.models.loading import Source

NF4_BYTES = 0.5 + 4 / 64  # and a float32 scale for each block of 64


class Need(NamedTuple):
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float

    @property
    def total(self) -> float:
        return sum(self)


class Census(NamedTuple):
    """A model's parameters, counted on the meta device."""

    size: int
    head: int  # in an output head that is not tied to the embedding
    largest: int
    linears: dict[str, tuple[int, ...]]  # the shapes of those that LoRA can adapt, by name

    @classmethod
    def of(cls, source: Source, kind: str) -> "Census":
        import transformers
        from transformers.pytorch_utils import Conv1D

        with source.reading("the shape"), torch.device("meta"):
            auto = getattr(transformers, kind)
            model = auto.from_config(source.config(), trust_remote_code=source.trust_remote_code)
        count, inner = (sum(p.numel() for p in m.parameters()) for m in (model, model.base_model))
        linears = {
            name: tuple(module.weight.shape)
            for name, module in model.base_model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
        }
        return cls(count, count - inner, max(p.numel() for p in model.parameters()), linears)

    def in_linears(self) -> int:
        return sum(rows * columns for rows, columns in self.linears.values())

    def adapters(self, rank: int, targets: list[str]) -> int:
        chosen = (
            s for name, s in self.linears.items() if not targets or any(f".{name}".endswith(f".{t}") for t in targets)
        )
        return rank * sum(map(sum, chosen))


class Estimator:
    """Knows which models the shipped recipes hold. A recipe of your own is taken to train one policy."""

    def __init__(self, job: Job, device: str, precision: str) -> None:
        self.job, self.device, self.precision = job, device, precision

        def census(name: str, key: str, kind: str) -> Census:
            return Census.of(Source(name, key, job.config.model.trust_remote_code), kind)

        self.policy = census(job.config.model.name, "model.name", build.CAUSAL)
        rewards = job.config.rewards.items()
        self.rewards = [census(r.model, f"rewards.{name}.model", build.CLASSIFIER) for name, r in rewards if r.model]
        critic: Any = getattr(job.settings, "critic", None) if job.name == "ppo" else None
        self.separate = critic is not None and critic.mode == "separate"
        self.critic = census(critic.name, "ppo.critic.name", build.BACKBONE) if critic and critic.name else None

    def need(self, job: Job | None = None) -> Need:
        job = job or self.job
        model, optimizer = job.config.model, job.config.optimizer
        precision = self.precision if model.precision == "auto" else model.precision
        width, frozen_width = 2 if precision == "bf16" else 4, build.frozen_dtype(model, precision).itemsize
        backbone = self.policy._replace(size=self.policy.size - self.policy.head)
        own = [backbone if job.name == "reward" else self.policy, *([self.critic] if self.critic else [])]
        trained = own + ([backbone] if self.separate and not self.critic else [])
        has_reference = job.online and bool(getattr(job.settings, "kl_coef", 0))
        frozen: float = sum(census.size for census in self.rewards) * frozen_width
        if model.lora.rank:
            width, adapters = 4, [census.adapters(model.lora.rank, model.lora.targets) for census in trained]
            count, largest = sum(adapters), 0
            frozen += sum(census.size for census in own) * frozen_width + has_reference * adapters[0] * width
            if model.quantize == "nf4":
                frozen -= sum(census.in_linears() for census in own) * (frozen_width - NF4_BYTES)
        else:
            count, largest = sum(census.size for census in trained), max(census.largest for census in trained)
            frozen += has_reference * self.policy.size * build.frozen_dtype(model, precision, twin=True).itemsize
        state = 2 + 8 / 256 if "8bit" in optimizer.name.lower() else 2 * width if optimizer.name == "adamw" else 8
        if optimizer.name.startswith("paged_") and self.device == "cuda":
            state = 0  # it makes way, to the host's memory
        return Need(frozen + count * width, (largest if optimizer.in_backward else count) * width, count * state)

    def remedies(self) -> Iterator[tuple[list[str], Need]]:
        """Overrides that need less, from the mildest on."""
        config = self.job.config
        bf16, eight = {"precision": "bf16"}, {"name": "adamw_8bit"}
        lora = {"lora": replace(config.model.lora, rank=config.model.lora.rank or 16), "frozen_precision": "bf16"}
        steps: list[tuple[dict[str, Any], dict[str, Any]]] = [
            ({}, eight),
            (bf16, {}),
            (bf16, eight),
            (bf16, eight | {"in_backward": True, "max_grad_norm": None}),
            (lora, {}),
            (lora | {"quantize": "nf4"}, {}),
        ]
        for model, optimizer in steps:
            changed = replace(
                config, model=replace(config.model, **model), optimizer=replace(config.optimizer, **optimizer)
            )
            words = [f"model.lora.rank={v.rank}" if k == "lora" else f"model.{k}={v}" for k, v in model.items()]
            words += [f"optimizer.{k}={'null' if v is None else str(v).lower()}" for k, v in optimizer.items()]
            yield words, self.need(replace(self.job, config=changed))
