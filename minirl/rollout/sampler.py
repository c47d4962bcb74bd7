"""Sampling as a recipe sees it: a batch of prompts in, and tensors to train on out."""

import contextlib
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl import console, ops, seeds
from minirl.config import Job
from minirl.data.batch import Batch, Example
from minirl.data.cache import Rows
from minirl.engine.generator import ENTROPY, LOGP, VALUE
from minirl.engine.sampling import kept_mass
from minirl.errors import MinirlError
from minirl.metrics import Mean, Metrics, is_standard
from minirl.models.policy import Policy
from minirl.rollout.agent import AGENT_COUNTS
from minirl.rollout.collect import Collector
from minirl.rollout.episode import COUNTS
from minirl.rollout.rewards import add_up_rewards
from minirl.rollout.trajectory import Group, Trajectory, flattened, has_signal, to_example, to_records, varying_share

# The least that a step logs of each.
LOGGED_GROUPS = 2
LOGGED_SAMPLES = 4
MAX_FAILED_ROLLOUTS = 10  # in a row, with nothing to learn from

Score = Callable[[Batch, Callable[[Batch], Tensor]], Tensor]  # `Learner.score`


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
    """Gives a recipe its rollouts, and keeps their random numbers, metrics and logged samples."""

    def __init__(self, collector: Collector, policy: Policy, job: Job, data: Rows, score: Score, steps: int) -> None:
        self.collector = collector
        self._policy = policy
        self._config = job.config
        self._uses = job.uses
        self._data = data
        self._score = score
        self._failed_rollouts = 0
        self._patience = min(MAX_FAILED_ROLLOUTS, max(steps, 2))
        self._evaluated: list[Group] | None = None  # inside `evaluating`

        settings = collector.settings
        self._filters_tokens = settings.top_k is not None or settings.top_p < 1
        if self._filters_tokens:
            console.warn(
                "rollout.top_k and rollout.top_p leave tokens out, which biases the KL and hides their rewards"
            )
        self.begin(0)

    def begin(self, step: int) -> None:
        """Begin a step, whose rollouts draw from random numbers that follow from its number alone."""
        self._rng = seeds.generator(self._config.seed, step, seeds.Stream.ROLLOUT)
        self._rollouts = 0
        self.samples: list[dict[str, Any]] = []  # a few groups of the step's first rollout, to log

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[list[Group]]:
        """Sample at `eval.temperature` inside, and always with the same random numbers.

        The list that it gives gets the groups that are sampled meanwhile.
        """
        self.begin(0)
        self._evaluated = []
        try:
            yield self._evaluated
        finally:
            self._evaluated = None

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
        """Return `group_size` rewarded completions of each prompt.

        With `entropy`, the metrics have its mean over their tokens. For up to `resample` rounds,
        other rows of the data take the places of groups whose rewards are all equal. With
        `mask_truncated`, no token of a completion that was cut off is inside the batch's mask, and
        with `mask_unrated`, none of one that no reward has scored.
        """
        groups, sampled = self._collect_with_signal(prompts.examples, group_size, entropy, resample)
        metrics = self._metrics(sampled)
        if resample:
            metrics["resampled_groups"] = float(len(sampled) - len(groups))
        trajectories = flattened(groups)
        if self._evaluated is not None:
            self._evaluated += sampled[: len(groups)]
        else:
            self._require_scores(trajectories)
            if group_size == 1:
                # A lone completion is compared with the whole batch, so a score that it lacks is
                # filled in from the batch's mean.
                add_up_rewards(trajectories, self.collector.rewards)
        self._rollouts += 1
        if self._rollouts == 1:
            self.samples = to_records(groups[: max(LOGGED_GROUPS, LOGGED_SAMPLES // group_size)])

        batch = Batch([to_example(group) for group in groups], prompts.device)
        scores = self._token_scores(batch, trajectories)
        tokens = sum(trajectory.length for trajectory in trajectories)
        if entropy and tokens:
            metrics["entropy"] = Mean(scores[..., ENTROPY].sum(dtype=float) / tokens, tokens)

        def is_trained(trajectory: Trajectory) -> bool:
            if mask_truncated and trajectory.cut:
                return False
            return not (mask_unrated and math.isnan(trajectory.reward))

        masked = [not is_trained(trajectory) for trajectory in trajectories]
        if any(masked):
            batch = Batch([to_example(group, is_trained) for group in groups], batch.device)
            scores[masked] = 0
        values = None if self._policy.value_head is None else batch.tensor(scores[..., VALUE])
        rewards = batch.tensor([trajectory.reward for trajectory in trajectories])
        return Rollout(batch, batch.tensor(scores[..., LOGP]), values, rewards, metrics)

    def correction(self, rollout: Rollout) -> Callable[[Batch, Tensor], Tensor]:
        """Return a function that gives the importance weights of a part's tokens.

        It takes the part and its log-probs under the policy before the first update, and its result
        multiplies their losses. Call this before that update.
        """
        sampler_differs = self._filters_tokens or self._policy.is_half()
        if self.collector.settings.correction == "none" or not sampler_differs:
            return lambda part, logps: torch.ones_like(logps)
        params = self.collector.params()

        def log_kept_mass(part: Batch) -> Tensor:
            return self._policy.map_probabilities(part, lambda probs: kept_mass(probs, params).log())

        drawn_logps = rollout.logps
        if self._filters_tokens:  # the tokens that are kept share the probability of the others
            drawn_logps = drawn_logps - self._score(rollout.batch, log_kept_mass)
        return lambda part, logps: ops.importance_weights(logps, drawn_logps[part.index])

    def log_advantages(self, advantages: Tensor) -> None:
        """Show an advantage for each completion of the latest rollout beside its logged samples."""
        if self._rollouts == 1:
            for sample, advantage in zip(self.samples, advantages.flatten().tolist(), strict=False):
                sample["advantage"] = advantage

    @property
    def _temperature(self) -> float | None:
        """The temperature that takes the place of the rollout's just now, if any."""
        return None if self._evaluated is None else self._config.eval.temperature

    def _collect(self, rows: list[Example], n: int, entropy: bool) -> list[Group]:
        return self.collector.at(self._temperature).collect(rows, n, self._rng, entropy=entropy)

    def _collect_with_signal(
        self, rows: list[Example], n: int, entropy: bool, rounds: int
    ) -> tuple[list[Group], list[Group]]:
        """Return a group for each row's place, and all that were sampled, the replaced ones too."""
        groups = self._collect(rows, n, entropy)
        sampled = list(groups)
        spare_rows = self._other_rows(rows)
        for _ in range(rounds):
            places = [place for place, group in enumerate(groups) if not has_signal(group)]
            if not places:
                break
            replacements = self._collect(list(islice(spare_rows, len(places))), n, entropy)
            sampled += replacements
            for place, group in zip(places, replacements, strict=True):
                groups[place] = group
        return groups, sampled

    def _other_rows(self, taken: list[Example]) -> Iterator[Example]:
        """Yield training rows in a random order without end, first those that are not `taken`."""
        while True:
            for number in self._rng.permutation(len(self._data)):
                (row,) = self._data.take([number])
                if row not in taken:
                    yield row
            taken = []

    def _token_scores(self, batch: Batch, trajectories: list[Trajectory]) -> np.ndarray:
        """Return [N, T, 3]: each token's log-prob, a shared critic's value, and the entropy."""
        settings = self.collector.settings
        is_tempered = settings.at(self._temperature).temperature != settings.temperature
        # In episodes, the sampler's last digits depend on which were decoded together, and so on
        # the timing of their calls. Where a run can be exact, a pass of its own makes it so.
        is_timing_dependent = self.collector.has_episodes and self._policy.is_exact()
        if is_tempered or is_timing_dependent:
            return self._score(batch, self._outputs).cpu().numpy()

        scores = np.zeros((len(trajectories), batch.width, 3), np.float32)
        ends = [len(completion) for row in batch.examples for completion in row.completions]
        for number, (trajectory, end) in enumerate(zip(trajectories, ends, strict=True)):
            scores[number, end - len(trajectory.tokens) : end] = trajectory.scores
        return scores

    def _outputs(self, part: Batch) -> Tensor:
        logps, entropy, values = self._policy.outputs(part)
        return torch.stack([logps, logps if values is None else values, entropy], 2)

    def _require_scores(self, trajectories: list[Trajectory]) -> None:
        """Stop a run whose rollouts have given nothing to learn from for too long."""
        if all(trajectory.ended == "failed" for trajectory in trajectories):
            key = "rollout.agent" if self.collector.agent else "rollout.environment"
            cause = f"{key} has failed in every episode"
            advice = "The first warnings have the cause"
        elif self._uses.rewards and all(math.isnan(each.reward) for each in trajectories):
            cause = "rewards: none has scored any completion"
            advice = "Read samples.jsonl"
        else:
            self._failed_rollouts = 0
            return
        self._failed_rollouts += 1
        if self._failed_rollouts >= self._patience:
            raise MinirlError(
                f"{cause} of the last {self._failed_rollouts} rollouts, so there is nothing to learn from. {advice}"
            )
        if self._failed_rollouts == 1:
            console.warn(f"{cause} of this rollout. After {self._patience} such in a row, the run stops")

    def _metrics(self, groups: list[Group]) -> Metrics:
        metrics: Metrics = {}
        for name, values in self._logged_values(flattened(groups)).items():
            count = np.isfinite(values).sum()
            if count:
                metrics[name] = Mean(np.nanmean(values, dtype=float), count)

        rewards = np.array([[trajectory.reward for trajectory in group] for group in groups])
        if isinstance(metrics.get("reward"), Mean):
            rows = [(np.nansum(group), np.isfinite(group).sum()) for group in rewards]
            metrics["reward"] = Mean(metrics["reward"], np.isfinite(rewards).sum(), rows)
        # This is a plain number, so it counts as 0 in a chunk of an evaluation that lacks it.
        if self.collector.rewards and np.isnan(rewards).any():
            metrics["unrated_fraction"] = float(np.isnan(rewards).mean())

        if self.collector.agent:
            # The share of the turns after an episode's first that began a further segment.
            later_turns = sum(max(each.counts["turns"] - 1, 0) for each in flattened(groups))
            forks = sum(len(each.forks) for each in flattened(groups))
            metrics["fork_fraction"] = Mean(forks / max(later_turns, 1), max(later_turns, 1))

        if self._evaluated is None:
            for name, reward in self.collector.rewards.items():
                share = varying_share(groups, name)
                if reward.weight and share is not None:
                    metrics[f"reward_varies/{name}"] = share
        return metrics

    def _logged_values(self, trajectories: list[Trajectory]) -> dict[str, list[Any]]:
        """Return the values whose means are logged, by the name of their metric."""
        values: dict[str, list[Any]] = {"reward": [each.reward for each in trajectories]}
        for name in self.collector.rewards:
            values[f"reward/{name}"] = [each.rewards[name] for each in trajectories]
        values["completion_length"] = [each.length for each in trajectories]
        values["cut_fraction"] = [each.cut for each in trajectories]
        if self.collector.has_episodes:
            values["turns"] = [each.counts["turns"] for each in trajectories]
            for name in (*COUNTS, *AGENT_COUNTS) if self.collector.agent else COUNTS:
                values[f"episodes/{name}"] = [each.counts[name] for each in trajectories]

        # What a reward function logs must not take the place of another metric.
        taken = {*values, *self._uses.metrics}
        for trajectory in trajectories:
            parts = [(f"reward/{name}", value) for name, value in trajectory.own_reward_parts.items()]
            for name, value in parts + trajectory.logged:
                free_name = f"logged/{name}" if name in taken or is_standard(name) else name
                values.setdefault(free_name, []).append(value)
        return values
