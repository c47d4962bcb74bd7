"""`Run`: what a recipe may ask for, and nothing else. Every member is public."""

from collections.abc import Callable, Collection
from typing import Any, Literal

from minirl.data.batch import Batch
from minirl.metrics import Metrics
from minirl.models.policy import Policy
from minirl.models.scorer import Embedder, Scorer
from minirl.models.source import ModelSource
from minirl.rollout.sampler import Rollout, Sampler
from minirl.train import rollout_updates
from minirl.train.learner import Per
from minirl.train.reference import Reference
from minirl.train.trainer import Trainer


class Run:
    """Models may be asked for in any order. Those that train are saved and resumed for the recipe."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._models = trainer, trainer.models
        self.config, self.learner, self.tokenizer = trainer.config, trainer.learner, trainer.tokenizer
        self.data, self.eval_data, self.max_length = trainer.data, trainer.eval_data, trainer.max_length

    @property
    def step(self) -> int:
        """The step that is being taken, counted from 1. In an evaluation, the steps done."""
        return self._trainer.progress.step

    @property
    def state(self) -> dict[str, Any]:
        """The recipe's own JSON values. They are saved with each checkpoint, and restored after its `__init__`."""
        return self._trainer.progress.recipe_state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self._trainer.progress.recipe_state = value

    def source(self, name: str, key: str) -> ModelSource:
        """A model by name, with the config key to blame if it cannot be loaded."""
        return self._models.source(name, key)

    def policy(self) -> Policy:
        """`model.name` as a language model to train, at `rollout.temperature`. It is saved as `policy/`."""
        return self._models.add_policy()

    def reward_model(self) -> Scorer:
        """`model.name` with a head that scores a completion, to train. It is saved as `reward/`."""
        return self._models.add_reward_model()

    def critic(
        self,
        policy: Policy,
        mode: Literal["shared", "separate"],
        *,
        start: ModelSource | None = None,
        lr: float | None = None,
    ) -> Scorer | None:
        """A critic to train, saved as `value/`. A shared one is a head whose values come with the policy's outputs."""
        return self._models.add_critic(policy, mode, start, lr)

    def reference(self, policy: Policy, *, also: Callable[[Batch], Batch] | None = None) -> Reference:
        """The starting policy's log-probs on the data, and on the rows that `also` makes of each batch."""
        return self._trainer.add_reference(policy, also)

    def frozen_copy(self, policy: Policy) -> Policy:
        """The starting policy as a model, for completions that are not known in advance."""
        return self._models.add_frozen_copy(policy)

    def frozen_model(self, source: ModelSource) -> Policy:
        """Another language model with the policy's tokenizer, such as a teacher, at `rollout.temperature`."""
        return self._models.add_frozen_model(source)

    def embedder(self, source: ModelSource) -> Embedder:
        """An encoder that gives a vector for each row's prompt."""
        return self._models.add_embedder(source)

    def sampler(self, policy: Policy) -> Sampler:
        """Samples as the config's `rollout` says, and scores with its `rewards`."""
        return self._trainer.add_sampler(policy)

    def train_on(
        self,
        sampled: Rollout,
        loss: rollout_updates.ClippedLoss,
        *,
        per: Per,
        epochs: int = 1,
        minibatches: int = 1,
        skip: Collection[int] = (),
    ) -> Metrics:
        """`epochs` x `minibatches` updates from one rollout. The metrics are their mean. `skip` is as in a step.

        There is no update if the run has rewards and none of them has scored any completion.
        """
        assert self._models.policy is not None
        plan = rollout_updates.minibatches(sampled.batch, epochs, minibatches, self.config.seed, self.step)
        return rollout_updates.train(sampled, plan, loss, per, skip, self._models.policy, self.learner)
