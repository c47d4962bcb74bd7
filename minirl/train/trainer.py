"""A run's state in memory, and the two things that change it: a step and an evaluation."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from minirl import __version__
from minirl.config import Job
from minirl.config.settings import Config
from minirl.data.batch import Batch
from minirl.data.cache import Rows
from minirl.data.splits import Splits, split_key, untrained
from minirl.engine.generator import Engine
from minirl.errors import InputError, MinirlError
from minirl.eval.statistics import standard_error
from minirl.metrics import Metrics, pooled
from minirl.models import load
from minirl.models.policy import Policy
from minirl.pins import Pins
from minirl.rollout.completer import Completer
from minirl.rollout.function_reward import FunctionReward, RewardContext, TrainerState
from minirl.rollout.outcomes import OutcomeMaker, Reward
from minirl.rollout.player import Player
from minirl.rollout.sampler import Sampler
from minirl.runs.former_models import source_class
from minirl.runtime import BatchSize, Runtime, warn_if_bf16_is_emulated
from minirl.seeds import Stream, seed_globals
from minirl.train import code_digest, memory, set_metrics
from minirl.train.early_stopping import EarlyStopping
from minirl.train.learner import Learner
from minirl.train.lengths import with_lengths
from minirl.train.optimizer import optimizer_class, schedule
from minirl.train.order import DataOrder
from minirl.train.reference import Reference
from minirl.train.registry import ModelRegistry
from minirl.train.tokenizing import Tokenizing


class Recipe(Protocol):
    def step(self, batch: Batch) -> Metrics: ...
    def evaluate(self, batch: Batch) -> Metrics: ...


def runtime_for(config: Config) -> Runtime:
    runtime = Runtime(config.device, config.model.precision, can_scale_loss=not config.optimizer.in_backward)
    if config.model.frozen_precision == "bf16" and runtime.precision == "fp32":
        warn_if_bf16_is_emulated(runtime.device.type, "model.frozen_precision")
    return runtime


class Progress:
    """How far the run is, and what its recipe keeps."""

    def __init__(self) -> None:
        self.step = 0
        self.metrics: Metrics = {}  # of the last step and the last evaluation
        self.recipe_state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        """A recipe's state that JSON would change is refused."""
        with contextlib.suppress(TypeError, ValueError):
            if (copy := json.loads(json.dumps(self.recipe_state))) == self.recipe_state:
                return {"step": self.step, "metrics": dict(self.metrics), "recipe": copy}
        kinds = "numbers, strings, lists and string-keyed dicts"
        raise MinirlError(f"run.state must hold only {kinds}, not {self.recipe_state!r:.200}")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics = state["step"], state["metrics"]
        self.recipe_state.update(state["recipe"])


