"""Rollouts: a batch of prompts, completed and rewarded."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl import console, ops, seeds
from minirl.config.settings import Config
from minirl.data.batch import Batch, Example
from minirl.data.cache import Rows
from minirl.engine.sampling import kept_mass
from minirl.errors import MinirlError
from minirl.metrics import Mean, Metrics
from minirl.rollout.episode import COUNTS
from minirl.rollout.groups import Group, sample_groups, samples, totals, varying_share
from minirl.rollout.outcomes import OutcomeMaker

LOGGED_GROUPS, LOGGED_SAMPLES = 2, 4  # the least that a step logs of each
MAX_FAILED_ROLLOUTS = 10  # in a row, with nothing to learn from
# The names that the loop and the recipes give to metrics. One that a reward logs must not take such a place.
_TAKEN = re.compile(
    r"step|lr|loss|grad_norm|kl|entropy|ratio|skipped|sampler_gap|(eval|time|reward_varies)/.*"
    r"|resampled_groups|loss_scale|teacher_kl"
    r"|(policy|value)_loss|(clip|equal_group|unrated)_fraction|kl_coef|step_seconds|tokens_per_second|peak_memory_gb"
)

Score = Callable[[Batch, Callable[[Batch], Tensor]], Tensor]  # a function of a batch, in micro-batches


class Rollout(NamedTuple):
    batch: Batch  # the prompts, with their completions
    logps: Tensor  # [N, T], the sampler's
    values: Tensor | None  # [N, T], a shared critic's
    rewards: Tensor  # [N], after penalties. NaN where no reward applied
    metrics: Metrics

    @property
    def unrated(self) -> bool:
        """Whether there are rewards, and no completion has a score from them."""
        return self.metrics.get("unrated_fraction") == 1


class Sampler:
    def __init__(
        self, maker: OutcomeMaker, config: Config, data: Rows, score: Score, *, steps: int, needs_rewards: bool
    ) -> None:
        self._filters = config.rollout.top_k is not None or config.rollout.top_p < 1
        if self._filters:
            console.warn(
                "rollout.top_k and rollout.top_p leave tokens out, which biases the KL and hides their rewards"
            )
        self.maker, self._seed, self._data, self._score = maker, config.seed, data, score
        self._failed, self._evaluation_maker = 0, maker.at(config.eval.temperature)
        self._patience = min(MAX_FAILED_ROLLOUTS, max(steps, 2))
        self._needs_rewards = needs_rewards
        self.begin(0)

    def begin(self, step: int) -> None:
        """The same step always draws the same random numbers. Each of its rollouts takes the next ones."""
        self._generator = seeds.generator(self._seed, step, seeds.Stream.ROLLOUT)
        self._evaluating = False
        self._samples: list[dict[str, Any]] = []
        self._rollouts = 0
        self.evaluated: list[Group] = []  # what an evaluation has sampled, until the next step begins

    def begin_evaluation(self) -> None:
        """Every evaluation draws the same random numbers, and samples at `eval.temperature`."""
        self.begin(0)
        self._evaluating = True

    def take_samples(self) -> list[dict[str, Any]]:
        """A few whole groups of the step's first rollout, to log once."""
        logged, self._samples = self._samples, []
        return logged

    def log_advantages(self, advantages: Tensor) -> None:
        """Show `advantages`, one for each completion of the latest rollout, beside the samples that are logged."""
        if self._rollouts == 1:
            for sample, advantage in zip(self._samples, advantages.flatten().tolist(), strict=False):
                sample["advantage"] = advantage

    def rollout(
        self,
        prompts: Batch,
        *,
        group_size: int = 1,
        entropy: bool = False,
        resample: int = 0,
        mask_truncated: bool = False,
        mask_unrated: bool = False,
    ) -> Rollout:
        """`group_size` completions for each prompt. With `entropy`, the metrics have its mean over their tokens.

        For up to `resample` rounds, other rows of the data take the places of groups whose rewards are all equal.
        With `mask_truncated`, no token of a completion that was cut off is inside the batch's mask, and with
        `mask_unrated`, none of one that no reward has scored.
        """
        self.maker.context.metrics.clear()
        groups = self._groups(prompts.examples, group_size, entropy)
        sampled, spare = list(groups), self._other_rows(prompts.examples)
        for _ in range(resample):
            if not (places := [place for place, group in enumerate(groups) if not group.teaches]):
                break
            sampled += self._groups(list(islice(spare, len(places))), group_size, entropy)
            for place, group in zip(places, sampled[-len(places) :], strict=True):
                groups[place] = group
        if not self._evaluating:
            self._require_signal(groups)
        if group_size == 1 and not self._evaluating:  # a completion is then compared with the whole batch
            sums = totals([outcome for group in groups for outcome in group.outcomes], self.maker)
            groups = [
                group._replace(rewards=total - group.penalties) for group, total in zip(groups, sums, strict=True)
            ]
        metrics = self._metrics(sampled)
        metrics |= {"resampled_groups": float(len(sampled) - len(groups))} if resample else {}
        self._rollouts += 1
        if self._rollouts == 1:
            self._samples = samples(groups[: max(LOGGED_GROUPS, LOGGED_SAMPLES // group_size)], self.maker.rewards)
        if self._evaluating:
            self.evaluated += sampled[: len(groups)]

        batch, scores = self._scored(groups, prompts.device)
        if entropy and (tokens := sum(each.sampled.sum() for group in groups for each in group.outcomes)):
            metrics["entropy"] = Mean(scores[..., 2].sum(dtype=float) / tokens, tokens)
        given = np.concatenate([group.rewards for group in groups])
        cut = np.array([each.cut for group in groups for each in group.outcomes])
        if (masked := (cut & mask_truncated) | (np.isnan(given) & mask_unrated)).any():
            examples = [group.as_example(without_cut=mask_truncated, without_unrated=mask_unrated) for group in groups]
            batch = Batch(examples, batch.device)
            scores[masked] = 0
        values = None if self.maker.completer.engine.policy.value_head is None else batch.tensor(scores[..., 1])
        return Rollout(batch, batch.tensor(scores[..., 0]), values, batch.tensor(given), metrics)

    def correction(self, rollout: Rollout) -> Callable[[Batch, Tensor], Tensor]:
        """Return a function that gives the importance weights of a part's tokens, by which to multiply their losses.

        It takes the part and its log-probs under the policy before the first update. Call this before that update.
        """
        completer = self.maker.completer
        policy = completer.engine.policy
        if completer.settings.correction == "none" or not (self._filters or policy.is_half()):
            return lambda part, logps: torch.ones_like(logps)

        def log_kept_mass(part: Batch) -> Tensor:
            return policy.map_probabilities(part, lambda probs: kept_mass(probs, completer.params).log())

        drawn = rollout.logps
        if self._filters:  # the tokens that are kept share the probability of those that are not
            drawn = drawn - self._score(rollout.batch, log_kept_mass)
        return lambda part, logps: ops.importance_weights(logps, drawn[part.index])

    def _other_rows(self, taken: list[Example]) -> Iterator[Example]:
        """Training rows in a random order, first those that the rollout has not had."""
        while True:
            for row in self._generator.permutation(len(self._data)):
                if (example := self._data.take([row])[0]) not in taken:
                    yield example
            taken = []

    def _groups(self, examples: list[Example], size: int, entropy: bool) -> list[Group]:
        maker = self._evaluation_maker if self._evaluating else self.maker
        return sample_groups(maker, examples, size, self._generator, entropy=entropy)

    def _require_signal(self, groups: list[Group]) -> None:
        """Stop a run whose rollouts have given nothing to learn from for too long."""
        if all(outcome.counts.get("failed") for group in groups for outcome in group.outcomes):
            cause, advice = "rollout.environment has failed in every episode", "The first warnings have the cause"
        elif self._needs_rewards and all(np.isnan(group.rewards).all() for group in groups):
            cause, advice = "rewards: none has scored any completion", "Read samples.jsonl"
        else:
            self._failed = 0
            return
        self._failed += 1
        if self._failed >= self._patience:
            raise MinirlError(
                f"{cause} of the last {self._failed} rollouts, so there is nothing to learn from. {advice}"
            )
        if self._failed == 1:
            console.warn(f"{cause} of this rollout. After {self._patience} such in a row, the run stops")

    def _metrics(self, groups: list[Group]) -> Metrics:
        outcomes, total = [o for group in groups for o in group.outcomes], np.concatenate([g.rewards for g in groups])
        logged: dict[str, Any] = {"reward": total}
        logged |= {f"reward/{name}": [o.rewards[i] for o in outcomes] for i, name in enumerate(self.maker.rewards)}
        logged |= {"completion_length": [o.sampled.sum() for o in outcomes], "cut_fraction": [o.cut for o in outcomes]}
        if self.maker.player:
            logged["turns"] = [o.counts["turns"] for o in outcomes]
            logged |= {f"episodes/{name}": [o.counts[name] for o in outcomes] for name in COUNTS}
        theirs = defaultdict(list)
        for name, value in self.maker.runtime.all_gather(self.maker.context.metrics):
            theirs[f"logged/{name}" if name in logged or _TAKEN.fullmatch(name) else name].append(value)
        metrics: Metrics = {
            name: Mean(np.nanmean(x, dtype=float), count)
            for name, x in (logged | theirs).items()
            if (count := np.isfinite(x).sum())
        }
        if self.maker.rewards and np.isnan(total).any():  # where an evaluation's chunk lacks a number, it counts as 0
            metrics["unrated_fraction"] = float(np.isnan(total).mean())
        for column, (name, (_, weight)) in enumerate(() if self._evaluating else self.maker.rewards.items()):
            if weight and (share := varying_share(groups, column)) is not None:
                metrics[f"reward_varies/{name}"] = share
        return metrics

    def _scored(self, groups: list[Group], device: torch.device) -> tuple[Batch, np.ndarray]:
        """The batch, and [N, T, 3]: each token's log-prob, value and entropy."""
        batch, policy = Batch([g.as_example() for g in groups], device), self.maker.completer.engine.policy
        tempered = self._evaluation_maker.completer.settings.temperature != self.maker.completer.settings.temperature
        # In episodes, the sampler's last digits depend on which were decoded together, and so on the calls' timing.
        if (self._evaluating and tempered) or (self.maker.player and policy.is_exact()):

            def outputs(part: Batch) -> Tensor:
                logps, entropy, values = policy.outputs(part)
                return torch.stack([logps, logps if values is None else values, entropy], 2)

            return batch, self._score(batch, outputs).cpu().numpy()
        outcomes = [outcome for group in groups for outcome in group.outcomes]
        stops = [len(completion) for example in batch.examples for completion in example.completions]
        scores = np.zeros((len(outcomes), batch.width, 3), np.float32)
        for row, outcome, stop in zip(scores, outcomes, stops, strict=True):
            row[stop - len(outcome.ids) : stop] = outcome.scores
        return batch, scores
