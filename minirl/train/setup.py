"""The one place where a run is put together.

Each part is made when it is first asked for. `minirl run` and `minirl eval` ask for all of them,
`minirl check` only for those that need no weights, and `minirl generate` for those that sample.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from minirl import console, files
from minirl.allocation import BatchSize
from minirl.chat.format import ChatFormat
from minirl.chat.messages import turn
from minirl.chat.template import add_tokens
from minirl.config import Job
from minirl.config.job import AGENT_REWARD, ENVIRONMENT_REWARD
from minirl.config.settings import MAX_AUTO_LENGTH, Config
from minirl.data.cache import Rows
from minirl.data.prepare import TaskPreparer
from minirl.data.splits import Splits, load_set, load_splits, split_key, untrained
from minirl.engine.generator import Engine, Generator
from minirl.errors import InputError, first_line
from minirl.images import image_tokens
from minirl.models import sharding, vocabulary
from minirl.models.load import embeddings, load_model
from minirl.models.network import ImageUse
from minirl.models.policy import Policy
from minirl.models.scorer import Classifier
from minirl.models.source import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.rollout.agent import Agent
from minirl.rollout.collect import Collector
from minirl.rollout.environments import Environments
from minirl.rollout.episode import try_environments
from minirl.rollout.reward_model import RewardModel
from minirl.rollout.rewards import Reward, RewardFunction, TrainerState, own_rewards
from minirl.runs.record import Origin
from minirl.runtime import Runtime, warn_if_bf16_is_emulated
from minirl.text import read_text
from minirl.train import memory
from minirl.train.learner import Learner

AGENT_PROMPT = 2048  # the tokens that an agent's own messages are taken to have, for a first batch size


class Setup:
    def __init__(
        self,
        job: Job,
        origin: Origin | None = None,
        runtime: Runtime | None = None,
        *,
        start: ModelSource | None = None,
        generator: Generator | None = None,
    ) -> None:
        """`origin` is what a saved run has settled.

        `start` takes the place of the model that the config names, and `generator` of the engine.
        """
        self.origin = origin or Origin()
        self.start = start or self.origin.start(job.config.model)
        self.job = with_lengths(job, self.start)
        self.config = self.job.config
        self._runtime = runtime
        self._generator = generator

        self.context_length = context_length(self.start.config()) or sys.maxsize
        self.max_length = int(self.config.data.max_length)  # of a prompt and one completion
        if self.context_length < self.max_length:
            console.note(
                f"data.max_length is {self.max_length}, and {self.start.name} takes {self.context_length} tokens: "
                f"using {self.context_length}"
            )
            self.max_length = self.context_length

        self.fingerprints: dict[str, str] = {}  # of the models that are loaded, by their config keys
        self.classifiers: list[Classifier] = []  # the reward models
        self.engines: dict[Policy, Engine] = {}
        self.trainer_state = TrainerState()  # as reward functions are told it
        self._added_tokens: list[int] = []
        self._has_first_template = False

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            self._runtime = runtime_for(self.config)
        return self._runtime

    # Text and data.

    @cached_property
    def chat(self) -> ChatFormat:
        """The model's tokenizer, with the config's chat template and new tokens."""
        tokenizer = self.start.tokenizer()
        template = self.config.data.chat_template
        if template is not None:
            self._has_first_template = not tokenizer.chat_template
            tokenizer.chat_template = self._read_template(template)
        self._added_tokens = add_tokens(tokenizer, self.config.model.add_tokens)
        data = self.config.data
        return ChatFormat(tokenizer, data.special_tokens, self.start.processor_loader(data.processor_kwargs))

    def _read_template(self, name: str) -> Any:
        key = "data.chat_template"
        if "{{" in name or "{%" in name:
            raise InputError(f"{key} takes a file or a model's name. Save the template as a .jinja file")
        path = Path(files.locate(name))
        if path.is_file():
            try:
                return read_text(path)
            except (OSError, UnicodeError) as error:
                raise InputError(f"{key}: cannot read {name}: {first_line(error)}") from error
        if path.suffix in (".jinja", ".jinja2", ".j2", ".txt"):
            raise InputError(f"{key}: there is no file {name}")
        untrusted = replace(self.start.other(files.locate(name), key), trust_remote_code=False)
        template = untrusted.tokenizer().chat_template
        if not template:
            raise InputError(f"{key}: {name} has no chat template")
        return template

    @cached_property
    def data(self) -> Splits:
        return self.load_data()

    def load_data(self, *, held_out: Sequence[np.ndarray] = (), quiet: bool = False) -> Splits:
        """Return the rows to train and to evaluate on. `held_out` repeats an earlier split."""
        return load_splits(
            self.config.data,
            self.job.rows,
            self.chat,
            max_length=self.max_length,
            reserve=self.config.rollout.max_new_tokens,
            seed=self.config.seed,
            columns=self.job.uses.columns,
            pins=self.origin.pins,
            split_by=split_key(self.config.rollout),
            held_out=held_out,
            quiet=quiet,
            preparer=TaskPreparer if self.config.rollout.agent else self.origin.preparer,
        )

    @property
    def is_chat(self) -> bool:
        """Whether the model trains on conversations. An agent sends them, whatever its rows are."""
        return self.data.chat or bool(self.config.rollout.agent)

    @property
    def is_marked_up(self) -> bool:
        return self.is_chat or self.data.marked_up

    @cached_property
    def trained_rows(self) -> Rows:
        """The rows that the weights learn from. `minirl eval` may read `data` in another way."""
        return self.data.train

    def untrained(self, rows: Rows) -> Rows:
        """Return those of some held-out rows whose prompts are not trained on."""
        return untrained(rows, self.trained_rows, split_key(self.config.rollout))

    @cached_property
    def held_out(self) -> Rows | None:
        """The rows of the evaluation curves, which are drawn even if all of them are trained on."""
        rows = self.data.eval
        if rows is None or self.origin.evaluates_trained_rows:
            return rows
        return self.untrained(rows) or rows

    @cached_property
    def eval_sets(self) -> dict[str, Splits]:
        sets = {}
        for name in self.config.eval.sets:
            sets[name] = load_set(name, self.config, self.chat, self.context_length, online=self.job.online)
        return sets

    @cached_property
    def rewarded_prompts(self) -> Splits | None:
        """The rows that rewards are given on. Under an offline recipe, only `eval.sets` has any."""
        if self.job.online:
            return self.data
        sets = [each for each in self.eval_sets.values() if each.train.kind == "prompts"]
        if not sets:
            return None
        return sets[0]._replace(train=Rows.concatenated([each.train for each in sets]))

    @cached_property
    def token_use(self) -> TokenUse:
        """What the data asks of the model's embeddings."""
        chat = self.chat
        data = self.data
        self._warn_of_odd_tokens()
        ends = chat.end_ids if self.is_marked_up else [chat.eos]
        markup = {*data.added_tokens(), *ends} if self.is_marked_up else set()
        of_agent: frozenset[int] = frozenset()  # its conversations are not in the data
        if self.agent:
            of_agent = chat.added.intersection(chat.prompt([turn("user", "Hello")]))
            markup |= of_agent
        if data.has_images:
            markup.discard(chat.processor.image_id)  # its embedding is never read
        new = set(self._added_tokens)
        if self._has_first_template:  # the model has seen only the tokens around a document
            new |= markup.intersection(chat.controls) - {chat.eos, chat.bos}

        # Held-out rows may change between resumes, so the model's shape does not follow them.
        largest_trained = [part.counts.largest for part in data.parts if not part.held_out]
        largest = max([*new, *ends, *of_agent, *largest_trained])
        largest_held_out = max(part.counts.largest for part in data.parts)
        if largest < embeddings(self.start) <= largest_held_out:
            token = chat.tokenizer.convert_ids_to_tokens(largest_held_out)
            raise InputError(
                f"the held-out rows have the token {token}, for which {self.start.name} has no embedding. "
                "List it in model.add_tokens"
            )
        return TokenUse(largest, len(chat.tokenizer), frozenset(new), frozenset(markup))

    def _warn_of_odd_tokens(self) -> None:
        """Warn of template tokens that the model lacks, and of added tokens with no use."""
        chat = self.chat
        if self.is_chat:
            # A model's own template may mark its turns with plain text, which it has learned.
            is_foreign = bool(self.config.data.chat_template)
            has_calls = any(part.counts.calls for part in self.data.parts)
            missing = chat.missing_tokens(whole_template=is_foreign, calls=has_calls)
            if missing:
                quoted = ", ".join(f'"{each}"' for each in missing)
                console.warn(
                    f"the chat template uses {', '.join(missing)}, which the model's vocabulary lacks and reads as "
                    f"plain text, so no turn can end in one. To make tokens of them, set model.add_tokens: [{quoted}]"
                )
        used = self.data.added_tokens().union(chat.end_ids)
        unused = sorted(chat.added.intersection(self._added_tokens) - used)
        if unused:
            listed = ", ".join(repr(chat.tokenizer.decode([id])) for id in unused[:8])
            more = ", ..." if len(unused) > 8 else ""
            console.warn(f"model.add_tokens: no training row has {listed}{more}")

    @cached_property
    def images(self) -> ImageUse | None:
        """How the run's passes hold images, if they can."""
        if not self.chat.reads_images:
            return None
        episodes = self.environments.first_trajectories if self.environments else []
        in_episodes = any(image_tokens(each.prompt) for each in episodes)
        if in_episodes or any(data.has_images for data in [self.data, *self.eval_sets.values()]):
            return image_use(self.chat, is_certain=True)
        # An observation may have one.
        return image_use(self.chat, is_certain=False) if self.config.rollout.has_episodes else None

    # Models.

    def load(self, source: ModelSource, role: Any, **options: Any) -> Any:
        """Return `load_model` under the run's settings, and note which weights the source had."""
        if role not in ("classifier", "encoder"):
            options["images"] = self._images_for(source)
        model = load_model(source, role, self.runtime, self.config.model, **options)
        self.fingerprints[source.key] = source.fingerprint()
        return model

    def _images_for(self, source: ModelSource) -> ImageUse | None:
        """Return how a model takes the run's images: with its own pixels, and the policy's tokens."""
        if self.images is None or source is self.start:
            return self.images
        load_processor = source.processor_loader(self.config.data.processor_kwargs)
        try:
            if load_processor is None:
                raise source.error("reads text alone, and the run has images")
            own = load_processor()
            probe = [own.probe()]
            if own.expanded(own.placeholder, probe) != self.images.processor.expanded(own.placeholder, probe):
                raise source.error("gives an image other tokens than the policy does")
        except InputError:
            if self.images.is_certain:
                raise
            return None
        return self.images._replace(processor=own)

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.runtime, self.config)

    # Sampling.

    @cached_property
    def environments(self) -> Environments | None:
        """The tools and environments, if any. Each has begun one episode, as a check."""
        rollout = self.config.rollout
        if not rollout.tools and not rollout.environment:
            return None
        environments = Environments(
            rollout, self.chat, self.max_length, truncates=self._truncates, rows_choose=self.origin.rows_choose_tools
        )
        try_environments(environments, self.data)
        if self.job.uses.rewards and not self.config.rewards and not environments.gives_reward:
            raise InputError(f"rewards: {self.job.name} needs one, and the environment has no `step` or `get_reward`")
        return environments

    @cached_property
    def agent(self) -> Agent | None:
        if not self.config.rollout.agent:
            return None
        return Agent(self.config.rollout, self.chat, self.data, self.max_length, lambda: self.rollout_size.value)

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """The schemas of the tools that the first rows are all shown, or none if they differ."""
        if self.environments:
            offers = [trajectory.tools for trajectory in self.environments.first_trajectories]
        else:
            rows = self.data.train.take(range(min(len(self.data.train), 1000))) if self.data.chat else []
            offers = [row.columns["tools"] for row in rows if row.columns.get("tools")]
        return offers[0] if offers and all(each == offers[0] for each in offers) else []

    @property
    def _truncates(self) -> bool:
        return self.config.data.truncates or self.origin.always_truncates

    def reward(self, name: str) -> Reward:
        """Return one of the config's rewards, newly loaded."""
        settings = self.config.rewards[name]
        if settings.model is None:
            assert self.rewarded_prompts is not None
            function = RewardFunction(
                name,
                self.config,
                self.rewarded_prompts,
                lambda: self.trainer_state,
                takes_doubtful_answers=self.origin.takes_doubtful_answers,
            )
            return Reward(function, settings.weight)

        source = self.start.other(settings.model, f"rewards.{name}.model")
        classifier = self.load(source, "classifier")
        self.classifiers.append(classifier)
        if classifier.packed is not None:
            self.learner.add_frozen(f"rewards.{name}", classifier.packed, is_reward=True)
        size = self.learner.size
        data = self.config.data
        is_one_family = source.config().model_type == self.start.config().model_type
        model = RewardModel(
            source,
            classifier,
            settings.label,
            size,
            data.special_tokens,
            truncates=self._truncates,
            processor_options=data.processor_kwargs if is_one_family else {},
        )
        return Reward(model, settings.weight)

    def collector(self, policy: Policy, rewards: dict[str, Reward] | None = None) -> Collector:
        """Return the collector of the policy's episodes, by default with the config's rewards."""
        if rewards is None:
            rewards = {name: self.reward(name) for name in self.config.rewards}
        if self.environments and self.environments.gives_reward:
            rewards = rewards | {ENVIRONMENT_REWARD: Reward(own_rewards)}
        if self.agent:
            rewards = rewards | {AGENT_REWARD: Reward(own_rewards)}

        model = policy.model
        settings = self.config.rollout
        if any(id >= vocabulary.size(model) for id in settings.stop_token_ids):
            raise InputError("rollout.stop_token_ids holds an id beyond the model's vocabulary")
        end_ids = self.chat.stop_ids(model.config, getattr(model, "generation_config", None))
        generator = self._generator or self._engine(policy)
        whole = partial(self._whole_models, policy)
        return Collector(
            generator, self.chat, settings, end_ids, self.runtime, self.environments, rewards, self.agent, whole
        )

    @contextlib.contextmanager
    def _whole_models(self, policy: Policy) -> Iterator[None]:
        """Give this process its own copies of the policy and the reward models, if they are sharded."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(policy.whole())
            for classifier in self.classifiers:
                stack.enter_context(sharding.whole(classifier.model, None))
            yield

    def _engine(self, policy: Policy) -> Engine:
        if policy not in self.engines:
            with policy.whole():
                engine = Engine(policy, self.rollout_size, online=self.job.online and self.job.module is not None)
            self.learner.size.last_resorts.append(engine.give_up_graphs)
            self.engines[policy] = engine
        return self.engines[policy]

    @cached_property
    def rollout_size(self) -> BatchSize:
        """How many sequences are decoded at once."""
        asked = self.config.rollout.batch_size
        return BatchSize("rollout.batch_size", asked, self.runtime.device, self._auto_rollout_size)

    def _auto_rollout_size(self) -> int:
        policy = self.learner.policy
        if policy is None:
            return 1
        prompt = int(self.data.train.lengths.max())
        for trajectory in self.environments.first_trajectories if self.environments else ():
            prompt = max(prompt, len(trajectory.prompt))
        rollout = self.config.rollout
        replies = 1
        if rollout.agent:
            prompt = AGENT_PROMPT
            replies = rollout.max_turns
        length = min(prompt + replies * rollout.max_new_tokens, self.max_length)
        return memory.auto_rollout_batch_size(policy, self.config, self.runtime, length)

    def paths(self) -> dict[str, list[str]]:
        """Return the fast paths that each model uses, by its name in the run."""
        paths = {}
        for name, network in (self.learner.networks | self.learner.frozen).items():
            paths[name] = network.paths()
            if isinstance(network, Policy) and network in self.engines:
                paths[name].append(self.engines[network].paths.description)
        return paths


def image_use(chat: ChatFormat, *, is_certain: bool) -> ImageUse | None:
    """Unless images are certain to come, a processor that cannot be had is an error only if one does."""
    with contextlib.nullcontext() if is_certain else contextlib.suppress(InputError):
        return ImageUse(chat.processor, is_certain)
    return None


def runtime_for(config: Config) -> Runtime:
    can_scale_loss = not config.optimizer.in_backward
    runtime = Runtime(config.device, config.model.precision, can_scale_loss=can_scale_loss)
    if config.model.frozen_precision == "bf16" and runtime.precision == "fp32":
        warn_if_bf16_is_emulated(runtime.device.type, "model.frozen_precision")
    return runtime


def with_lengths(job: Job, start: ModelSource) -> Job:
    """Return the job with numbers for the lengths that follow the models' contexts.

    A run settles them once, and saves the numbers. Unless the user has set the completions'
    length, it leaves half of the room to the prompt.
    """
    config = job.config

    def contexts(names: Iterable[object]) -> list[int]:
        found = []
        for name in names:
            # An error is raised again, with its config key, when the model is loaded.
            with contextlib.suppress(InputError):
                if isinstance(name, str):
                    found.append(context_length(start.other(name, "").config()))
        return [context for context in found if context]

    own_context = context_length(start.config()) or MAX_AUTO_LENGTH
    max_length = config.data.max_length
    if max_length == "auto":
        others = contexts([job.uses.critic, *job.uses.frozen_models.values()])
        max_length = min(MAX_AUTO_LENGTH, own_context, *others)
    changes = {"data.max_length": max_length}

    if "rollout.max_new_tokens" not in job.given:
        limits = [own_context, *contexts(reward.model for reward in config.rewards.values())]
        if job.online:
            limits.append(max_length)
        fitting = min(config.rollout.max_new_tokens, min(limits) // 2)
        changes["rollout.max_new_tokens"] = max(fitting, config.rollout.min_length, 1)
    return job.changed(changes)
