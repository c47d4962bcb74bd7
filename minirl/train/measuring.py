"""Measuring a run's model, as its weights stand, on the held-out rows and on `eval.sets`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl import console, files, seeds
from minirl.config import schema
from minirl.config.settings import OWN_SET
from minirl.data.batch import Batch, Example
from minirl.data.cache import Rows
from minirl.data.splits import Splits, load_set, split_key
from minirl.errors import InputError
from minirl.eval.statistics import Scores
from minirl.eval.tables import Measured
from minirl.models.policy import Policy
from minirl.rollout.function_reward import FunctionReward
from minirl.rollout.groups import Group, sample_groups
from minirl.rollout.outcomes import OutcomeMaker
from minirl.train import set_metrics
from minirl.train.trainer import Trainer

_ROWS = 256  # that are held as one batch while they are scored


class _Set(NamedTuple):
    rows: Rows
    maker: OutcomeMaker | None = None  # for prompts
    left_out: int = 0  # rows that were trained on


class Measuring:
    """Making it reads the sets and loads what they need, so that a fault shows before any training."""

    def __init__(self, trainer: Trainer, *, trains: bool = True) -> None:
        """Unless the model `trains` or has been trained, it has seen none of the rows."""
        self._trains = trains
        self._trainer, self._config, self._policy = trainer, trainer.config, trainer.models.policy
        self._scorer = trainer.models.trained_networks.get("reward")
        frozen = trainer.models.frozen.items()
        self._teacher = next(
            (each for key, each in frozen if key.endswith(".teacher") and isinstance(each, Policy)), None
        )
        self._maker = trainer.samplers[0].maker if trainer.samplers else None
        self.sets: dict[str, _Set] = {}
        if (own := trainer.splits.eval) is not None and self._can_measure(own):
            self._add(OWN_SET, _Set(own, self._maker))
        with seeds.preserved_globals(trainer.runtime.device):
            named = {name: self._load(name) for name in self._config.eval.sets}
            prompts = [data.train for data in named.values() if data.train.kind == "prompts"]
            if self._maker is None and self._config.rewards and not trainer.job.online:
                if not prompts:
                    raise InputError(f"rewards: {trainer.job.name} needs none, and no set in eval.sets holds prompts")
                if self._policy:
                    self._maker = trainer.outcome_maker(self._policy, Splits(Rows.concatenated(prompts), None, []))
            for name, data in named.items():
                self._add(name, self._named(name, data))

    def _add(self, name: str, found: _Set) -> None:
        rows = self._trainer.untrained(found.rows) if self._trains else found.rows
        if seen := len(found.rows) - len(rows):
            what = "the held-out data" if name == OWN_SET else f"eval.sets.{name}"
            outcome = "they are left out" if rows else "there is no verdict on it"
            console.warn(
                f"{what}: {seen:,} of its {len(found.rows):,} rows have a prompt that is trained on, so {outcome}"
            )
        if rows:
            self.sets[name] = _Set(rows, found.maker, seen)

    def _can_measure(self, rows: Rows) -> bool:
        if self._policy is None:
            return self._scorer is not None and rows.kind == "pairs"
        return rows.kind != "prompts" or bool(self._maker and (self._maker.rewards or self._teacher))

    def _load(self, name: str) -> Splits:
        trainer = self._trainer
        data = load_set(name, self._config, trainer.chat_format, trainer.context_length, online=trainer.job.online)
        network, largest = self._policy or self._scorer, max(part.counts.largest for part in data.parts)
        if network and largest >= network.model.get_input_embeddings().weight.shape[0]:
            token = trainer.tokenizer.convert_ids_to_tokens(largest)
            raise InputError(f"eval.sets.{name} has the token {token}, for which the model has no embedding")
        return data

    def _named(self, name: str, data: Splits) -> _Set:
        if not self._can_measure(data.train):
            need = "A reward model is measured on pairs" if self._policy is None else "Give a reward, as rewards.NAME"
            raise InputError(f"eval.sets.{name} holds {data.train.kind}, and there is nothing to measure. {need}")
        if data.train.kind != "prompts" or self._maker is None:
            return _Set(data.train)
        if self._maker.player and not all(part.chat for part in data.parts):
            raise InputError(f"eval.sets.{name}: tools and environments need conversations. Set its as_chat=true")
        rewards = dict(self._maker.rewards)
        for reward_name, (reward, _) in self._maker.rewards.items():
            if isinstance(reward, FunctionReward) and (lacking := reward.lacks(data)):
                del rewards[reward_name]
                if not rewards:
                    raise InputError(f"eval.sets.{name} has no column `{lacking}`, which {reward.key} needs")
                console.warn(
                    f"eval.sets.{name} has no column `{lacking}`, and so is not given the reward {reward_name}"
                )
        return _Set(data.train, self._maker._replace(rewards=rewards))

    def fingerprint(self) -> str:
        """Of all that the end of a run reports on, other than the weights."""
        trainer = self._trainer
        description, judging = trainer.description(), trainer.config.rewards and not trainer.job.online
        settings = {key: value for key, value in description["config"]["eval"].items() if key != "every"}
        settings["sets"] = {name: {} for name in settings["sets"]}  # their rows count, and not where they lie
        sets = {name: [rows.fingerprint, rows.context_fingerprint] for name, (rows, *_) in self.sets.items()}
        parts = [settings, sets, description["held_out"], description["code"], trainer.models.fingerprints]
        if judging:
            judges = {key: description["config"][key] for key in ("rollout", "rewards")}
            parts.append(schema.map_leaves(judges, lambda _, x: Path(x).name if x in description["paths"] else x))
        return files.digest(json.dumps([trainer.order.steps, *parts]).encode())

    @torch.no_grad()
    def __call__(self) -> dict[str, Measured]:
        measured = {}
        with seeds.preserved_globals(self._trainer.runtime.device):
            for name, (rows, maker, left_out) in self.sets.items():
                console.note(f"measuring on {name}, {len(rows):,} rows")
                metrics, cut = (
                    self._of_prompts(name, rows, maker) if maker and rows.kind == "prompts" else (self._of(rows), 0)
                )
                measured[name] = Measured(self._units(rows), metrics, self._identity(rows), left_out, cut)
        return measured

    def _units(self, rows: Rows) -> Sequence[int]:
        """Rows that share a prompt, unless all do. The windows of running text stand each for itself."""
        keys = rows.column(split_key(self._config.rollout)).tolist()
        return keys if len(set(keys)) > 1 and rows.take([0])[0].source else range(len(rows))

    def _identity(self, rows: Rows) -> dict[str, Any]:
        trainer, identity = self._trainer, {"rows": [rows.kind, files.digest(rows.column("split_key").tobytes())]}
        if rows.kind != "prompts":
            return identity
        tree, settings = trainer.job.tree(), self._config.eval
        teachers = [value for key, value in trainer.models.fingerprints.items() if key.endswith(".teacher")]
        sampling = schema.to_tree(self._config.rollout.at(settings.temperature), lambda x, rule: rule.maths and x)
        world = [tree["rollout"][key] for key in ("tools", "environment")]
        sampling |= {"tools": None, "environment": None, "correction": None, "completions": settings.completions}
        return identity | {"rewards": [tree["rewards"], teachers], "environment": world, "sampling settings": sampling}

    def _summed(self, examples: Sequence[Example] | Rows, function: Callable[[Batch], Tensor]) -> np.ndarray:
        """[2, completions]: `function` summed over each completion's trained tokens, and how many those are."""

        def sums(part: Batch) -> Tensor:
            return torch.stack([function(part).float().where(part.mask.bool(), 0).sum(1), part.mask.sum(1).float()], 1)

        return self._scored(examples, sums).T

    def _scored(self, examples: Sequence[Example] | Rows, function: Callable[[Batch], Tensor]) -> np.ndarray:
        trainer, results = self._trainer, []
        for start in range(0, len(examples), _ROWS):
            span = range(start, min(start + _ROWS, len(examples)))
            some = examples.take(span) if isinstance(examples, Rows) else examples[span.start : span.stop]
            results.append(trainer.learner.score(Batch(some, trainer.runtime.device), function).cpu().double().numpy())
        return np.concatenate(results)

    def _of(self, rows: Rows) -> dict[str, Scores]:
        if self._policy is None:
            scores = self._scored(rows, self._scorer.scores)  # type: ignore[union-attr]
            return {"accuracy": set_metrics.accuracy(scores[::2], scores[1::2])}
        untempered = self._policy.with_model(self._policy.model)
        untempered.temperature = 1.0
        logps, tokens = self._summed(rows, untempered.logprobs)
        if rows.kind == "pairs":
            return set_metrics.of_pairs(logps, tokens)
        if rows.kind == "labelled":
            return set_metrics.of_labelled(logps, tokens, np.asarray(rows.labels, bool), rows.column("origin"))
        return {"perplexity": set_metrics.perplexity(logps, tokens)}

    def _of_prompts(self, name: str, rows: Rows, maker: OutcomeMaker) -> tuple[dict[str, Scores], float]:
        """Return the metrics, and the share of the replies that were cut off."""
        settings, weights = self._config.eval, {name: weight for name, (_, weight) in maker.rewards.items()}
        groups = self._trainer.samplers[0].evaluated if name == OWN_SET else []
        whole = [group.example for group in groups if len(group.outcomes) == settings.completions]
        if not whole or whole != list(rows):
            groups = self._sample(rows, maker.at(settings.temperature), settings.completions)
        metrics = set_metrics.of_groups(groups, weights) if weights else {}
        if weights and settings.temperature != 0:
            greedy = set_metrics.of_groups(self._sample(rows, maker.at(0), 1), weights)
            metrics |= {f"greedy/{metric}": scores for metric, scores in greedy.items()}
        if (teacher := self._teacher) and (policy := self._policy):
            sums = self._summed([group.as_example() for group in groups], lambda part: policy.divergence(part, teacher))
            nats, tokens = sums.reshape(2, len(groups), -1).sum(2)
            metrics["teacher_kl"] = Scores(nats, tokens, lower_is_better=True)
        return metrics, float(np.mean([outcome.cut for group in groups for outcome in group.outcomes]))

    def _sample(self, rows: Rows, maker: OutcomeMaker, size: int) -> list[Group]:
        """With the random numbers of the run's own evaluations, whose samples can therefore stand in."""
        self._trainer.seed_evaluation()
        generator, groups = seeds.generator(self._config.seed, 0, seeds.Stream.ROLLOUT), []
        for chunk in self._trainer.eval_chunks(len(rows)):
            groups += sample_groups(maker, rows.take(chunk), size, generator)
        maker.context.metrics.clear()
        return groups