class Trainer:
    """The data, the recipe and its models, as they are before step 1."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        pins: Pins,
        make_recipe: Callable[["Trainer"], Recipe],
        trained_on: Splits | None = None,
    ) -> None:
        """`trained_on` has a saved run's own rows, where `job` reads the data otherwise in order to evaluate it."""
        config = job.config
        self.runtime, self.pins = runtime, pins
        optimizer_class(config.optimizer.name)  # a wrong name should not wait for the weights
        if config.optimizer.in_backward and runtime.world_size > 1:
            raise InputError("optimizer.in_backward would step before the processes have added up their gradients")
        if config.model.shard and runtime.world_size == 1:
            raise InputError("model.shard needs several processes. Start them with torchrun")
        start = source_class(pins).start(config.model, pins)
        load.check_kind(start, config.model, job.uses)
        self.job = job = with_lengths(job, pins)
        self.config = config = job.config
        tokenizing = Tokenizing(job, start)
        self.tokenizer, self.max_length = tokenizing.tokenizer, tokenizing.max_length
        self.chat_format = tokenizing.chat
        self.context_length = tokenizing.context_length
        self.splits = splits = tokenizing.load_data(held_out=trained_on.held_out if trained_on else ())
        self.data, self.chat = splits.train, splits.chat
        self.trained_rows = (trained_on or splits).train
        # Where all are trained on, the curves are still drawn, and a run of an earlier format keeps its own.
        untrained_rows = splits.eval and self.untrained(splits.eval)
        self.eval_data = untrained_rows if untrained_rows and not pins.format_2 else splits.eval
        self._folder = os.path.abspath(Path(config.output_dir).expanduser())  # noqa: PTH100
        self.versions = {"minirl": __version__} | {name: version(name) for name in ("torch", "transformers", "peft")}

        self.progress, self.order = Progress(), DataOrder(len(self.data), config, pins.batch_sizes)
        self.early_stopping = EarlyStopping(config.eval, self.eval_data)
        self.models = ModelRegistry(config, runtime, start, tokenizing, splits)
        self.learner = Learner(runtime, config, self.models)
        self.rollout_size = BatchSize(
            "rollout.batch_size", config.rollout.batch_size, runtime.device, self._auto_rollout_size
        )
        self.references: list[Reference] = []
        self.samplers: list[Sampler] = []
        self._engines: dict[Policy, Engine] = {}
        self._steps_done = 0  # as reward functions are told

        seed_globals(runtime.device, config.seed)
        self.player = Player.of(job, self.tokenizer, self.max_length, splits, format_2=pins.format_2)
        seed_globals(runtime.device, config.seed)
        self.recipe = make_recipe(self)
        if self.eval_data is not None and not hasattr(self.recipe, "evaluate"):
            raise InputError("recipe: there is held-out data, and the recipe has no `evaluate`")
        self.optimizer = self.learner.optimizer
        named = {key: each for key, each in self._functions().items() if any(each)} | {"recipe": [config.recipe]}
        self.code = {key: [code_digest.of(str(each), key) for each in named[key]] for key in named}

    def untrained(self, rows: Rows) -> Rows:
        """Return those of some held-out rows that were not trained on."""
        return untrained(rows, self.trained_rows, split_key(self.config.rollout))

    def _auto_rollout_size(self) -> int:
        prompts = [
            int(self.data.lengths.max()),
            *(len(each.prompt) for each in (self.player.first_prompts if self.player else ())),
        ]
        length = min(max(prompts) + self.config.rollout.max_new_tokens, self.max_length)
        policy = self.models.policy
        return memory.auto_rollout_batch_size(policy, self.config, self.runtime, length) if policy else 1

    def engine(self, policy: Policy) -> Engine:
        if policy not in self._engines:
            self._engines[policy] = Engine(policy, self.rollout_size, online=self.job.online)
            self.learner.size.last_resorts.append(self._engines[policy].give_up_graphs)
        return self._engines[policy]

    def add_reference(self, policy: Policy, also: Callable[[Batch], Batch] | None) -> Reference:
        self.models.require_open("reference")
        numerics = self.runtime.precision, self.runtime.device.type, self.config.model.quantize, policy.model.dtype
        identity = f"{self.models.fingerprints['model.name']} {numerics} {policy.temperature} {self.versions}"
        self.references.append(Reference(policy, self.learner, identity, also))
        return self.references[-1]

    def add_sampler(self, policy: Policy) -> Sampler:
        maker = self.outcome_maker(policy, self.splits)
        self.samplers.append(
            Sampler(
                maker,
                self.config,
                self.data,
                self.learner.score,
                steps=self.order.steps,
                needs_rewards=self.job.uses.rewards,
            )
        )
        return self.samplers[-1]

    def outcome_maker(self, policy: Policy, prompts: Splits) -> OutcomeMaker:
        """It loads the rewards."""
        config, context = self.config, RewardContext(self._trainer_state, self.pins.format_2)
        rewards = {name: (self._reward(name, prompts, context), each.weight) for name, each in config.rewards.items()}
        completer = Completer(self.engine(policy), config.rollout)
        return OutcomeMaker.of(completer, self.player, rewards, context, self.runtime)

    def _trainer_state(self) -> TrainerState:
        return TrainerState(self._steps_done, self.order.steps, self.order.epochs_in(self._steps_done))

    def _reward(self, name: str, prompts: Splits, context: RewardContext) -> Reward:
        settings = self.config.rewards[name]
        if settings.function is not None:
            return FunctionReward(name, settings, prompts, self.config.rollout, context)
        assert settings.model is not None
        source = self.models.source(settings.model, f"rewards.{name}.model")
        return self.models.add_reward(source, settings.label, self.learner.size)

    def paths(self) -> dict[str, list[str]]:
        """The ways of computing that are in use, by model."""
        decoders = {policy: [engine.paths.description] for policy, engine in self._engines.items()}
        networks: dict[str, Any] = self.models.trained_networks | self.models.frozen
        return {name: network.paths() + decoders.get(network, []) for name, network in networks.items()}

    def _functions(self) -> dict[str, list[Any]]:
        rollout, rewards = self.config.rollout, self.config.rewards
        named: dict[str, list[Any]] = {f"rewards.{name}.function": [each.function] for name, each in rewards.items()}
        return named | {"rollout.tools": list(rollout.tools), "rollout.environment": [rollout.environment]}

    def description(self) -> dict[str, Any]:
        """What the run is. Its `identity` must be the same on a resume."""
        named = {key: each for key, each in self._functions().items() if self.samplers or "rewards." not in key}
        held_out = self.eval_data
        functions = {  # only their names, since their code may be mended
            key: " ".join(str(each).replace(":", ".").rpartition(".")[2] for each in references)
            for key, references in named.items()
            if any(references)
        }
        models = {  # an offline recipe's rewards only evaluate
            key: digest for key, digest in self.models.fingerprints.items() if self.samplers or "rewards." not in key
        }
        return {
            "versions": self.versions,
            "config": self.job.tree(),
            "paths": self.job.paths(),
            "folder": self._folder,
            "identity": {"data.path": self.data.fingerprint} | models | functions,
            "columns": self.data.context_fingerprint,
            "code": self.code,
            "held_out": held_out
            and {
                "rows": len(held_out),
                "digests": [held_out.fingerprint, held_out.context_fingerprint],
                "temperature": self.config.eval.temperature if self.samplers else None,
            },
            "chat": self.chat,
            "pins": asdict(self.pins),
        }

    def batch(self, step: int) -> Batch:
        return Batch(self.data.take(self.order[step]), self.runtime.device)

    def eval_chunks(self, total: int) -> list[range]:
        size = self.job.eval_rows or max(total, 1)
        return [range(start, min(start + size, total)) for start in range(0, total, size)]

    def _eval_batch(self, rows: range) -> Batch:
        assert self.eval_data is not None
        return Batch(self.eval_data.take(rows), self.runtime.device)

    def score_references(self) -> None:
        """While the weights are the starting ones. Always from step 1, since a row's batch can change its last bit."""
        for reference in self.references:
            steps = self.order.steps if reference.also else min(self.order.steps, self.order.steps_for(1))
            held_out = self.eval_chunks(len(self.eval_data or ()))
            batches = itertools.chain(map(self.batch, range(1, steps + 1)), map(self._eval_batch, held_out))
            reference.prepare(batches, steps + len(held_out))

    def step(self, batch: Batch | None = None, lr_scale: float | None = None) -> Metrics:
        """The next step, with its timings. By default the batch and the rate are that step's own."""
        runtime, progress = self.runtime, self.progress
        self._steps_done, progress.step = progress.step, progress.step + 1
        batch = self.batch(progress.step) if batch is None else batch
        lr_scale = schedule(self.config.optimizer, progress.step, self.order.steps) if lr_scale is None else lr_scale
        seed_globals(runtime.device, self.config.seed, progress.step, Stream.GLOBALS_IN_STEP)
        for sampler in self.samplers:
            sampler.begin(progress.step)
        self.optimizer.scale_rates(lr_scale)
        tokens, start = self.learner.tokens, runtime.clock()
        with runtime.step() as phases:
            metrics = {name: float(value) for name, value in self.recipe.step(batch).items()}
            peak = runtime.peak_memory()
        seconds = runtime.clock() - start
        metrics |= {
            "lr": self.config.optimizer.lr * lr_scale,
            "step_seconds": seconds,
            "tokens_per_second": (self.learner.tokens - tokens) / seconds,
            "peak_memory_gb": peak / memory.GB,
            **{f"time/{phase}": spent for phase, spent in phases.items()},
        }
        progress.metrics = {name: x for name, x in progress.metrics.items() if name.startswith("eval/")} | metrics
        return metrics

    def seed_evaluation(self) -> None:
        """Every evaluation has the same random numbers and the last step's state, so a difference is the model's."""
        seed_globals(self.runtime.device, self.config.seed, 0, Stream.GLOBALS_IN_EVALUATION)
        self._steps_done = self.order.steps

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        self.seed_evaluation()
        for sampler in self.samplers:
            sampler.begin_evaluation()
        chunks = self.eval_chunks(len(self.eval_data or ()))
        self.learner.evaluated.clear()
        means = pooled((len(rows), self.recipe.evaluate(self._eval_batch(rows))) for rows in chunks)
        summarize = getattr(self.recipe, "summarize", dict)
        metrics = {f"eval/{name}": float(value) for name, value in summarize(means).items()}
        metrics |= {f"{name}_stderr": error for name, error in self._noise().items() if name in metrics and error >= 0}
        of_step = {name: x for name, x in self.progress.metrics.items() if not name.startswith("eval/")}
        self.progress.metrics = of_step | metrics
        return metrics

    def observe(self, metrics: Metrics) -> None:
        """Note whether the evaluation that has just given `metrics` is the best."""
        rewards = {}
        for sampler in self.samplers[:1] if self.config.eval.best else ():
            weights = {name: weight for name, (_, weight) in sampler.maker.rewards.items()}
            sizes = {len(group.outcomes) for group in sampler.evaluated}
            rewards = set_metrics.of_groups(sampler.evaluated, weights) if weights and len(sizes) == 1 else {}
        self.early_stopping.observe(self.progress.step, metrics, rewards)

    def _noise(self) -> dict[str, float]:
        """The standard errors of the evaluation's loss and reward, or NaN."""
        rewards = [group.rewards for sampler in self.samplers[:1] for group in sampler.evaluated]
        rated = [(np.nansum(each), np.isfinite(each).sum()) for each in rewards]
        return {"eval/loss": standard_error(self.learner.evaluated), "eval/reward": standard_error(rated)}

    # A checkpoint has the parts' `state_dict`s in one JSON file, and a folder for each part that holds tensors.

    def _parts(self) -> list[Any]:
        return [self.progress, self.order, self.learner, self.early_stopping]

    def tensor_parts(self) -> dict[str, Any]:
        return {name: model for name, (model, _) in self.models.trained.items()} | {"optimizer": self.optimizer}

    def state_dict(self) -> dict[str, Any]:
        sizes = {size.key: size.state_dict() for size in (self.learner.size, self.rollout_size)}
        return {key: value for part in self._parts() for key, value in part.state_dict().items()} | {"sizes": sizes}

    def load_sizes(self, state: dict[str, Any]) -> None:
        """Apart from `load`, since what is computed from the starting weights must be rounded as it was."""
        for size in self.learner.size, self.rollout_size:
            size.load_state_dict(state["sizes"][size.key])

    def load_part(self, name: str, home: Path, state: dict[str, Any]) -> None:
        try:
            self.tensor_parts()[name].load(home / name)
        except KeyError as error:
            raise InputError(f"{home} has no weight named {error}. It was saved under {state['versions']}") from error

    def load(self, checkpoint: Path, state: dict[str, Any]) -> None:
        for name in self.tensor_parts():
            self.load_part(name, checkpoint, state)
        for part in self._parts():
            part.load_state_dict(state)
