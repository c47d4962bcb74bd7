"""`Run` is all that a recipe sees of minirl. docs/custom-recipes.md describes its members."""

import importlib.metadata
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from minirl import __version__, console, seeds
from minirl.data.batch import Batch
from minirl.metrics import Metrics
from minirl.models import quantization, vocabulary
from minirl.models.load import add_end_tokens, check_critic, check_vocabulary, critic_like, frozen_copy
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.scorer import Embedder, Scorer
from minirl.models.source import ModelSource
from minirl.models.vocabulary import TokenUse
from minirl.rollout.sampler import Rollout, Sampler
from minirl.train.learner import Per
from minirl.train.reference import Reference
from minirl.train.setup import Setup

# A loss function that also gets the rollout's log-probs for its part, or None while the policy has
# not moved since the rollout.
ClippedLoss = Callable[[Batch, Tensor | None], tuple[Tensor, dict[str, Tensor]]]


class Run:
    """Gives a recipe its models, its data and the learner.

    Models that train are saved and resumed for the recipe. Each model is the same whatever was
    asked for before it, since only the policy's new weights advance the global random generators.
    """

    def __init__(self, setup: Setup, steps: int) -> None:
        self.config = setup.config
        self.tokenizer = setup.chat.tokenizer
        self.max_length = setup.max_length
        self.data = setup.data.train
        self.eval_data = setup.held_out
        self.learner = setup.learner
        self.step = 0  # the one being taken, counted from 1. In an evaluation, the steps done
        self.state: dict[str, Any] = {}  # the recipe's JSON values, restored after its `__init__`

        # What the recipe has asked for that the trainer must prepare.
        self.references: list[Reference] = []
        self.samplers: list[Sampler] = []

        self._setup = setup
        self._steps = steps
        self._token_use = setup.token_use
        self._rng_after_policy = torch.get_rng_state()

    def source(self, name: str, key: str) -> ModelSource:
        """Return a model's source, with the config key to blame if it cannot be loaded."""
        return self._setup.start.other(name, key)

    def policy(self) -> Policy:
        """Return `model.name` as a language model to train. It is saved as `policy/`."""
        setup = self._setup
        temperature = self.config.rollout.temperature if setup.job.online else 1.0
        policy = setup.load(
            setup.start, "policy", tokenizer=self.tokenizer, tokens=self._token_use, temperature=temperature
        )
        self._rng_after_policy = torch.get_rng_state()
        if setup.is_marked_up:
            add_end_tokens(policy.model, setup.chat.end_ids)
        self.learner.add_trained("policy", policy)
        self._describe("policy", policy, setup.start)
        return policy

    def reward_model(self) -> Scorer:
        """Return `model.name` with a scoring head, to train. It is saved as `reward/`."""
        setup = self._setup
        ending = setup.chat.ending if setup.data.chat else ()
        with seeds.preserved_globals(setup.runtime.device):
            seeds.seed_globals(setup.runtime.device, self.config.seed)
            scorer = setup.load(setup.start, "reward", tokenizer=self.tokenizer, tokens=self._token_use, ending=ending)
        self.learner.add_trained("reward", scorer)
        self._describe("reward", scorer, setup.start)
        return scorer

    def critic(
        self,
        policy: Policy,
        mode: Literal["shared", "separate"],
        *,
        start: ModelSource | None = None,
        lr: float | None = None,
    ) -> Scorer | None:
        """Return a critic to train, which is saved as `value/`.

        A shared one is a head whose values come with the policy's outputs, so None is returned.
        """
        if mode == "shared":
            self.learner.add_trained("value", policy.add_value_head(), lr)
            return None
        if start is None:
            critic = critic_like(policy)
        else:
            check_critic(start, self.tokenizer, self.max_length, self.config.model)
            with seeds.preserved_globals(self._setup.runtime.device):
                torch.set_rng_state(self._rng_after_policy)  # new adapters are drawn on the CPU
                critic = self._setup.load(start, "critic", tokenizer=self.tokenizer, tokens=self._token_use)
            self._describe("value", critic, start)
        self.learner.add_trained("value", critic, lr)
        return critic

    def reference(self, policy: Policy, *, also: Callable[[Batch], Batch] | None = None) -> Reference:
        """Return the starting policy's log-probs on the data, and on the rows that `also` makes."""
        self.learner.require_not_begun("reference")
        runtime = self._setup.runtime
        weights = self._setup.fingerprints["model.name"]
        numerics = runtime.precision, runtime.device.type, self.config.model.quantize, policy.model.dtype
        identity = f"{weights} {numerics} {policy.temperature} {versions()}"
        if quantization.has_packed_experts(policy.model):
            identity += " with packed experts"
        if policy.tower:  # the same tokens can stand for other pixels
            identity += f" {policy.tower.processor.digest}"
        reference = Reference(policy, self.learner, identity, also)
        self.references.append(reference)
        return reference

    def frozen_copy(self, policy: Policy) -> Policy:
        """Return the starting policy as a model, for completions that are not known in advance."""
        self.learner.require_not_begun("frozen")
        copy = frozen_copy(policy, self._setup.start, self.config.model, self._setup.runtime)
        frozen = self.learner.frozen
        self.learner.add_frozen(f"reference {len(frozen) + 1}" if "reference" in frozen else "reference", copy)
        return copy

    def frozen_model(self, source: ModelSource) -> Policy:
        """Return another language model with the policy's tokenizer, such as a teacher."""
        self.learner.require_not_begun("frozen")
        check_vocabulary(source, self.tokenizer, self.max_length)
        # It must be able to read any id that the policy can sample, even one with no token.
        policy_ids = getattr(self._setup.start.config().get_text_config(), "vocab_size", 0)
        with seeds.preserved_globals(self._setup.runtime.device):
            model = self._setup.load(
                source,
                "teacher",
                tokenizer=self.tokenizer,
                tokens=TokenUse(size=policy_ids),
                temperature=self.config.rollout.temperature,
            )
        self.learner.add_frozen(source.key, model)
        return model

    def embedder(self, source: ModelSource) -> Embedder:
        """Return an encoder that gives a vector for each row's prompt."""
        return self._setup.load(source, "encoder")

    def sampler(self, policy: Policy) -> Sampler:
        """Return what samples as the config's `rollout` says, and scores with its `rewards`."""
        collector = self._setup.collector(policy)
        sampler = Sampler(collector, policy, self._setup.job, self.data, self.learner.score, self._steps)
        self.samplers.append(sampler)
        return sampler

    def train_on(
        self,
        sampled: Rollout,
        loss: ClippedLoss,
        *,
        per: Per,
        epochs: int = 1,
        minibatches: int = 1,
        skip: Collection[int] = (),
    ) -> Metrics:
        """Make `epochs` x `minibatches` updates from one rollout, and return their mean metrics.

        `skip` is as in `Learner.step`.
        """
        if sampled.unrated:  # not even momentum and weight decay may move the model then
            return {}
        batch = sampled.batch
        plan = self._minibatches(len(batch), epochs, minibatches)

        old_logps = sampled.logps
        policy = self.learner.policy
        assert policy is not None
        fed = batch.rows(row for row in range(len(batch)) if row not in skip)
        if len(plan) > 1 and fed and policy.is_half():
            # The sampler rounds differently from training, by enough to be mistaken for a change.
            old_logps = old_logps.index_copy(0, fed.index, self.learner.score(fed, policy.logprobs))

        def first_loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            return loss(part, None)

        def later_loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            return loss(part, old_logps[part.index])

        history: dict[str, list[float]] = defaultdict(list)
        for number, rows in enumerate(plan):
            skipped = {place for place, row in enumerate(rows) if row in skip}
            metrics = self.learner.step(batch.rows(rows), later_loss if number else first_loss, per=per, skip=skipped)
            for name, value in metrics.items():
                history[name].append(value)
        return {name: sum(values) / len(values) for name, values in history.items()}

    def _minibatches(self, rows: int, epochs: int, count: int) -> list[list[int]]:
        """Return the rows of each update."""
        rng = seeds.generator(self.config.seed, self.step, seeds.Stream.MINIBATCHES)
        count = min(count, rows)  # the data's last batch can be short
        plan = []
        for _ in range(epochs):
            for minibatch in np.array_split(rng.permutation(rows), count):
                plan.append(sorted(minibatch.tolist()))
        return plan

    def _describe(self, name: str, network: Network, source: ModelSource) -> None:
        """Tell the user what is unusual about how a model trains."""
        for note in source.notes(network.model):
            console.note(f"{name}: {note}")
        rows = vocabulary.of(network.model.get_input_embeddings())
        if rows is None:
            return
        listed = " ".join(map(str, self.tokenizer.convert_ids_to_tokens(rows.ids[:8])))
        if len(rows.ids) > 8:
            listed += f" and {len(rows.ids) - 8:,} more"
        console.note(f"{name}: beside LoRA, the rows of these new or untrained tokens train: {listed}")

        cannot_end_a_turn = name == "policy" and set(rows.ids).intersection(self._setup.chat.end_ids)
        if cannot_end_a_turn and self.data.kind != "completions":
            console.warn(
                "the model has never learned to end a turn under this template, and preferences or rewards alone "
                "will hardly teach it. Train it on the replies first, or keep a likelihood term in the loss"
            )


def versions() -> dict[str, str]:
    """Return the versions of the packages that a run's numbers depend on."""
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")}
    return {"minirl": __version__} | libraries
