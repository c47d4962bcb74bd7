"""What a run's weights, gradients and optimizer need, worked out from its models' configs alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from minirl.config import Job
from minirl.config.settings import Config
from minirl.models import families, load
from minirl.models.source import ModelSource
from minirl.pins import Pins
from minirl.train.memory import Footprint, trained_footprint

NF4_BYTES = 0.5 + 4 / 64  # and a float32 scale for each block of 64


class ParameterCount(NamedTuple):
    """A model's parameters, counted on the meta device."""

    size: int
    head: int  # in an output head that is not tied to the embedding
    largest: int
    linears: dict[str, tuple[int, ...]]  # the shapes of those that LoRA can adapt, by name

    @classmethod
    def of(cls, source: ModelSource, kind: str) -> "ParameterCount":
        from transformers.pytorch_utils import Conv1D

        model = load.skeleton(source, kind)
        count, inner = (sum(p.numel() for p in m.parameters()) for m in (model, model.base_model))
        linears = {
            name: tuple(module.weight.shape)
            for name, module in families.text_modules(model).items()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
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
    """Counts the models that the recipe declares in `uses`, and the reward models."""

    def __init__(self, job: Job, device: str, precision: str) -> None:
        self.config, self.uses, self.device, self.precision = job.config, job.uses, device, precision

        def count(name: str, key: str, kind: str | None = None) -> ParameterCount:
            source = ModelSource(name, key, job.config.model.trust_remote_code)
            return ParameterCount.of(source, kind or source.auto_class("teacher"))

        start = ModelSource.start(job.config.model, Pins())
        kind = start.auto_class("classifier" if start.is_classifier() else "policy")
        self.start = ParameterCount.of(start, kind)
        backbone, critic = self.start._replace(size=self.start.size - self.start.head), self.uses.critic
        self.loaded = [self.start] * self.uses.policy + [backbone] * self.uses.reward_model
        self.loaded += [count(critic, "the critic", families.BACKBONE)] if isinstance(critic, str) else []
        self.trained = self.loaded + [backbone] * (critic is True)  # under LoRA, that copy shares the policy's base
        rewards = job.config.rewards.items()
        self.frozen = [count(r.model, f"rewards.{name}.model", families.CLASSIFIER) for name, r in rewards if r.model]
        self.frozen += [count(name, key) for key, name in self.uses.frozen_models.items()]

    def footprint(self, config: Config | None = None) -> Footprint:
        model, optimizer = (config or self.config).model, (config or self.config).optimizer
        precision = self.precision if model.precision == "auto" else model.precision
        itemsize, frozen_itemsize = 2 if precision == "bf16" else 4, load.frozen_dtype(model, precision).itemsize
        frozen: float = sum(each.size for each in self.frozen) * frozen_itemsize
        if model.lora.rank:
            itemsize, adapters = 4, [each.adapters(model.lora.rank, model.lora.targets) for each in self.trained]
            count, largest = sum(adapters), 0
            frozen += (
                sum(each.size for each in self.loaded) * frozen_itemsize
                + self.uses.frozen_copy * adapters[0] * itemsize
            )
            if model.quantize == "nf4":
                frozen -= sum(each.in_linears() for each in self.loaded) * (frozen_itemsize - NF4_BYTES)
        else:
            count, largest = sum(each.size for each in self.trained), max(each.largest for each in self.trained)
            frozen += (
                self.uses.frozen_copy * self.start.size * load.frozen_dtype(model, precision, reference=True).itemsize
            )
        trained = trained_footprint(count, largest, itemsize, optimizer, self.device)
        return trained._replace(weights=trained.weights + frozen)

    def remedies(self) -> Iterator[tuple[list[str], Footprint]]:
        """Overrides that need less, from the mildest on."""
        config = self.config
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
            overrides = [f"model.lora.rank={v.rank}" if k == "lora" else f"model.{k}={v}" for k, v in model.items()]
            overrides += [f"optimizer.{k}={'null' if v is None else str(v).lower()}" for k, v in optimizer.items()]
            yield overrides, self.footprint(changed)
