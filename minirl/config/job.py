"""A `Job` is what is to be run: the shared settings, a recipe, and the recipe's own settings.

Each section checks its own keys. A job checks those that cannot be right together across sections.
"""

import dataclasses
import glob
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from minirl.config import schema
from minirl.config.overrides import escaped
from minirl.config.schema import KeyPath, Rule
from minirl.config.settings import Config, RowKind
from minirl.errors import InputError
from minirl.files import shipped_recipes

ONLINE_SECTIONS = ("rollout", "rewards")  # they apply only where completions are sampled
# The names under which an environment's and an agent's own rewards are logged.
ENVIRONMENT_REWARD = "environment"
AGENT_REWARD = "agent"

SetBy = Literal["user", "shipped config"]


@dataclass(frozen=True, kw_only=True)
class Uses:
    """What a recipe will ask a run for, declared before anything is loaded.

    `minirl tune` estimates memory from the models.
    """

    policy: bool = True
    reward_model: bool = False
    frozen_copy: bool = False
    # A separate critic: True for a copy of the policy's backbone, or else a model's name.
    critic: bool | str = False
    # Further columns that it reads. A resume refuses data in which one of them has changed.
    columns: tuple[str, ...] = ()
    # The names of other frozen models, by the config key that gives each.
    frozen_models: Mapping[str, str] = field(default_factory=dict)
    # Whether a recipe that samples needs a reward.
    rewards: bool = True
    # The key among `frozen_models` of a model that the policy is to come near. Evaluations then
    # report `teacher_kl`.
    teacher: str | None = None
    # How many completions it samples for each prompt.
    group_size: int = 1
    # The names that its steps log beyond the standard ones. A reward's `log_metric` must not take
    # one of them.
    metrics: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.teacher is not None and self.teacher not in self.frozen_models:
            raise InputError(f"Uses.teacher is {self.teacher}, which is no key of frozen_models")


