"""What a recipe is given: its data, its learner, and models that are saved and resumed for it."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Literal

from minirl import __version__, console, data, memory, rollout
from minirl.batch import Batch
from minirl.errors import InputError
from minirl.example import RowKind
from minirl.learner import Learner, Metrics, Per, Size
from minirl.models import build, sharding
from minirl.models.embedding import Embedder
from minirl.models.head import Head
from minirl.models.loading import Source, context_length
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.scorer import Scorer
from minirl.optimizer import Optimizer, optimizer_class
from minirl.reference import Reference
from minirl.rewards import FunctionReward, ModelReward, Reward
from minirl.runtime import Runtime
from minirl.settings import Config


def tokenizer_and_length(config: Config) -> tuple[Any, int]:
    """The model's tokenizer, and `data.max_length` or the model's context if that is shorter."""
    source = Source(config.model.name, "model.name", config.model.trust_remote_code)
    context, length = context_length(source.config()), config.data.max_length
    if context is not None and context < length:
        console.note(f"data.max_length is {length}, and {source.name} takes {context} tokens: using {context}")
        length = context
    return source.tokenizer(), length


class Run:
    """docs/custom-recipes.md lists the members that recipes may use. The others are the loop's."""

    def __init__(self, config: Config, rows: RowKind, runtime: Runtime) -> None:
        self.config, self.runtime = config, runtime
        optimizer_class(config.optimizer.name)  # a wrong name should not wait for the weights
        if config.optimizer.in_backward and runtime.world > 1:
            raise InputError("optimizer.in_backward would step before the processes have added up their gradients")
        if config.model.shard and runtime.world == 1:
            raise InputError("model.shard needs several processes. Start them with torchrun")
        self.tokenizer, self.max_length = tokenizer_and_length(config)
        lengths = {"max_length": self.max_length, "reserve": config.rollout.max_new_tokens}
        self.data, self.eval_data = data.load(config.data, rows, self.tokenizer, seed=config.seed, **lengths)
        self.chat = not isinstance(self.data.take([0])[0].source, str)
        self.versions = {"minirl": __version__} | {name: version(name) for name in ("torch", "transformers", "peft")}
        self.learner = Learner(runtime, config.optimizer)
        self.rollout_size = Size("rollout.batch_size")
        self.state: dict[str, Any] = {}  # the recipe's own, as JSON holds it
        self.step, self.evaluating = 0, False
        self.parts: dict[str, Network | Head] = {}  # what trains, by the folder that it is saved to
        self.identity = {"data.path": self.data.fingerprint}  # what must be the same on a resume
        self.references: list[Reference] = []
        self.samplers: list[rollout.Sampler] = []
        self._rates: dict[str, float] = {}
        self.frozen: list[Policy] = []

    def source(self, name: str, key: str) -> Source:
        """A model by name, with the config key to blame if it cannot be loaded."""
        return Source(name, key, self.config.model.trust_remote_code)

    def _train(self, name: str, part: Network | Head, source: Source | None, lr: float | None = None) -> None:
        if name in self.parts:
            raise InputError(f"recipe: a run has one {name} model")
        self.parts[name], self._rates[name] = part, self.config.optimizer.lr if lr is None else lr
        if source is not None:
            self.identity[source.key] = source.fingerprint()

    def policy(self) -> Policy:
        """`model.name` as a language model to train. It is saved as `policy/`."""
        source = self.source(self.config.model.name, "model.name")
        policy = build.policy(source, self.tokenizer, self.config.model, self.runtime)
        if self.chat:
            build.add_end_tokens(policy.model, data.Renderer(self.tokenizer).end_ids)
        self._train("policy", policy, source)
        return policy

    def reward_model(self) -> Scorer:
        """`model.name` with a head that scores a completion, to train. It is saved as `reward/`."""
        source = self.source(self.config.model.name, "model.name")
        scorer = build.classifier(source, self.tokenizer, self.config.model, self.runtime)
        if self.chat:
            scorer.ending = data.Renderer(self.tokenizer).ending
        self._train("reward", scorer, source)
        return scorer

    def critic(
        self,
        policy: Policy,
        mode: Literal["shared", "separate"],
        *,
        start: Source | None = None,
        lr: float | None = None,
    ) -> Scorer | None:
        """A critic to train, saved as `value/`. A shared one is a head whose values come with the policy's outputs."""
        if mode == "shared":
            policy.value_head = Head.zero(policy.width(), self.runtime.device)
            self._train("value", policy.value_head, None, lr)
            return None
        if start is None:
            critic = build.critic_like(policy)
        else:
            critic = build.critic(start, policy, self.max_length, self.config.model, self.runtime)
        self._train("value", critic, start, lr)
        return critic

    def reference(self, policy: Policy, *, also: Callable[[Batch], Batch] | None = None) -> Reference:
        """The starting policy's log-probs on the data, and on the rows that `also` makes of each batch."""
        model = self.config.model
        numerics = self.runtime.precision, self.runtime.device.type, model.quantize, str(policy.model.dtype)
        identity = f"{self.identity['model.name']} {numerics} {policy.temperature} {self.versions}"
        self.references.append(Reference(policy, self.learner, identity, also))
        return self.references[-1]

    def frozen_copy(self, policy: Policy) -> Policy:
        """The starting policy as a model, for completions that are not known in advance."""
        source = self.source(self.config.model.name, "model.name")
        twin = build.reference(policy, source, self.config.model, self.runtime)
        self.frozen.append(twin)
        return twin

    def embedder(self, source: Source) -> Embedder:
        embedder = Embedder(source, self.runtime.device)
        self.identity[source.key] = source.fingerprint()
        return embedder

    def sampler(self, policy: Policy) -> rollout.Sampler:
        """Samples as `rollout` says and scores with `rewards`. Puts the policy and its copies at that temperature."""
        settings = self.config.rollout
        if settings.top_k is not None or settings.top_p < 1:
            console.warn("rollout.top_k and rollout.top_p change what is sampled, which biases the KL and the gradient")
        if any(token >= policy.model.get_input_embeddings().weight.shape[0] for token in settings.stop_token_ids):
            raise InputError("rollout.stop_token_ids holds an id beyond the model's vocabulary")
        policy.temperature = settings.temperature
        rewards = {name: (self._reward(name), reward.weight) for name, reward in self.config.rewards.items()}
        self.samplers.append(rollout.Sampler(policy, settings, rewards, self.runtime, self.rollout_size, self._seed))
        return self.samplers[-1]

    def _seed(self, stream: int = 1) -> tuple[int, ...]:
        """Every evaluation draws the same numbers, so that a difference between two is the model's."""
        return self.config.seed, 0 if self.evaluating else self.step, stream

    def _reward(self, name: str) -> Reward:
        settings = self.config.rewards[name]
        if settings.function is not None:
            key = f"rewards.{name}.function"
            self.identity[key] = settings.function.replace(":", ".").rpartition(".")[2]  # its code may be mended
            return FunctionReward(settings.function, key, self.data)
        assert settings.model is not None
        source = self.source(settings.model, f"rewards.{name}.model")
        dtype = build.frozen_dtype(self.config.model, self.runtime.precision)
        reward = ModelReward(source, settings.label, dtype, self.runtime, self.learner.size)
        self.identity[source.key] = source.fingerprint()
        return reward

    def train_on(
        self, sampled: rollout.Rollout, loss: rollout.ClippedLoss, *, per: Per, epochs: int = 1, minibatches: int = 1
    ) -> Metrics:
        """`epochs` x `minibatches` updates from one rollout. The metrics are their mean."""
        policy = self.parts["policy"]
        assert isinstance(policy, Policy)
        return rollout.train_on(sampled, loss, policy, self.learner, self._seed(2), per, epochs, minibatches)

    def networks(self) -> dict[str, Network]:
        """All that the run computes with, trained or frozen, by their roles."""
        rewards = {name: reward for sampler in self.samplers for name, (reward, _) in sampler.rewards.items()}
        return (
            {name: part for name, part in self.parts.items() if isinstance(part, Network)}
            | {"reference" + f" {n + 1}" * bool(n): twin for n, twin in enumerate(self.frozen)}
            | {f"rewards.{name}": r.scorer for name, r in rewards.items() if isinstance(r, ModelReward) and r.scorer}
        )

    def paths(self) -> dict[str, list[str]]:
        """The ways of computing that are in use, by model."""
        paths = {name: network.paths() for name, network in self.networks().items()}
        if self.samplers and isinstance(policy := self.parts["policy"], Policy):
            paths["policy"].append(policy.decoder.description)
        return paths

    def ready(self) -> None:
        """Once the recipe has asked for its models: the memory levers, the optimizer and the sizes."""
        config, runtime = self.config, self.runtime
        networks = [part for part in self.parts.values() if isinstance(part, Network)]
        if not networks:
            raise InputError("recipe: it has nothing to train. Call run.policy() or run.reward_model() in __init__")
        policy = self.parts.get("policy")
        checkpointed, tokens = config.model.activation_checkpointing, config.train.micro_batch_tokens
        for twin in self.frozen:
            twin.temperature = policy.temperature if isinstance(policy, Policy) else twin.temperature
        if config.model.compile:
            console.note("compiling and checking the layers, which can take a minute or two")
        for network in self.networks().values():
            network.wrap_layers(checkpointed=checkpointed and network in networks, compiled=config.model.compile)
            if config.model.shard:
                sharding.shard(network.model)
        if tokens == "auto":
            tokens = memory.auto_micro_batch_tokens(networks, runtime, checkpointed=checkpointed)
        self.learner.size.value = tokens
        if isinstance(policy, Policy):
            policy.compiles_sampling = bool(self.samplers)  # not for the few samples from before and after
            rows = config.rollout.batch_size
            rows = memory.auto_rollout_batch_size(policy, runtime, self.max_length) if rows == "auto" else rows
            self.rollout_size.value = rows
        self.learner.padded = any(network.layout.padded for network in networks)
        self.learner.sharded = config.model.shard
        models = [
            ({f"{name}.{key}": p for key, p in part.named_parameters().items()}, self._rates[name])
            for name, part in self.parts.items()
        ]
        self.learner.optimizer = Optimizer(config.optimizer, models, config.seed, compiled=config.model.compile)
