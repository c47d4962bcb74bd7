"""The only code that makes micro-batches, normalises a loss, runs backward and steps."""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn

from minirl import console
from minirl.allocation import BatchSize, is_out_of_memory
from minirl.config.settings import Config
from minirl.data.batch import Batch
from minirl.errors import Diverged, InputError, MinirlError, OutOfMemory
from minirl.metrics import Mean, Metrics
from minirl.models import experts
from minirl.models.layers import LONG_PASS, Activations, all_layers
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.scorer import ScalarHead
from minirl.models.sharding import is_sharded, local
from minirl.ops.cpu import accumulating_in_place
from minirl.runtime import Runtime
from minirl.train import memory
from minirl.train.optimizer import Optimizer, ParameterGroup

T = TypeVar("T")
# Gives a micro-batch's unreduced losses, and values to average and log. Per-token tensors count
# only inside the mask.
LossFunction = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
Per = Literal["row", "completion", "token"]
# Micro-batches, each with whether it counts. One that does not is there to keep processes in step.
Parts = list[tuple[Batch, bool]]

MAX_SKIPS = 3  # updates in a row
GROWTH_INTERVAL = 200  # updates without an overflow, after which the loss scale doubles
LARGEST_SCALE = 2.0**24
_EXPERT_LOAD = "experts/load"  # among the sums of an update's metrics


@dataclass
class LossScale:
    """Keeps small gradients from vanishing in fp16 (Micikevicius et al. 2018)."""

    value: float = 2.0**16  # a power of two, so that scaling itself rounds nothing
    clean_updates: int = 0

    def lower(self) -> bool:
        """Halve it after an overflow. Return False if it is 1 already, and so was not the cause."""
        if self.value <= 1:
            return False
        self.value /= 2
        self.clean_updates = 0
        return True

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= GROWTH_INTERVAL:
            self.value = min(2 * self.value, LARGEST_SCALE)
            self.clean_updates = 0


