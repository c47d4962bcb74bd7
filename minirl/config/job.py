"""What is to be run: the shared settings, a recipe, and the recipe's own settings."""

import dataclasses
import glob
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from minirl.config import schema
from minirl.config.overrides import escaped
from minirl.config.schema import Rule
from minirl.config.settings import Config, RowKind
from minirl.errors import InputError
from minirl.files import shipped_recipes

ONLINE_SECTIONS = "rollout", "rewards"
ENVIRONMENT_REWARD = "environment"  # the name under which it is logged


@dataclasses.dataclass(frozen=True, kw_only=True)
class Uses:
    """What a recipe will ask a run for, declared before anything is loaded.

    `minirl tune` estimates memory from the models. A resume refuses data in which one of the `columns` has changed.
    """

    policy: bool = True
    reward_model: bool = False
    frozen_copy: bool = False
    critic: bool | str = False  # a separate one: True for a copy of the policy's backbone, or a model's name
    columns: tuple[str, ...] = ()
    frozen_models: Mapping[str, str] = dataclasses.field(default_factory=dict)  # names, by the key that gives each
    rewards: bool = True  # whether a recipe that samples needs one


@dataclasses.dataclass(frozen=True)
class Job:
    """A config, its recipe's module, and the recipe's own settings."""

    config: Config
    module: ModuleType
    settings: Any
    given: frozenset[str] = frozenset()  # the dotted keys that do not have their defaults
    references: Mapping[tuple[str, ...], str] = dataclasses.field(default_factory=dict)  # to environment variables
    preset: frozenset[str] = frozenset()  # the keys in `given` that a shipped config sets, and the user does not

    def __post_init__(self) -> None:
        _check_together(self)

    @property
    def name(self) -> str:
        return Path(self.config.recipe).stem

    @property
    def rows(self) -> RowKind:
        return self.module.ROWS

    @property
    def online(self) -> bool:
        return self.rows == "prompts"

    @property
    def eval_rows(self) -> int | None:
        """The most held-out rows that the recipe takes at a time. None: it wants them all."""
        return getattr(self.module, "EVAL_ROWS", None)

    @property
    def uses(self) -> Uses:
        if callable(declare := getattr(self.module, "uses", None)):
            return declare(self.settings)
        return Uses(columns=("margin",) if self.rows == "pairs" else ())  # saved runs' fingerprints rest on this

    def value(self, key: str) -> Any:
        section, *path = key.split(".")
        found = self.settings if section == self.name else getattr(self.config, section)
        for name in path:
            found = found[name] if isinstance(found, dict) else getattr(found, name)
        return found

    def changed(self, values: Mapping[str, Any]) -> "Job":
        """Return the job with other values, by dotted key."""
        config, settings = self.config, self.settings
        for key, value in values.items():
            section, *path = key.split(".")
            if section == self.name:
                settings = schema.replaced(settings, path, value)
            else:
                config = schema.replaced(config, [section, *path], value)
        return dataclasses.replace(self, config=config, settings=settings, given=self.given.union(values))

    def _tree(self, leaf: Any, *, sampling: bool) -> dict[str, Any]:
        tree = schema.to_tree(self.config, leaf) | {self.name: schema.to_tree(self.settings, leaf)}
        return {key: value for key, value in tree.items() if sampling or key not in ONLINE_SECTIONS}

    def tree(self) -> dict[str, Any]:
        """Every setting, such that `load` gives the same from any working directory.

        What may be a secret from the environment is there as its `${oc.env:NAME}`.
        """
        tree = self._tree(portable, sampling=self.online or bool(self.config.rewards)) | {"resume": "auto"}
        for path, reference in self.references.items():
            tree = schema.replaced(tree, path, reference)
        return tree

    def paths(self) -> list[str]:
        """Return the values in `tree` that name files or folders."""
        tree = self._tree(lambda value, rule: rule.path and portable(value, rule), sampling=True)
        return sorted({value for value in schema.leaves(tree).values() if value and Path(value).is_absolute()})

    def maths(self) -> dict[str, Any]:
        """The settings that decide the result, by dotted key."""
        flat = schema.flatten(self._tree(lambda value, rule: value if rule.maths else ..., sampling=self.online))
        return {key: value for key, value in flat.items() if value is not ...}


