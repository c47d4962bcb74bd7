"""What the online recipes share: sampling and rewarding a batch, and the updates made from it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from minirl.batch import Batch
from minirl.data import Renderer
from minirl.example import Example
from minirl.learner import Learner, Metrics, Per, Size
from minirl.models.policy import Policy
from minirl.rewards import Reward, Sample, rate
from minirl.runtime import Runtime
from minirl.sampler import Generation, Sampling, sample, uniforms
from minirl.settings import RolloutSettings

LOGGED_SAMPLES = 4  # per step


class Rollout(NamedTuple):
    batch: Batch  # the prompts, with their completions
    logps: Tensor  # [N, T], the sampler's
    values: Tensor | None  # [N, T], a shared critic's
    rewards: Tensor  # [N], after penalties. NaN where every reward declined
    metrics: Metrics


class _Outcome(NamedTuple):
    ids: list[int]
    text: str
    finished: bool
    logps: list[float]
    values: list[float] | None
    rewards: tuple[float, ...]


def end_ids(policy: Policy) -> list[int]:
    """Every token that the tokenizer, its template or the model's configs count as an end."""
    ids = set(Renderer(policy.tokenizer).end_ids)
    for config in policy.model.config.get_text_config(), getattr(policy.model, "generation_config", None):
        named = getattr(config, "eos_token_id", None)
        ids.update(named if isinstance(named, list | tuple) else [] if named is None else [named])
    return sorted(ids)


def completion_text(tokenizer: Any, example: Example, ids: list[int], ends: list[int]) -> str:
    """Plain text is decoded after its prompt, since some tokenizers drop a space at the start."""
    lead = example.prompt[-4:] if isinstance(example.source, str) else []
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    own = ids[:-1] if ids and ids[-1] in ends else ids
    before, after = tokenizer.decode(lead, **options), tokenizer.decode(lead + own, **options)
    return after.removeprefix(before) if after.startswith(before) else tokenizer.decode(own, **options)


def complete(policy: Policy, prompts: list[list[int]], draws: Tensor, how: Sampling, size: Size) -> Generation:
    return size.fit(lambda: sample(policy, prompts, draws, how, size.value), len(prompts), 1)


class Sampler:
    """Completes prompts and rewards the completions."""

    def __init__(
        self,
        policy: Policy,
        settings: RolloutSettings,
        rewards: dict[str, tuple[Reward, float]],
        runtime: Runtime,
        size: Size,
        seed: Callable[[], tuple[int, ...]],
    ) -> None:
        self._policy, self._settings, self.rewards, self._runtime = policy, settings, rewards, runtime
        self.complete: Callable[..., Generation] = partial(complete, policy, size=size)
        self._seed, self.ends = seed, end_ids(policy)
        s, stops = settings, self.ends + settings.stop_token_ids
        self.how = Sampling(s.max_new_tokens, s.temperature, s.top_k, s.top_p, stops, s.stop, policy.tokenizer)
        self.latest: list[dict[str, Any]] = []  # a few samples of the last rollout, to log

    def rollout(self, prompts: Batch, *, group_size: int = 1) -> Rollout:
        """`group_size` completions for each prompt. The same step always draws the same random numbers."""
        runtime, settings = self._runtime, self._settings
        draws = uniforms(len(prompts) * group_size, settings.max_new_tokens, *self._seed())
        own = [n for n in range(len(draws)) if n // group_size % runtime.world == runtime.rank]
        examples = [prompts.examples[n // group_size] for n in own]
        gathered = runtime.gather(list(zip(own, self._outcomes(examples, draws[own]) if own else [], strict=True)))
        outcomes = [outcome for _, outcome in sorted(gathered)]

        groups = (outcomes[start : start + group_size] for start in range(0, len(outcomes), group_size))
        examples = [replace(e, completions=[o.ids for o in g]) for e, g in zip(prompts.examples, groups, strict=True)]
        batch = Batch(examples, prompts.device)
        each = np.array([outcome.rewards for outcome in outcomes])
        total = np.nansum(each * [weight for _, weight in self.rewards.values()], axis=1)
        total[np.isnan(each).all(1)] = math.nan
        lengths, cut = np.array([len(o.ids) for o in outcomes]), np.array([not o.finished for o in outcomes])
        total -= settings.missing_end_penalty * cut + settings.short_penalty * (lengths < settings.min_length)

        logged = {"reward": total} | {f"reward/{name}": each[:, i] for i, name in enumerate(self.rewards)}
        metrics = {name: float(np.nanmean(x)) for name, x in logged.items() if not np.isnan(x).all()}
        metrics |= {"completion_length": float(lengths.mean()), "cut_fraction": float(cut.mean())}
        if np.isnan(total).any():
            metrics["unrated_fraction"] = float(np.isnan(total).mean())
        self.latest = [
            {"prompt": example.source, "completion": outcomes[n].text, "reward": total[n]}
            for example, n in zip(examples[:LOGGED_SAMPLES], range(0, len(outcomes), group_size), strict=False)
        ]

        def tensor(rows: list[Any]) -> Tensor:
            return batch.tensor([row[: batch.width] for row in rows])

        values = None if outcomes[0].values is None else tensor([o.values for o in outcomes])
        return Rollout(batch, tensor([o.logps for o in outcomes]), values, batch.tensor(total), metrics)

    def _outcomes(self, examples: list[Example], draws: Tensor) -> list[_Outcome]:
        with self._runtime.phase("rollout"):
            made = self.complete([e.prompt for e in examples], draws, self.how)
            samples = [
                Sample(example, ids, completion_text(self._policy.tokenizer, example, ids, self.ends))
                for example, ids in zip(examples, made.completions(), strict=True)
            ]
        with self._runtime.phase("reward"):
            rewards = zip(*(rate(name, reward, samples) for name, (reward, _) in self.rewards.items()), strict=True)
        values = [None] * len(samples) if made.values is None else made.values.tolist()
        columns: Any = zip(samples, made.finished.tolist(), made.logprobs.tolist(), values, rewards, strict=True)
        return [_Outcome(sample.ids, sample.text, *rest) for sample, *rest in columns]


# Like a LossFunction. It is also given the rollout's log-probs for its part, or None while the policy has not moved.
ClippedLoss = Callable[[Batch, Tensor | None], tuple[Tensor, dict[str, Tensor]]]


def train_on(
    rollout: Rollout,
    loss: ClippedLoss,
    policy: Policy,
    learner: Learner,
    seed: tuple[int, ...],
    per: Per,
    epochs: int,
    minibatches: int,
) -> Metrics:
    batch, shuffler = rollout.batch, np.random.RandomState(seed)
    orders = [shuffler.permutation(len(batch)) for _ in range(epochs)]
    cuts = min(minibatches, len(batch))  # an epoch's last batch can be short
    plan = [batch.rows(sorted(rows.tolist())) for order in orders for rows in np.array_split(order, cuts)]
    old = rollout.logps
    if len(plan) > 1 and policy.is_half():
        # In half precision the sampler's rounding differs from training's by enough to be mistaken for a change.
        old = learner.score(batch, policy.logprobs)
    reports: dict[str, list[float]] = defaultdict(list)
    for i, minibatch in enumerate(plan):
        metrics = learner.step(minibatch, lambda part: loss(part, old[part.index] if i else None), per=per)  # noqa: B023
        for name, value in metrics.items():
            reports[name].append(value)
    return {name: sum(values) / len(values) for name, values in reports.items()}