class Learner:
    """Holds a run's models, and updates those that train.

    Every process has the whole batch, works on a share of its rows, and gets the whole result.
    """

    def __init__(self, runtime: Runtime, config: Config) -> None:
        self.runtime = runtime
        self.trained: dict[str, Network | ScalarHead] = {}  # by the folder that each is saved to
        self.frozen: dict[str, Network] = {}
        self.size = BatchSize(
            "train.micro_batch_tokens",
            config.train.micro_batch_tokens,
            runtime.device,
            lambda: memory.auto_micro_batch_tokens(list(self.networks.values()), config, runtime),
            lambda: memory.tokens_that_fit(list(self.networks.values()), config, runtime),
        )
        self.activations = memory.asked_activations(config)
        self.scale = LossScale() if runtime.precision == "fp16-mixed" else None
        self.skips = 0  # updates in a row that were not finite
        self.tokens = 0  # trained on so far
        self.early_loss: LossFunction | None = None  # a further loss of the next step

        self._config = config
        self._rates: dict[str, float] = {}
        self._rewards: list[str] = []  # the frozen models that run within a rollout
        self._asked_activations = self.activations
        self._has_begun = False
        self._has_early_gradient = False  # the weights' `grad` holds that of `early_loss`, and no more

    # The models.

    def add_trained(self, name: str, model: Network | ScalarHead, lr: float | None = None) -> None:
        self.require_not_begun(name)
        if name in self.trained:
            raise InputError(f"recipe: a run has one {name} model")
        if isinstance(model, Network):
            self._wrap_layers(model)
        self._rates[name] = self._config.optimizer.lr if lr is None else lr
        # They are sorted, so that the order in which a recipe asks for them changes no sum.
        self.trained = dict(sorted((self.trained | {name: model}).items()))

    def add_frozen(self, name: str, network: Network, *, is_reward: bool = False) -> None:
        self._wrap_layers(network)
        self.frozen[name] = network
        if is_reward:
            self._rewards.append(name)

    def _wrap_layers(self, network: Network) -> None:
        compiled = self._config.model.compile
        if compiled and not self.trained:
            console.note("compiling and checking the layers, which can take a minute or two")
        trains = bool(network.named_parameters())
        network.wrap_layers(
            self.activations if trains or all_layers(network.model) else Activations(), compiled=compiled
        )

    def _hold(self, activations: Activations) -> None:
        self.activations = activations
        for network in (self.networks | self.frozen).values():
            if all_layers(network.model):
                network.hold(activations)

    def make_room_for(self, tokens: int) -> bool:
        """Hold fewer activations for a row of so many `tokens`, and return False if nothing is left to try."""
        return self._use_tiles_for(tokens) or self._offload()

    def _use_tiles_for(self, tokens: int) -> bool:
        long_pass = min(tokens // 2, LONG_PASS)  # with a margin, since not every token of a row is fed
        if self.activations.long_pass is not None and self.activations.long_pass <= long_pass:
            return False
        console.warn("out of memory on a single row: trying again with checkpointing, and the MLPs in tiles")
        self._hold(self.activations._replace(long_pass=long_pass))
        return True

    def _offload(self) -> bool:
        if self.activations.offloaded or self.runtime.device.type != "cuda":  # there is no other memory
            return False
        console.warn("out of memory on a single row: trying again with activations in the host's memory")
        self._hold(self.activations._replace(offloaded=True))
        return True

    def require_not_begun(self, name: str) -> None:
        """Refuse a further model once the optimizer exists, as the starting weights may be gone."""
        if self._has_begun:
            raise InputError(f"recipe: it asks for a {name} model after training has begun. Ask for it in __init__")

    @property
    def networks(self) -> dict[str, Network]:
        """The models that train, without a shared critic, which is only a head."""
        return {name: model for name, model in self.trained.items() if isinstance(model, Network)}

    @property
    def policy(self) -> Policy | None:
        policy = self.trained.get("policy")
        return policy if isinstance(policy, Policy) else None

    @property
    def padded(self) -> bool:
        return any(network.layout.padded for network in self.networks.values())

    @cached_property
    def optimizer(self) -> Optimizer:
        """It is made when it is first needed, by which time the recipe has asked for its models."""
        if not self.networks:
            raise InputError("recipe: it has nothing to train. Call run.policy() or run.reward_model() in __init__")
        self._has_begun = True
        for name, network in (self.networks | self.frozen).items():
            if name not in self._rewards:  # each process scores its own samples, so those are made `whole`
                network.use_fsdp()
        groups = []
        for name, model in self.trained.items():
            parameters = {f"{name}.{key}": weight for key, weight in model.named_parameters().items()}
            groups.append(ParameterGroup(parameters, self._rates[name]))
        return Optimizer(self._config.optimizer, groups, self._config.seed)

    # What recipes call.

    def step(self, batch: Batch, loss: LossFunction, *, per: Per, skip: Collection[int] = ()) -> Metrics:
        """Make one update on the mean of `loss` over the whole batch, and return the mean metrics.

        The mean is `per` row, completion or token. Only with "row" do a row's completions stay in
        one micro-batch. `skip` has the rows whose loss is known to be 0 with no gradient. They
        count in the loss's mean, are not fed, and are left out of the other metrics.
        """
        fed = _without(batch, skip, per)
        with self.runtime.phase("update"):
            if self._config.optimizer.in_backward:
                metrics, norm = self._step_in_backward(batch, fed, loss, per)
            else:
                metrics, norm = self._gradients_without_overflow(batch, fed, loss, per)
                self._clip_and_step(metrics["loss"], norm)
        self.optimizer.end_update()
        self.tokens += fed.tokens()
        self.early_loss = None

        if skip:  # the skipped rows count in the loss's mean, with a loss of 0
            fed_share = cast(Mean, metrics["loss"]).count / float(_count(batch, per))
            metrics["loss"] *= fed_share
        metrics["grad_norm"] = norm
        if self.skips:
            metrics["skipped"] = 1.0
        return metrics

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: LossFunction, *, per: Per) -> Metrics:
        """Return the metrics that `step` would, without an update."""

        def work(parts: Parts) -> tuple[dict[str, Tensor], list[Tensor]]:
            rows: list[Tensor] = []
            return self._run(batch, parts, loss, per, rows), rows

        sums, own_rows = self._on_micro_batches(batch, per, work)
        rows = self.runtime.all_gather(torch.cat(own_rows).tolist() if own_rows else [])
        metrics = self._means(sums)
        cast(Mean, metrics["loss"]).rows = rows
        return metrics

    @torch.no_grad()
    def score(self, batch: Batch, function: Callable[[Batch], Tensor], *, per: Per = "completion") -> Tensor:
        """Return `function(batch)`, which has an entry for each completion, without a gradient."""

        def work(parts: Parts) -> list[tuple[Tensor, Tensor]]:
            results = []
            for part, is_counted in parts:
                result = function(part)
                if is_counted:
                    results.append((part.index, result))
            return results

        # No activations are kept, so a CPU can take larger parts. In half precision they would
        # round differently.
        takes_larger = self.runtime.device.type == "cpu" and self.runtime.precision == "fp32"
        with self.runtime.phase("score"):
            results = self._on_micro_batches(batch, per, work, enlarge=3 if takes_larger else 1)
            return self._in_order(batch, results)

    def score_and_learn(
        self, batch: Batch, function: Callable[[Batch], Tensor], loss: Callable[[Batch, Tensor], Tensor], *, per: Per
    ) -> Tensor:
        """Return what `score` does, from a pass that also serves the next `step`.

        That step must be on the same rows. Its gradient gains that of `loss(part, function(part))`.
        """

        def work(parts: Parts) -> list[tuple[Tensor, Tensor]]:
            results = []

            def noting_loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
                result = function(part)
                results.append((part.index, result.detach()))
                return loss(part, result), {}

            self._backward(batch, parts, noting_loss, per)
            return [result for result, (_, is_counted) in zip(results, parts, strict=True) if is_counted]

        self.take_early_loss()
        if self._config.optimizer.in_backward:  # a backward pass would change the weights
            scores = self.score(batch, function, per=per)
        else:
            with self.runtime.phase("update"):
                scores = self._in_order(batch, self._on_micro_batches(batch, per, work))
            self._has_early_gradient = True
        # If that gradient is lost, as after running out of memory, the step computes it again.
        self.early_loss = lambda part: (loss(part, function(part)), {})
        return scores

    def take_early_loss(self) -> LossFunction | None:
        """Forget `score_and_learn`, and return the `early_loss` that would make up for it."""
        loss = self.early_loss
        self.early_loss = None
        self._has_early_gradient = False
        return loss

    # Micro-batches.

    def _on_micro_batches(self, batch: Batch, per: Per, work: Callable[[Parts], T], enlarge: int = 1) -> T:
        """Return `work` of this process's micro-batches, which shrink if memory runs out.

        Where their size is `auto` and memory allows, they are `enlarge` times as large.
        """
        size = self.size
        padded = self.padded
        longest_first = sorted(range(len(batch)), key=lambda row: -batch.rows([row]).tokens())
        share = batch.rows(longest_first[self.runtime.rank :: self.runtime.world_size])

        def split(tokens: int, group_limit: int) -> Parts:
            tokens = max(tokens, min(tokens * enlarge, group_limit))
            group_limit = 0 if padded else group_limit
            parts = share.split(tokens, whole_rows=per == "row", padded=padded, group_limit=group_limit)
            return [(part, True) for part in parts]

        if self._config.model.shard:
            # Sharded layers are gathered in each pass. All processes must therefore make equally
            # many passes, and none can start again.
            parts = split(size.value, 0)
            dummies = max(self.runtime.all_gather([len(parts)])) - len(parts)
            shortest_row = batch.rows(longest_first[-1:])
            return work(parts + [(shortest_row, False)] * dummies)

        longest_uncuttable = max((part.tokens(padded=padded) for part, _ in split(1, 0)), default=1)
        longest_row = share.rows([0]).tokens() if share and not padded else 0
        enlarged = min(size.value * enlarge, share.tokens())
        return size.retry_on_oom(
            lambda: work(split(size.value, size.group_limit)),
            share.tokens(padded=padded),
            longest_uncuttable,
            max(longest_row, enlarged),
            make_room=lambda: self.make_room_for(longest_uncuttable),
        )

    def _in_order(self, batch: Batch, pieces: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Return all processes' results in the batch's order. A piece is (`part.index`, result)."""
        if self.runtime.world_size > 1:
            pieces = self.runtime.all_gather([(index.cpu(), result.cpu()) for index, result in pieces])
        numbers = torch.cat([index for index, _ in pieces]).to(batch.device)
        results = torch.cat([result for _, result in pieces]).to(batch.device)
        # The batch may be a part itself, whose numbers have gaps and need not rise.
        ranks = batch.index.argsort().argsort()
        place_of_rank = numbers.argsort()
        return results[place_of_rank[ranks]]

    def _run(
        self, batch: Batch, parts: Parts, loss: LossFunction, per: Per, rows: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return the sum and the count of the loss and each metric. With gradients, run backward.

        `rows` gets the sum and the count of the loss for each row or completion.
        """
        # Each part is divided by the whole update's count, so its size does not change the gradient.
        count = _count(batch, per)
        counted = next(iter(self.networks.values()), None)  # the policy, and not its critic
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, device=batch.device))
        for part, is_counted in parts:
            with contextlib.ExitStack() as stack:
                loads = stack.enter_context(counted.counting_experts()) if counted else []
                losses, metrics = loss(part)
            if loads and is_counted:
                sums[_EXPERT_LOAD] = torch.stack(loads).sum(0) + sums.get(_EXPERT_LOAD, 0)
            _check_shape(losses, part, per)
            if torch.is_grad_enabled():
                weights = () if self._config.model.shard else self.optimizer.parameters.values()
                factor = self._scale if is_counted else 0.0
                with accumulating_in_place(weights):
                    (_sum_and_count(losses, part)[0] * factor / count).backward()
            if rows is not None and is_counted:
                rows.append(_sums_and_counts_by_row(losses, part))
            for name, values in ({"loss": losses} | metrics).items():
                sums[name] += _sum_and_count(values.detach(), part) * is_counted
        return sums

    def _means(self, sums: dict[str, Tensor]) -> Metrics:
        """Return the means over all processes. With no values, a metric is absent and the loss 0."""
        load = sums.pop(_EXPERT_LOAD, None)
        loads = self.runtime.all_gather([] if load is None else [load.cpu()])
        own = []
        if sums:  # they come to the host in one copy
            own = list(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for name, (total, count) in self.runtime.all_gather(own):
            totals[name] += total
            counts[name] += count
        means: Metrics = {"loss": Mean(0.0, 0)}
        for name, count in counts.items():
            if count:
                means[name] = Mean(totals[name] / count, count)
        return means | experts.load_metrics(torch.stack(loads).sum(0)) if loads else means

    # Gradients and the update.

    @property
    def _scale(self) -> float:
        return 1.0 if self.scale is None else self.scale.value

    def accumulate(self, batch: Batch, loss: LossFunction, *, per: Per, fed: Batch | None = None) -> Metrics:
        """Make the passes of a `step`, which leave this process's gradients in each `grad`."""
        sums = self._on_micro_batches(fed or batch, per, lambda parts: self._backward(batch, parts, loss, per))
        return self._means(sums)

    def _backward(self, batch: Batch, parts: Parts, loss: LossFunction, per: Per) -> dict[str, Tensor]:
        keeps_gradient = self._has_early_gradient and self.early_loss is not None
        self._has_early_gradient = False
        with torch.enable_grad():
            if not keeps_gradient:
                self.optimizer.zero_grad()
                if self.early_loss is not None:
                    self._run(batch, parts, self.early_loss, per)
            return self._run(batch, parts, loss, per)

    def _gradients_without_overflow(
        self, batch: Batch, fed: Batch, loss: LossFunction, per: Per
    ) -> tuple[Metrics, float]:
        """Return the metrics and the gradient's norm.

        Where fp16 overflows, the passes are made again at a lower scale, so no update is lost.
        """
        scale_before = copy.copy(self.scale)
        while True:
            metrics = self.accumulate(batch, loss, per=per, fed=fed)
            norm = self._gradient_norm() / self._scale
            if self.scale is None:
                return metrics, norm
            overflowed = math.isfinite(metrics["loss"]) and not math.isfinite(norm)
            if overflowed and self.scale.lower():
                continue
            metrics["loss_scale"] = self.scale.value
            if not math.isfinite(norm):  # the scale was not the cause
                self.scale = scale_before
            return metrics, norm

    def _gradient_norm(self) -> float:
        """Add up the processes' gradients, and return the norm of their sum."""
        runtime = self.runtime
        parameters = list(self.optimizer.parameters.values())
        used_here = [number for number, weight in enumerate(parameters) if weight.grad is not None]
        whole = []
        shards = []
        for number in sorted(set(runtime.all_gather(used_here))):
            weight = parameters[number]
            if is_sharded(weight):
                assert weight.grad is not None
                shards.append(local(weight.grad.mul_(runtime.world_size)))  # FSDP has averaged it
                continue
            if weight.grad is None:  # as for an expert that only another process has used
                weight.grad = torch.zeros_like(weight)
            whole.append(weight.grad)
        runtime.all_reduce(whole)

        squares = _sum_of_squares(whole, runtime.device)
        if self._config.model.shard:
            of_shards = _sum_of_squares(shards, runtime.device)
            runtime.all_reduce([of_shards])
            squares += of_shards
        return math.sqrt(squares)

    def _clip_and_step(self, loss: float, norm: float) -> None:
        if not math.isfinite(norm + loss):
            self.optimizer.zero_grad()
            self.skips += 1
            if self.skips >= MAX_SKIPS:
                raise Diverged(f"the loss or the gradient was not finite {self.skips} times in a row")
            console.warn("the loss or the gradient is not finite: this update is skipped")
            return
        self.skips = 0
        limit = self._config.optimizer.max_grad_norm
        clipping = 1.0
        if limit is not None and norm > limit:
            clipping = limit / (norm + 1e-6)
        self.optimizer.step(grad_scale=clipping / self._scale)
        if self.scale is not None:
            self.scale.count_update()

    def _step_in_backward(self, batch: Batch, fed: Batch, loss: LossFunction, per: Per) -> tuple[Metrics, float]:
        """Update each weight as soon as it has its gradient, and return the metrics and the norm.

        Only one gradient is then alive at a time. The price is one micro-batch, and no second try.
        """
        squares = torch.zeros((), device=self.runtime.device)

        def update(weight: nn.Parameter) -> None:
            assert weight.grad is not None
            squares.add_(_sum_of_squares([weight.grad], squares.device))
            self.optimizer.step([weight])

        hooks = [weight.register_post_accumulate_grad_hook(update) for weight in self.optimizer.parameters.values()]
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
        norm = math.sqrt(squares)
        if not math.isfinite(norm):
            raise Diverged("a gradient is not finite, and optimizer.in_backward cannot take back an update")
        return self._means(sums), norm

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"skips": self.skips, "loss_scale": asdict(self.scale) if self.scale else None}
        if self.activations != self._asked_activations:
            state["activations"] = {"asked": list(self._asked_activations), "used": list(self.activations)}
        return state

    def load_activations(self, state: dict[str, Any]) -> None:
        """Go on with what running out of memory has led to, since tiles round differently."""
        saved = state.get("activations")
        if saved and saved["asked"] == list(self._asked_activations):
            self._hold(Activations(*saved["used"]))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips = state["skips"]
        if self.scale and state["loss_scale"]:  # `auto` can mean another precision on another card
            self.scale = LossScale(**state["loss_scale"])