def portable(value: Any, rule: Rule) -> Any:
    """Return a setting as it is saved: a path is absolute, and no text is taken for a reference."""

    def saved(_: object, text: Any) -> Any:
        if not isinstance(text, str) or rule.text:
            return text
        if rule.path and text not in shipped_recipes():
            path, name = split_name(text)
            path = os.path.expanduser(path)  # noqa: PTH111
            text = f"{Path(path).absolute()}{name}" if exists(path) else text
        return escaped(text)

    return schema.map_leaves(value, saved)


def split_name(reference: str) -> tuple[str, str]:
    """Return `file.py:name` as `file.py` and `:name`. Any other path has no second part."""
    path, colon, name = reference.rpartition(":") if ".py:" in reference else (reference, "", "")
    return path, colon + name


def exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207


def _check_together(job: Job) -> None:
    """Settings that are each valid, and cannot be right together."""
    model, optimizer, rollout, data = job.config.model, job.config.optimizer, job.config.rollout, job.config.data
    lora = model.lora
    for wrong, message in (
        (
            job.online and job.uses.rewards and not job.config.rewards and not rollout.environment,
            f"rewards: {job.name} needs one, as in rewards.NAME.model=...",
        ),
        (
            rollout.environment and ENVIRONMENT_REWARD in job.config.rewards,
            f"rewards.{ENVIRONMENT_REWARD}: that name is taken by the environment's own reward",
        ),
        (
            rollout.has_episodes and any(own.special_tokens != data.special_tokens for _, own in data.sources()),
            "with tools or an environment, no source can have its own special_tokens. Set data.special_tokens",
        ),
        (
            not job.online and rollout.has_episodes,
            f"rollout.tools and rollout.environment do not apply to the {job.name} recipe",
        ),
        (job.config.rewards and not job.online and model.shard, "with model.shard, leave rewards to `minirl eval`"),
        (job.online and model.shard, "model.shard is for the offline recipes: sampling cannot keep processes in step"),
        (
            not lora.rank and (lora.fixes_alpha or lora.targets),
            "model.lora.rank is 0, so its other keys would do nothing",
        ),
        (
            model.quantize != "none" and not lora.rank,
            "model.quantize needs model.lora.rank: 4-bit weights cannot train",
        ),
        (
            model.shard and (model.quantize != "none" or model.precision == "bf16" or "8bit" in optimizer.name),
            "model.shard does not work with model.quantize, with pure bf16, or with 8-bit optimizers",
        ),
        (
            optimizer.in_backward and optimizer.max_grad_norm is not None,
            "optimizer.in_backward needs optimizer.max_grad_norm=null: the norm is known only after backward",
        ),
        (
            optimizer.in_backward and model.precision == "fp16-mixed",
            "optimizer.in_backward cannot take back an update that overflowed, which model.precision=fp16-mixed needs",
        ),
        (
            optimizer.in_backward and job.config.train.micro_batch_tokens != "auto",
            "optimizer.in_backward cannot add up gradients over micro-batches. Leave train.micro_batch_tokens on auto",
        ),
    ):
        if wrong:
            raise InputError(message)
    for name, reward in job.config.rewards.items():
        if (reward.model is None) == (reward.function is None):
            raise InputError(f"rewards.{name} needs either `model` or `function`")
        if reward.label is not None and reward.model is None:
            raise InputError(f"rewards.{name}.label is for a `model`")
        if reward.args is not None and reward.function is None:
            raise InputError(f"rewards.{name}.args is for a `function`")
    if hasattr(job.module, "check"):
        job.module.check(job.config, job.settings)
