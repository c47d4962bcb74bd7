"""The only code that splits a step into micro-batches, normalises its loss, runs backward, clips and steps."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from minirl import console
from minirl.config.settings import Config
from minirl.data.batch import Batch
from minirl.errors import Diverged, MinirlError, OutOfMemory
from minirl.metrics import Mean, Metrics
from minirl.models.sharding import is_sharded, local
from minirl.ops.cpu import accumulating_in_place
from minirl.runtime import BatchSize, Runtime, is_out_of_memory
from minirl.train import memory
from minirl.train.optimizer import Optimizer
from minirl.train.registry import ModelRegistry

GROWTH_INTERVAL = 200  # updates without an overflow, after which the scale doubles
LARGEST = 2.0**24


@dataclass
class LossScale:
    """A power of two, so that scaling itself rounds nothing."""

    value: float = 2.0**16
    clean_updates: int = 0

    def lower(self) -> bool:
        """After an overflow. False if the scale is 1 already, and so was not the cause."""
        if self.value <= 1:
            return False
        self.value, self.clean_updates = self.value / 2, 0
        return True

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= GROWTH_INTERVAL:
            self.value, self.clean_updates = min(2 * self.value, LARGEST), 0


T = TypeVar("T")
# A micro-batch's unreduced losses, and values to average and log. Per-token tensors count only inside the mask.
LossFunction = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
Per = Literal["row", "completion", "token"]
Parts = list[tuple[Batch, bool]]  # micro-batches, each with whether it counts

MAX_SKIPS = 3  # updates in a row


class Learner:
    """Every process holds the whole step's batch, works on a share of its rows, and gets the whole result."""

    def __init__(self, runtime: Runtime, config: Config, models: ModelRegistry) -> None:
        self.runtime, self.settings, self.sharded = runtime, config.optimizer, config.model.shard
        self._config, self._models = config, models
        self.size = BatchSize(
            "train.micro_batch_tokens",
            config.train.micro_batch_tokens,
            runtime.device,
            lambda: memory.auto_micro_batch_tokens(list(models.trained_networks.values()), config, runtime),
            lambda: memory.tokens_that_fit(list(models.trained_networks.values()), config, runtime),
        )
        self.skips = 0
        self.scale = LossScale() if runtime.precision == "fp16-mixed" else None
        self.tokens = 0  # trained on so far
        self.evaluated: list[list[float]] = []  # the total and the count of each loss that `evaluate` has met
        self.early_loss: LossFunction | None = None  # a further loss of the next step
        self._early_loss_done = False  # its gradient is all that the weights' `grad` hold

    @cached_property
    def optimizer(self) -> Optimizer:
        """A recipe gets the learner before it has asked for its models, so this is made when it is first needed."""
        return Optimizer(self.settings, self._models.close(), self._config.seed)

    def state_dict(self) -> dict[str, Any]:
        return {"skips": self.skips, "loss_scale": self.scale and asdict(self.scale)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips = state["skips"]
        if self.scale and state.get("loss_scale"):  # `auto` can mean another precision on another card
            self.scale = LossScale(**state["loss_scale"])

    def step(self, batch: Batch, loss: LossFunction, *, per: Per, skip: Collection[int] = ()) -> Metrics:
        """One update on the mean of `loss` over the whole batch's rows, completions or tokens.

        With `per="row"` a row's completions stay in one micro-batch. `skip` has the rows whose loss is known to be 0
        with no gradient. They count in the loss's mean, are not fed, and are left out of the other metrics.
        """
        fed = _without(batch, skip, per)
        with self.runtime.phase("update"):
            if self.settings.in_backward:
                metrics, norm = self._step_in_backward(batch, fed, loss, per)
            else:
                metrics, norm = self._scaled_gradients(batch, fed, loss, per)
                self._clip_and_step(metrics["loss"], norm)
        self.optimizer.end_update()
        self.tokens, self.early_loss = self.tokens + fed.tokens(), None
        if skip:
            metrics["loss"] *= metrics["loss"].count / float(_count(batch, per))  # type: ignore[attr-defined]
        return metrics | {"grad_norm": norm} | ({"skipped": 1.0} if self.skips else {})

    def accumulate(self, batch: Batch, loss: LossFunction, *, per: Per, fed: Batch | None = None) -> Metrics:
        """The passes of a `step`, which leave this process's gradients in the weights' `grad`."""
        sums = self._on_micro_batches(fed or batch, per, lambda parts: self._backward(batch, parts, loss, per))
        return self._average(sums)

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: LossFunction, *, per: Per) -> Metrics:
        """What `step` would report, with no update."""
        each: list[Tensor] = []

        def work(parts: Parts) -> dict[str, Tensor]:
            each.clear()
            return self._run(batch, parts, loss, per, each)

        sums = self._on_micro_batches(batch, per, work)
        self.evaluated += self.runtime.all_gather(torch.cat(each).tolist() if each else [])
        return self._average(sums)

    @torch.no_grad()
    def score(self, batch: Batch, function: Callable[[Batch], Tensor], *, per: Per = "completion") -> Tensor:
        """`function(batch)`, a tensor with one entry per completion, computed in micro-batches with no gradient."""

        def work(parts: Parts) -> list[tuple[Tensor, Tensor]]:
            results = [(part.index, function(part), counted) for part, counted in parts]
            return [(index, result) for index, result, counted in results if counted]

        # It keeps no activations, so a CPU can take larger parts. In half precision they would round differently.
        larger = self.runtime.device.type == "cpu" and self.runtime.precision == "fp32"
        with self.runtime.phase("score"):
            return self._in_order(batch, self._on_micro_batches(batch, per, work, 3 if larger else 1))

    def score_and_learn(
        self, batch: Batch, function: Callable[[Batch], Tensor], loss: Callable[[Batch, Tensor], Tensor], *, per: Per
    ) -> Tensor:
        """As `score`, in a pass that also serves the next `step`, which must be on the same rows.

        That step's gradient gains that of the mean of `loss(part, function(part))`.
        """
        results: list[tuple[Tensor, Tensor]] = []

        def noting(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            result = function(part)
            results.append((part.index, result.detach()))
            return loss(part, result), {}

        def work(parts: Parts) -> list[tuple[Tensor, Tensor]]:
            results.clear()
            self._backward(batch, parts, noting, per)
            return [result for result, (_, counted) in zip(results, parts, strict=True) if counted]

        self.take_early_loss()
        if self.settings.in_backward:  # a backward pass would change the weights
            scores = self.score(batch, function, per=per)
        else:
            with self.runtime.phase("update"):
                scores = self._in_order(batch, self._on_micro_batches(batch, per, work))
            self._early_loss_done = True
        self.early_loss = lambda part: (loss(part, function(part)), {})
        return scores

    def take_early_loss(self) -> LossFunction | None:
        """Forgets `score_and_learn`, and gives the loss that would make up for that as `early_loss`."""
        loss, self.early_loss, self._early_loss_done = self.early_loss, None, False
        return loss

    def _in_order(self, batch: Batch, pieces: list[tuple[Tensor, Tensor]]) -> Tensor:
        """One tensor, from every process's numbers of completions and results for them."""
        if self.runtime.world_size > 1:
            pieces = self.runtime.all_gather([(index.cpu(), result.cpu()) for index, result in pieces])
        index, result = (torch.cat(column).to(batch.device) for column in zip(*pieces, strict=True))
        return result[index.argsort()[batch.index.argsort().argsort()]]

    def _on_micro_batches(self, batch: Batch, per: Per, work: Callable[[Parts], T], scale: int = 1) -> T:
        """`work` on this process's micro-batches, which `auto` makes `scale` times as large where memory allows."""
        by_size = sorted(range(len(batch)), key=lambda row: -batch.rows([row]).tokens())
        share = batch.rows(by_size[self.runtime.rank :: self.runtime.world_size])

        size, padded = self.size, self._models.padded

        def split(tokens: int, group_limit: int) -> list[Batch]:
            tokens = max(tokens, min(tokens * scale, group_limit))
            return share.split(tokens, whole_rows=per == "row", padded=padded, group_limit=0 if padded else group_limit)

        if self.sharded:
            # Sharded layers are gathered in each pass, so all processes must make as many, and none can start again.
            parts = split(size.value, 0)
            dummies = max(self.runtime.all_gather([len(parts)])) - len(parts)
            return work([(part, True) for part in parts] + [(batch.rows(by_size[-1:]), False)] * dummies)
        return size.retry_on_oom(
            lambda: work([(part, True) for part in split(size.value, size.group_limit)]),
            share.tokens(padded=padded),
            max((part.tokens(padded=padded) for part in split(1, 0)), default=1),
            max(0 if padded else share.rows(range(len(share))[:1]).tokens(), min(size.value * scale, share.tokens())),
        )

    def _backward(self, batch: Batch, parts: Parts, loss: LossFunction, per: Per) -> dict:
        done, self._early_loss_done = self._early_loss_done and self.early_loss is not None, False
        with torch.enable_grad():
            if not done:
                self.optimizer.zero_grad()
                if self.early_loss is not None:
                    self._run(batch, parts, self.early_loss, per)
            return self._run(batch, parts, loss, per)

    def _run(
        self, batch: Batch, parts: Parts, loss: LossFunction, per: Per, each: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """For the loss and each metric: its sum and its count. `each` gets those of the loss row by row."""
        count = _count(batch, per)
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, device=batch.device))
        for part, counted in parts:
            losses, metrics = loss(part)
            shape = {"row": (len(part),), "completion": part.index.shape, "token": part.mask.shape}[per]
            if losses.shape != shape:
                raise MinirlError(f"a loss per {per} must have shape {tuple(shape)}, not {tuple(losses.shape)}")
            if torch.is_grad_enabled():
                with accumulating_in_place(() if self.sharded else self.optimizer.parameters.values()):
                    (_total(losses, part)[0] * (counted * self._scale) / count).backward()
            if each is not None and counted:
                totals = torch.where(part.mask, losses.float(), 0).sum(1) if per == "token" else losses.float()
                each.append(torch.stack([totals, part.lengths if per == "token" else torch.ones_like(totals)], 1))
            for name, values in ({"loss": losses} | metrics).items():
                sums[name] += _total(values.detach(), part) * counted
        return sums

    def _average(self, sums: dict[str, Tensor]) -> Metrics:
        """A metric with no values, such as that of a class that is absent, is left out. A loss with none is 0."""
        own = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}
        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, (total, count) in self.runtime.all_gather(list(own.items())):
            totals[name][0] += total
            totals[name][1] += count
        means: Metrics = {name: Mean(total / count, count) for name, (total, count) in totals.items() if count}
        return {"loss": Mean(0.0, 0)} | means

    @property
    def _scale(self) -> float:
        return 1.0 if self.scale is None else self.scale.value

    def _scaled_gradients(self, batch: Batch, fed: Batch, loss: LossFunction, per: Per) -> tuple[Metrics, float]:
        """Where fp16 overflows, the passes are made again at a lower scale, so that no update is lost to it."""
        before = copy.copy(self.scale)
        while True:
            metrics, norm = self.accumulate(batch, loss, per=per, fed=fed), self._norm() / self._scale
            if self.scale is None:
                return metrics, norm
            if math.isfinite(norm) or not math.isfinite(metrics["loss"]) or not self.scale.lower():
                metrics["loss_scale"] = self.scale.value
                self.scale = self.scale if math.isfinite(norm) else before  # the scale was not the cause
                return metrics, norm

    def _gradients(self) -> Iterator[Tensor]:
        """Summed over the processes."""
        parameters = list(self.optimizer.parameters.values())
        used = {i for i, p in enumerate(parameters) if p.grad is not None}
        for parameter in (parameters[i] for i in sorted(set(self.runtime.all_gather(list(used))))):
            if is_sharded(parameter):
                assert parameter.grad is not None
                yield parameter.grad.mul_(self.runtime.world_size)  # FSDP has averaged it
            else:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.runtime.all_reduce(own)
                yield parameter.grad

    def _norm(self) -> float:
        gradients, device = list(self._gradients()), self.runtime.device
        squares = _squares([grad for grad in gradients if not is_sharded(grad)], device)
        if self.sharded:
            squares += self.runtime.all_reduce(
                _squares([local(grad) for grad in gradients if is_sharded(grad)], device)
            )
        return math.sqrt(squares)

    def _clip_and_step(self, loss: float, norm: float) -> None:
        if not math.isfinite(norm + loss):
            self.optimizer.zero_grad()
            self.skips += 1
            if self.skips >= MAX_SKIPS:
                raise Diverged(f"the loss or the gradient was not finite {self.skips} times in a row")
            console.warn("the loss or the gradient is not finite: this update is skipped")
            return
        self.skips, limit = 0, self.settings.max_grad_norm
        factor = (limit / (norm + 1e-6) if limit is not None and norm > limit else 1.0) / self._scale
        self.optimizer.step(grad_scale=factor)
        if self.scale is not None:
            self.scale.count_update()

    def _step_in_backward(self, batch: Batch, fed: Batch, loss: LossFunction, per: Per) -> tuple[Metrics, float]:
        """Only one weight's gradient is alive at a time. The price: one micro-batch, and no second try."""
        squares = torch.zeros((), device=self.runtime.device)

        def update(parameter: nn.Parameter) -> None:
            assert parameter.grad is not None
            squares.add_(_squares([parameter.grad], squares.device))
            self.optimizer.step([parameter])

        hooks = [p.register_post_accumulate_grad_hook(update) for p in self.optimizer.parameters.values()]
        try:
            sums = self._backward(batch, [(fed, True)], loss, per)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(
                "out of memory: optimizer.in_backward runs each update in one pass. "
                "Lower train.batch_size, or set model.activation_checkpointing=true"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        if not math.isfinite(norm := math.sqrt(squares)):
            raise Diverged("a gradient is not finite, and optimizer.in_backward cannot take back an update")
        return self._average(sums), norm


def _without(batch: Batch, rows: Collection[int], per: Per) -> Batch:
    """Never empty: one short completion gives the weights a gradient of 0, on which momentum and decay still act."""
    if kept := [row for row in range(len(batch)) if row not in rows]:
        return batch.rows(kept) if rows else batch
    return batch.split(1, whole_rows=per == "row", padded=False)[-1]


def _count(batch: Batch, per: Per) -> Any:
    return batch.lengths.sum().clamp(min=1) if per == "token" else len(batch) if per == "row" else len(batch.index)


def _total(values: Tensor, part: Batch) -> Tensor:
    """Their sum and their count."""
    if values.dim() == 2:
        return torch.stack([torch.where(part.mask, values.float(), 0).sum(), part.lengths.sum()])
    return torch.stack([values.float().sum(), values.new_full((), values.numel(), dtype=torch.float32)])


def _squares(gradients: list[Tensor], device: torch.device) -> Tensor:
    """The sum of their entries' squares."""
    if gradients and device.type == "cuda":
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).square().sum()
    # By rows: in a CPU's float32 reduction over millions of entries, the small ones would be lost.
    norms = (torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32) for grad in gradients)
    return sum((norm.square().sum() for norm in norms), torch.zeros((), device=device))
