"""The one evaluator, which looks at a run's model as its weights stand.

`evaluate` gives a point of the curves, in the recipe's own metrics. `measure` gives scores for each
row of each set, from which the verdicts and rankings follow. `sample` gives a few completions to read.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl import console, files, seeds
from minirl.chat.messages import transcript
from minirl.config import schema
from minirl.config.settings import OWN_SET, RolloutSettings
from minirl.data.batch import Batch, Example
from minirl.data.cache import Rows
from minirl.data.splits import Splits, split_key
from minirl.engine.sampling import uniforms
from minirl.errors import InputError
from minirl.eval import scores
from minirl.eval.statistics import Scores, standard_error
from minirl.eval.tables import Measured
from minirl.images import for_logs, image_tokens
from minirl.metrics import Metrics, pooled
from minirl.models import vocabulary
from minirl.rollout.collect import Collector
from minirl.rollout.rewards import RewardFunction
from minirl.rollout.trajectory import Group, Trajectory, flattened, to_example

if TYPE_CHECKING:
    from minirl.train.trainer import Trainer

# How `sample` samples under a recipe that has no rollouts.
OFFLINE_SAMPLING = RolloutSettings(max_new_tokens=256, temperature=0.7)
_ROWS_AT_ONCE = 256  # that are held as one batch while they are scored


class Evaluation(NamedTuple):
    metrics: Metrics
    groups: list[Group]  # all that was sampled for it
    samples: list[dict[str, Any]]  # a few of those, to log


class EvalSet(NamedTuple):
    rows: Rows
    collector: Collector | None = None  # for prompts
    left_out: int = 0  # rows that were trained on


class Evaluator:
    """Making one reads the sets and loads what they need, so that a fault shows before training."""

    def __init__(self, trainer: "Trainer", *, is_trained: bool = True) -> None:
        """Unless the model `is_trained`, or is about to be, rows of the training data count too."""
        self._trainer = trainer
        self._setup = trainer.setup
        self._config = trainer.config
        self._is_trained = is_trained
        self._policy = trainer.learner.policy
        self._reward_model: Any = trainer.learner.trained.get("reward")
        self._teacher: Any = trainer.learner.frozen.get(trainer.job.uses.teacher or "")
        samplers = trainer.run.samplers
        self._collector = samplers[0].collector if samplers else None

        self.sets: dict[str, EvalSet] = {}
        held_out = trainer.setup.data.eval
        if held_out is not None and self._can_measure(held_out):
            self._add(OWN_SET, held_out, self._collector)
        # Loading a reward may draw random numbers, and `eval.sets` must not change the training.
        with seeds.preserved_globals(trainer.runtime.device):
            self._add_named_sets()

    def _add_named_sets(self) -> None:
        setup = self._setup
        for name, data in setup.eval_sets.items():
            self._check_tokens(name, data)

        # An offline recipe samples nothing itself, so its rewards are only for these sets.
        if self._collector is None and self._config.rewards and not setup.job.online:
            if setup.rewarded_prompts is None:
                raise InputError(f"rewards: {setup.job.name} needs none, and no set in eval.sets holds prompts")
            if self._policy:
                self._collector = setup.collector(self._policy)

        for name, data in setup.eval_sets.items():
            self._add(name, data.train, self._collector_for(name, data))

    def _can_measure(self, rows: Rows) -> bool:
        if self._policy is None:
            return self._reward_model is not None and rows.kind == "pairs"
        if rows.kind != "prompts":
            return True
        return self._collector is not None and bool(self._collector.rewards or self._teacher)

    def _check_tokens(self, name: str, data: Splits) -> None:
        network = self._policy or self._reward_model
        largest = max(part.counts.largest for part in data.parts)
        if network and largest >= vocabulary.size(network.model):
            token = self._setup.chat.tokenizer.convert_ids_to_tokens(largest)
            raise InputError(f"eval.sets.{name} has the token {token}, for which the model has no embedding")

    def _collector_for(self, name: str, data: Splits) -> Collector | None:
        """Return the collector for a set of prompts, with the rewards that its columns allow."""
        key = f"eval.sets.{name}"
        if not self._can_measure(data.train):
            need = "A reward model is measured on pairs" if self._policy is None else "Give a reward, as rewards.NAME"
            raise InputError(f"{key} holds {data.train.kind}, and there is nothing to measure. {need}")
        if data.train.kind != "prompts" or self._collector is None:
            return None
        if self._collector.environments and not all(part.chat for part in data.parts):
            raise InputError(f"{key}: tools and environments need conversations. Set its as_chat=true")

        if self._collector.agent:
            self._collector.agent.check_columns(data)

        rewards = dict(self._collector.rewards)
        for reward_name, (function, _) in self._collector.rewards.items():
            if not isinstance(function, RewardFunction):
                continue
            missing = function.missing_column(data)
            if missing:
                del rewards[reward_name]
                if not rewards:
                    raise InputError(f"{key} has no column `{missing}`, which {function.key} needs")
                console.warn(f"{key} has no column `{missing}`, and so is not given the reward {reward_name}")
        return replace(self._collector, rewards=rewards)

    def _add(self, name: str, rows: Rows, collector: Collector | None) -> None:
        unseen = self._setup.untrained(rows) if self._is_trained else rows
        seen = len(rows) - len(unseen)
        if seen:
            what = "the held-out data" if name == OWN_SET else f"eval.sets.{name}"
            outcome = "they are left out" if unseen else "there is no verdict on it"
            console.warn(f"{what}: {seen:,} of its {len(rows):,} rows have a prompt that is trained on, so {outcome}")
        if unseen:
            self.sets[name] = EvalSet(unseen, collector, seen)

    def _fix_randomness(self) -> None:
        """Give every evaluation the same random numbers and state, so only the model differs."""
        trainer = self._trainer
        seeds.seed_globals(trainer.runtime.device, self._config.seed, 0, seeds.Stream.GLOBALS_IN_EVALUATION)
        trainer.set_trainer_state(steps_done=trainer.order.steps)

    # The curves.

    @torch.no_grad()
    def evaluate(self) -> Evaluation:
        """Return the recipe's metrics on the held-out rows, and note whether they are the best."""
        trainer = self._trainer
        samplers = trainer.run.samplers
        self._fix_randomness()
        with contextlib.ExitStack() as stack:
            sampled = [stack.enter_context(sampler.evaluating()) for sampler in samplers]
            chunks = [(len(batch), trainer.recipe.evaluate(batch)) for batch in trainer.eval_batches()]
        groups = sampled[0] if sampled else []

        summarize = getattr(trainer.recipe, "summarize", dict)
        metrics = {f"eval/{name}": float(value) for name, value in summarize(pooled(chunks)).items()}
        for name in "loss", "reward":
            rows: list[Sequence[float]] = []
            for _, chunk in chunks:
                rows += getattr(chunk.get(name), "rows", ())  # only a `Mean` has them
            error = standard_error(rows)
            if f"eval/{name}" in metrics and not math.isnan(error):
                metrics[f"eval/{name}_stderr"] = error

        reward_scores = {}
        have_one_size = len({len(group) for group in groups}) == 1
        if self._config.eval.best and have_one_size and samplers[0].collector.rewards:
            reward_scores = scores.of_groups(groups, samplers[0].collector.rewards)
        trainer.replace_evaluation(metrics)
        trainer.early_stopping.observe(trainer.run.step, metrics, reward_scores)
        return Evaluation(metrics, groups, trainer.samples())

    # Scores for each row.

    @torch.no_grad()
    def measure(self, evaluation: Evaluation | None = None) -> dict[str, Measured]:
        """Return the scores on each set. An `evaluation` of the same weights lends its samples."""
        measured = {}
        with seeds.preserved_globals(self._trainer.runtime.device):
            for name, (rows, collector, left_out) in self.sets.items():
                console.note(f"measuring on {name}, {len(rows):,} rows")
                if collector is not None and rows.kind == "prompts":
                    at_hand = evaluation.groups if evaluation and name == OWN_SET else []
                    metrics, cut_share = self._score_prompts(rows, collector, at_hand)
                else:
                    metrics = self._score_completions(rows)
                    cut_share = 0.0
                measured[name] = Measured(self._units(rows), metrics, self._conditions(rows), left_out, cut_share)
        return measured

    def _score_completions(self, rows: Rows) -> dict[str, Scores]:
        if self._policy is None:
            rewards = self._scored(rows, self._reward_model.scores)
            return {"accuracy": scores.accuracy(rewards[::2], rewards[1::2])}
        untempered = self._policy.with_model(self._policy.model)
        untempered.temperature = 1.0
        logps, tokens = self._summed(rows, untempered.logprobs)
        if rows.kind == "pairs":
            return scores.of_pairs(logps, tokens)
        if rows.kind == "labelled":
            return scores.of_labelled(logps, tokens, np.asarray(rows.labels, bool), rows.column("origin"))
        return {"perplexity": scores.perplexity(logps, tokens)}

    def _score_prompts(self, rows: Rows, collector: Collector, groups: list[Group]) -> tuple[dict[str, Scores], float]:
        """Return the scores, and the share of completions that were cut off.

        `groups` are used if they are what would be sampled here.
        """
        settings = self._config.eval
        sampled_rows = [group[0].row for group in groups if len(group) == settings.completions]
        if len(groups) != len(rows) or sampled_rows != list(rows):
            groups = self._collect(rows, collector.at(settings.temperature), settings.completions)

        metrics = {}
        if collector.rewards:
            metrics = scores.of_groups(groups, collector.rewards)
        if collector.rewards and settings.temperature != 0:
            greedy = self._collect(rows, collector.at(0), 1)
            for name, greedy_scores in scores.of_groups(greedy, collector.rewards).items():
                metrics[f"greedy/{name}"] = greedy_scores
        if self._teacher and self._policy:
            divergence = partial(self._policy.divergence, teacher=self._teacher)
            sums = self._summed([to_example(group) for group in groups], divergence)
            nats, tokens = sums.reshape(2, len(groups), -1).sum(2)
            metrics["teacher_kl"] = Scores(nats, tokens, lower_is_better=True)
        return metrics, float(np.mean([trajectory.cut for trajectory in flattened(groups)]))

    def _collect(self, rows: Rows, collector: Collector, n: int) -> list[Group]:
        """Sample with the random numbers of `evaluate`, whose samples can therefore stand in."""
        self._fix_randomness()
        rng = seeds.generator(self._config.seed, 0, seeds.Stream.ROLLOUT)
        groups = []
        for chunk in self._trainer.eval_chunks(len(rows)):
            groups += collector.collect(rows.take(chunk), n, rng)
        return groups

    def _summed(self, rows: Iterable[Example], function: Callable[[Batch], Tensor]) -> np.ndarray:
        """Return [2, completions]: `function` summed over the trained tokens, and their number."""

        def sums(part: Batch) -> Tensor:
            totals = function(part).float().where(part.mask, 0).sum(1)
            return torch.stack([totals, part.lengths.float()], 1)

        return self._scored(rows, sums).T

    def _scored(self, rows: Iterable[Example], function: Callable[[Batch], Tensor]) -> np.ndarray:
        trainer = self._trainer
        remaining = iter(rows)
        results = []
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            result = trainer.learner.score(Batch(some, trainer.runtime.device), function)
            results.append(result.cpu().double().numpy())
        return np.concatenate(results)

    def _units(self, rows: Rows) -> Sequence[int]:
        """Return a number for each row, which is the same for rows that are not independent.

        Those are the rows of one prompt, unless all have the same. Running text has no prompts.
        """
        keys = rows.column(split_key(self._config.rollout)).tolist()
        has_prompts = bool(rows.take([0])[0].source)
        return keys if has_prompts and len(set(keys)) > 1 else range(len(rows))

    def _conditions(self, rows: Rows) -> dict[str, Any]:
        """Return all that two runs must share for their scores on these rows to be compared."""
        conditions: dict[str, Any] = {"rows": [rows.kind, files.digest(rows.column("split_key").tobytes())]}
        if rows.kind != "prompts":
            return conditions
        job = self._trainer.job
        tree = job.tree()
        settings = self._config.eval
        sampling = schema.to_tree(self._config.rollout.at(settings.temperature), lambda x, rule: rule.maths and x)
        sampling |= {"correction": None, "completions": settings.completions}
        conditions["rewards"] = [tree["rewards"], self._setup.fingerprints.get(job.uses.teacher or "")]
        conditions["environment"] = [tree["rollout"][key] for key in ("tools", "environment", "agent")]
        conditions["sampling settings"] = sampling
        return conditions

    def fingerprints(self) -> dict[str, Any]:
        """Return those of the sets' rows and of the models, on which the scores depend."""
        sets = {name: [each.rows.fingerprint, each.rows.context_fingerprint] for name, each in self.sets.items()}
        return {"sets": sets, "models": self._setup.fingerprints}

    # Samples to read.

    def sample(self) -> list[Trajectory]:
        """Return completions of `eval.samples` prompts, always with the same random numbers."""
        setup = self._setup
        count = self._config.eval.samples
        if self._policy is None or not count:
            return []
        settings = self._config.rollout
        room = setup.max_length
        if not self._trainer.run.samplers:
            # data.max_length bounds the rows that are trained on, and not what the model can say.
            room = min(room + OFFLINE_SAMPLING.max_new_tokens, setup.context_length)
            settings = replace(OFFLINE_SAMPLING, max_new_tokens=min(OFFLINE_SAMPLING.max_new_tokens, room // 2))
        new_tokens = min(settings.max_new_tokens, room - 1)

        rows = self._rows_to_sample(count, room - new_tokens)
        if not rows:
            return []
        rng = seeds.generator(self._config.seed, 0, seeds.Stream.COMPARISON)
        settings = replace(settings, max_new_tokens=new_tokens)
        collector = setup.collector(self._policy, rewards={})
        collector = replace(collector, settings=settings, rewards={})  # nor the environment's
        return collector.play(rows, uniforms(len(rows), new_tokens, rng), self._config.seed)

    def _rows_to_sample(self, count: int, room: int) -> list[Example]:
        """Return the first rows with different prompts that fit, or else with their starts cut."""
        data = self._setup.held_out or self._setup.data.train
        rows = data.take(range(min(len(data), 8 * count)))
        if not self._config.rollout.has_episodes:  # there, other columns can make one prompt several tasks
            rows = list({tuple(row.prompt): row for row in rows}.values())
        fitting = [row for row in rows if len(row.prompt) <= room]
        cut = [replace(row, prompt=row.prompt[-room:]) for row in rows if not image_tokens(row.prompt)]
        return fitting[:count] or cut[:count]


def side_by_side(before: list[Trajectory], after: list[Trajectory]) -> list[dict[str, Any]]:
    """Return two results of `Evaluator.sample` as the records of `comparison.json`."""
    records = []
    for old, new in zip(before, after, strict=True):
        both = {"before": old, "after": new}
        texts = {when: transcript(trajectory.completion) for when, trajectory in both.items()}
        cut = [when for when, trajectory in both.items() if trajectory.cut]
        records.append({"prompt": for_logs(old.source), **texts, "cut": cut})
    return records