def _without(batch: Batch, skipped: Collection[int], per: Per) -> Batch:
    """Return the rows that are to be fed.

    If all are skipped, it is one short completion. That gives the weights a gradient of 0, on which
    momentum and weight decay still act.
    """
    if not skipped:
        return batch
    kept = [row for row in range(len(batch)) if row not in skipped]
    if kept:
        return batch.rows(kept)
    return batch.split(1, whole_rows=per == "row", padded=False)[-1]


def _count(batch: Batch, per: Per) -> Tensor | int:
    """Return the number by which the sum of a step's losses is divided."""
    if per == "token":
        return batch.lengths.sum().clamp(min=1)
    return len(batch) if per == "row" else len(batch.index)


def _check_shape(losses: Tensor, part: Batch, per: Per) -> None:
    shape = {"row": (len(part),), "completion": part.index.shape, "token": part.mask.shape}[per]
    if losses.shape != shape:
        raise MinirlError(f"a loss per {per} must have shape {tuple(shape)}, not {tuple(losses.shape)}")


def _sum_and_count(values: Tensor, part: Batch) -> Tensor:
    """Return the sum of `values` and the number of entries in it. Per-token ones are masked."""
    if values.dim() == 2:
        total = torch.where(part.mask, values.float(), 0).sum()
        return torch.stack([total, part.lengths.sum()])
    count = values.new_full((), values.numel(), dtype=torch.float32)
    return torch.stack([values.float().sum(), count])


def _sums_and_counts_by_row(losses: Tensor, part: Batch) -> Tensor:
    """Return [n, 2]: the sum and the count of the losses of each row or completion."""
    if losses.dim() == 2:
        totals = torch.where(part.mask, losses.float(), 0).sum(1)
        return torch.stack([totals, part.lengths], 1)
    return torch.stack([losses.float(), torch.ones_like(losses, dtype=torch.float32)], 1)


def _sum_of_squares(gradients: list[Tensor], device: torch.device) -> Tensor:
    if gradients and device.type == "cuda":
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).square().sum()
    total = torch.zeros((), device=device)
    for gradient in gradients:
        # By rows, since a CPU's float32 sum over millions of entries would lose the small ones.
        total = total + torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).square().sum()
    return total