@dataclass(frozen=True)
class Job:
    """A checked config with its recipe. A job that only samples has no recipe."""

    config: Config
    module: Any  # the recipe's module, or None
    settings: Any  # an instance of the module's `Settings`, or None
    # Who set each dotted key. A key that is left to its default is not there.
    set_by: Mapping[str, SetBy] = field(default_factory=dict)
    # For each value from the environment that may be a secret, the text that fetches it again.
    references: Mapping[KeyPath, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_sampling(self)
        _check_model(self.config)
        _check_in_backward(self.config)
        _check_rewards(self.config)
        if hasattr(self.module, "check"):
            self.module.check(self.config, self.settings)

    # What the recipe declares

    @property
    def name(self) -> str:
        """The recipe's name, which is also that of its own section."""
        return Path(self.config.recipe).stem

    @property
    def rows(self) -> RowKind:
        """The kind of rows that the recipe takes."""
        return "prompts" if self.module is None else self.module.ROWS

    @property
    def online(self) -> bool:
        """Whether the recipe samples its own completions."""
        return self.rows == "prompts"

    @property
    def eval_rows(self) -> int | None:
        """The most held-out rows that the recipe takes at a time, or None if it wants them all."""
        return getattr(self.module, "EVAL_ROWS", None)

    @property
    def uses(self) -> Uses:
        """What the recipe will ask a run for."""
        if self.module is None:
            return Uses(rewards=False)
        declare = getattr(self.module, "uses", None)
        if callable(declare):
            return declare(self.settings)
        # The data's fingerprint covers these columns, so saved runs rest on this default.
        return Uses(columns=("margin",) if self.rows == "pairs" else ())

    # Single keys

    @property
    def given(self) -> frozenset[str]:
        """The dotted keys that are set, and not left to their defaults."""
        return frozenset(self.set_by)

    def set_by_user(self, key: str) -> bool:
        """Return whether `key` is set, and not only by a shipped config."""
        return self.set_by.get(key) == "user"

    def value(self, key: str) -> Any:
        """Return the value of a dotted key."""
        section, *path = key.split(".")
        found = self.settings if section == self.name else getattr(self.config, section)
        for name in path:
            found = found[name] if isinstance(found, dict) else getattr(found, name)
        return found

    def changed(self, values: Mapping[str, Any]) -> "Job":
        """Return the job with other values, by dotted key. They are checked once all are in place.

        A key that was left to its default now counts as set by the user.
        """
        shared = {}
        own = {}
        set_by = dict(self.set_by)
        for key, value in values.items():
            path = tuple(key.split("."))
            if path[0] == self.name:
                own[path[1:]] = value
            else:
                shared[path] = value
            set_by.setdefault(key, "user")
        config = schema.replaced_together(self.config, shared)
        settings = schema.replaced_together(self.settings, own)
        return dataclasses.replace(self, config=config, settings=settings, set_by=set_by)

    # All keys, as a run saves and compares them

    def tree(self) -> dict[str, Any]:
        """Return every setting, such that `load` gives the same job from any working directory.

        A value from the environment that may be a secret is there as its `${oc.env:NAME}`.
        """
        tree = self._to_tree(portable)
        if not self.online and not self.config.rewards:
            for section in ONLINE_SECTIONS:
                del tree[section]
        tree["resume"] = "auto"  # a saved config continues its own run, wherever that started
        for path, reference in self.references.items():
            tree = schema.replaced(tree, path, reference)
        return tree

    def paths(self) -> list[str]:
        """Return the values in `tree()` that name files or folders."""

        def only_paths(value: Any, rule: Rule) -> Any:
            return portable(value, rule) if rule.path else None

        values = schema.leaves(self._to_tree(only_paths)).values()
        # `portable` makes a value absolute if there is such a file, and leaves hub names alone.
        return sorted({value for value in values if value and Path(value).is_absolute()})

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings that decide the result, by dotted key. A resume may change none."""
        fixed: dict[str, Any] = {}
        for name, key in schema.fields(Config).items():
            if self.online or name not in ONLINE_SECTIONS:
                fixed |= schema.fixed_values(getattr(self.config, name), name, key.rule)
        if self.module is not None:
            fixed |= schema.fixed_values(self.settings, self.name, Rule())
        return fixed

    def _to_tree(self, leaf: Callable[[Any, Rule], Any]) -> dict[str, Any]:
        tree = schema.to_tree(self.config, leaf)
        if self.module is None:
            del tree["recipe"]
        else:
            tree[self.name] = schema.to_tree(self.settings, leaf)
        return tree


# Paths in settings


def portable(value: Any, rule: Rule) -> Any:
    """Return a setting as it is saved: a path is absolute, and no text is taken for a reference."""

    def saved(_: KeyPath, text: Any) -> Any:
        if not isinstance(text, str) or rule.text:
            return text
        if rule.path and text not in shipped_recipes():
            path, name = split_name(text)
            path = os.path.expanduser(path)  # noqa: PTH111
            if exists(path):
                text = f"{Path(path).absolute()}{name}"
        return escaped(text)

    return schema.map_leaves(value, saved)


def split_name(reference: str) -> tuple[str, str]:
    """Return `file.py:name` as `file.py` and `:name`. Any other path has an empty second part."""
    if ".py:" not in reference:
        return reference, ""
    path, colon, name = reference.rpartition(":")
    return path, colon + name


def exists(path: str) -> bool:
    """Return whether `path` is a file or a folder, or a glob that matches one."""
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207


# Settings that are each valid, and cannot be right together


def _check_sampling(job: Job) -> None:
    config = job.config
    rollout = config.rollout
    if job.online and job.uses.rewards and not (config.rewards or rollout.environment or rollout.agent):
        raise InputError(f"rewards: {job.name} needs one, as in rewards.NAME.model=...")
    if rollout.environment and ENVIRONMENT_REWARD in config.rewards:
        raise InputError(f"rewards.{ENVIRONMENT_REWARD}: that name is taken by the environment's own reward")
    if rollout.agent and AGENT_REWARD in config.rewards:
        raise InputError(f"rewards.{AGENT_REWARD}: that name is taken by the agent's own reward")
    if rollout.has_episodes:
        data = config.data
        if any(own.special_tokens != data.special_tokens for _, own in data.sources()):
            raise InputError("in episodes, no source can have its own special_tokens. Set data.special_tokens")
        if not job.online:
            raise InputError(
                f"rollout.agent, rollout.tools and rollout.environment do not apply to the {job.name} recipe"
            )


def _check_model(config: Config) -> None:
    model = config.model
    lora = model.lora
    quantized = model.quantize != "none"
    if not lora.rank and (lora.fixes_alpha or lora.targets):
        raise InputError("model.lora.rank is 0, so its other keys would do nothing")
    if quantized and not lora.rank:
        raise InputError("model.quantize needs model.lora.rank: 4-bit weights cannot train")
    if model.shard and (quantized or model.precision == "bf16" or "8bit" in config.optimizer.name):
        raise InputError("model.shard does not work with model.quantize, with pure bf16, or with 8-bit optimizers")


def _check_in_backward(config: Config) -> None:
    if not config.optimizer.in_backward:
        return
    if config.optimizer.max_grad_norm is not None:
        raise InputError(
            "optimizer.in_backward needs optimizer.max_grad_norm=null: the norm is known only after backward"
        )
    if config.model.precision == "fp16-mixed":
        raise InputError(
            "optimizer.in_backward cannot take back an update that overflowed, which model.precision=fp16-mixed needs"
        )
    if config.train.micro_batch_tokens != "auto":
        raise InputError(
            "optimizer.in_backward cannot add up gradients over micro-batches. Leave train.micro_batch_tokens on auto"
        )


def _check_rewards(config: Config) -> None:
    for name, reward in config.rewards.items():
        if (reward.model is None) == (reward.function is None):
            raise InputError(f"rewards.{name} needs either `model` or `function`")
        if reward.label is not None and reward.model is None:
            raise InputError(f"rewards.{name}.label is for a `model`")
        if reward.args is not None and reward.function is None:
            raise InputError(f"rewards.{name}.args is for a `function`")
