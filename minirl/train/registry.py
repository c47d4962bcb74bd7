"""The models of a run: those that train, those that are frozen, and the fingerprints of where they came from."""

from typing import Literal, NamedTuple, TypeVar

import torch

from minirl import console
from minirl.chat.format import ChatFormat
from minirl.config.settings import Config
from minirl.data.splits import Splits
from minirl.errors import InputError
from minirl.models import load, sharding, vocabulary
from minirl.models.network import Network, layers
from minirl.models.policy import Policy
from minirl.models.scorer import Embedder, ScalarHead, Scorer
from minirl.models.source import ModelSource
from minirl.rollout.model_reward import ModelReward
from minirl.runtime import BatchSize, Runtime
from minirl.seeds import preserved_globals, seed_globals
from minirl.train.optimizer import ParameterGroup
from minirl.train.tokenizing import Tokenizing

N = TypeVar("N", bound=Network)


class Trained(NamedTuple):
    model: Network | ScalarHead
    lr: float


class ModelRegistry:
    """Each model is ready to run when it is returned, and is the same whatever was asked for before it.

    For that reason only the policy's new weights advance the global generators.
    """

    def __init__(
        self, config: Config, runtime: Runtime, start: ModelSource, tokenizing: Tokenizing, data: Splits
    ) -> None:
        self._config, self._runtime, self._start, self._data = config, runtime, start, data
        self._tokenizer, self._max_length = tokenizing.tokenizer, tokenizing.max_length
        self._tokens, self._closed = tokenizing.use(data), False
        self._after_policy = torch.get_rng_state()
        self.trained: dict[str, Trained] = {}  # by the folder that each is saved to
        self.frozen: dict[str, Network] = {}
        self.rewards: dict[str, ModelReward] = {}
        self.fingerprints: dict[str, str] = {}  # by the config key that named the model

    def source(self, name: str, key: str) -> ModelSource:
        return self._start.other(name, key)

    @property
    def policy(self) -> Policy | None:
        return next((model for model, _ in self.trained.values() if isinstance(model, Policy)), None)

    @property
    def trained_networks(self) -> dict[str, Network]:
        return {name: model for name, (model, _) in self.trained.items() if isinstance(model, Network)}

    @property
    def padded(self) -> bool:
        return any(network.layout.padded for network in self.trained_networks.values())

    def add_policy(self) -> Policy:
        settings = self._config.model
        temperature = self._config.rollout.temperature if self._data.train.kind == "prompts" else 1.0
        policy = load.load_model(
            self._start,
            "policy",
            self._runtime,
            settings,
            tokenizer=self._tokenizer,
            tokens=self._tokens,
            temperature=temperature,
        )
        self._after_policy = torch.get_rng_state()
        if self._data.marked_up:
            load.add_end_tokens(policy.model, ChatFormat(self._tokenizer).end_ids)
        self._train("policy", self._wrapped(policy, trains=True), self._start)
        return policy

    def add_reward_model(self) -> Scorer:
        ending = ChatFormat(self._tokenizer).ending if self._data.chat else ()
        with preserved_globals(self._runtime.device):
            seed_globals(self._runtime.device, self._config.seed)
            scorer = load.load_model(
                self._start,
                "reward",
                self._runtime,
                self._config.model,
                tokenizer=self._tokenizer,
                tokens=self._tokens,
                ending=ending,
            )
        self._train("reward", self._wrapped(scorer, trains=True), self._start)
        return scorer

    def add_critic(
        self, policy: Policy, mode: Literal["shared", "separate"], start: ModelSource | None, lr: float | None
    ) -> Scorer | None:
        if mode == "shared":
            self._train("value", policy.add_value_head(), None, lr)
            return None
        if start is None:
            critic = load.critic_like(policy)
        else:
            with preserved_globals(self._runtime.device):
                torch.set_rng_state(self._after_policy)  # new adapters are drawn on the CPU
                load.check_critic(start, self._tokenizer, self._max_length, self._config.model)
                critic = load.load_model(
                    start, "critic", self._runtime, self._config.model, tokenizer=self._tokenizer, tokens=self._tokens
                )
        self._train("value", self._wrapped(critic, trains=True), start, lr)
        return critic

    def add_frozen_copy(self, policy: Policy) -> Policy:
        self.require_open("frozen")
        copy = self._wrapped(load.frozen_copy(policy, self._start, self._config.model, self._runtime), trains=False)
        self.frozen["reference" if "reference" not in self.frozen else f"reference {len(self.frozen) + 1}"] = copy
        return copy

    def add_frozen_model(self, source: ModelSource) -> Policy:
        self.require_open("frozen")
        config = self._config
        load.check_vocabulary(source, self._tokenizer, self._max_length)
        reads = getattr(self._start.config().get_text_config(), "vocab_size", 0)
        with preserved_globals(self._runtime.device):
            model = load.load_model(
                source,
                "teacher",
                self._runtime,
                config.model,
                tokenizer=self._tokenizer,
                tokens=vocabulary.TokenUse(size=reads),
                temperature=config.rollout.temperature,
            )
        self.frozen[source.key] = self._wrapped(model, trains=False)
        self.fingerprints[source.key] = source.fingerprint()
        return model

    def add_embedder(self, source: ModelSource) -> Embedder:
        embedder = load.load_model(source, "encoder", self._runtime, self._config.model)
        self.fingerprints[source.key] = source.fingerprint()
        return embedder

    def add_reward(self, source: ModelSource, label: str | None, micro_batch: BatchSize) -> ModelReward:
        name = source.key.removesuffix(".model")
        data = self._config.data
        reward = self.rewards[name] = ModelReward(
            source,
            label,
            self._config.model,
            self._runtime,
            micro_batch,
            data.special_tokens,
            truncates=data.truncates or source.pins.format_2,
        )
        if reward.classifier.packed:
            self.frozen[name] = self._wrapped(reward.classifier.packed, trains=False)
        self.fingerprints[source.key] = source.fingerprint()
        return reward

    def require_open(self, name: str) -> None:
        """Once training has begun, the optimizer takes no more weights, and the starting ones are gone."""
        if self._closed:
            raise InputError(f"recipe: it asks for a {name} model after training has begun. Ask for it in __init__")

    def _wrapped(self, network: N, *, trains: bool) -> N:
        settings = self._config.model
        if settings.compile and not self.trained:
            console.note("compiling and checking the layers, which can take a minute or two")
        network.wrap_layers(checkpointed=settings.activation_checkpointing and trains, compiled=settings.compile)
        return network

    def _train(
        self, name: str, model: Network | ScalarHead, source: ModelSource | None, lr: float | None = None
    ) -> None:
        self.require_open(name)
        if name in self.trained:
            raise InputError(f"recipe: a run has one {name} model")
        added = self.trained | {name: Trained(model, self._config.optimizer.lr if lr is None else lr)}
        self.trained = dict(sorted(added.items()))
        if source is not None:
            self.fingerprints[source.key] = source.fingerprint()
        if source is not None and isinstance(model, Network):
            self._describe(name, model, source)

    def _describe(self, name: str, network: Network, source: ModelSource) -> None:
        for note in source.notes(network.model):
            console.note(f"{name}: {note}")
        if rows := vocabulary.of(network.model.get_input_embeddings()):
            names = " ".join(map(str, self._tokenizer.convert_ids_to_tokens(rows.ids[:8])))
            more = f" and {len(rows.ids) - 8:,} more" * (len(rows.ids) > 8)
            console.note(f"{name}: beside LoRA, the rows of these new or untrained tokens train: {names}{more}")
            untaught = {*rows.ids} & {*ChatFormat(self._tokenizer).end_ids}
            if untaught and isinstance(network, Policy) and self._data.train.kind != "completions":
                console.warn(
                    "the model has never learned to end a turn under this template, and preferences or rewards alone "
                    "will hardly teach it. Train it on the replies first, or keep a likelihood term in the loss"
                )

    def close(self) -> list[ParameterGroup]:
        """What the optimizer is to train. Sharding waits until now, since a sharded model cannot be copied."""
        if not self.trained_networks:
            raise InputError("recipe: it has nothing to train. Call run.policy() or run.reward_model() in __init__")
        self._closed = True
        for network in (self.trained_networks | self.frozen).values() if self._config.model.shard else ():
            sharding.shard(network.model, layers(network.model, "model.shard"))
        return [
            ParameterGroup({f"{name}.{key}": p for key, p in model.named_parameters().items()}, lr)
            for name, (model, lr) in self.trained.items()
        ]
