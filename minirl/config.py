"""One YAML file and its overrides, as checked settings."""

import dataclasses
import difflib
import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minirl import plugins, schema
from minirl.data.encoding import detect_encoding, open_text
from minirl.errors import InputError, first_line
from minirl.example import RowKind
from minirl.paths import RUN_FILE, shipped_config, shipped_configs
from minirl.settings import Config, Rule

RECIPES = "ppo", "dpo", "kto", "bco", "sft", "reward", "grpo"
LORA_LR_FACTOR = 10
_ONLINE = "rollout", "rewards"


@dataclasses.dataclass(frozen=True)
class Job:
    """A config, its recipe's module, and the recipe's own settings."""

    config: Config
    module: ModuleType
    settings: Any

    @property
    def name(self) -> str:
        return Path(self.config.recipe).stem

    @property
    def rows(self) -> RowKind:
        return self.module.ROWS

    @property
    def online(self) -> bool:
        return self.rows == "prompts"

    def _tree(self, leaf: Any) -> dict[str, Any]:
        tree = schema.unbuild(self.config, leaf) | {self.name: schema.unbuild(self.settings, leaf)}
        return {key: value for key, value in tree.items() if self.online or key not in _ONLINE}

    def tree(self) -> dict[str, Any]:
        """Every setting, such that `load` gives the same from any working directory."""
        return self._tree(_portable) | {"resume": "auto"}

    def maths(self) -> dict[str, Any]:
        """The settings that decide the result, by dotted key."""
        flat = schema.flatten(self._tree(lambda value, rule: value if rule.maths else ...))
        return {key: value for key, value in flat.items() if value is not ...}


def _portable(value: Any, rule: Rule) -> Any:
    if not isinstance(value, str) or rule.text:
        return value
    if rule.path and value not in RECIPES:
        path, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
        path = os.path.expanduser(path)  # noqa: PTH111
        if Path(path).exists() or glob.glob(path, recursive=True):  # noqa: PTH207
            value = f"{Path(path).absolute()}{colon}{name}"
    return value.replace("${", "\\${")


def load(source: str | os.PathLike | Mapping[str, Any], overrides: Iterable[str] = ()) -> Job:
    """`source` is a YAML file, a shipped config's name, or a mapping. Each override is `key=value`."""
    if isinstance(source, Mapping):
        tree, name = _nested(source, "the config"), None
    else:
        tree, name = _read(os.fspath(source))
    pairs = [_split(override) for override in ([overrides] if isinstance(overrides, str) else overrides)]
    recipe = dict(pairs).get("recipe", tree.get("recipe"))
    if recipe is not None:
        tree["recipe"] = recipe = str(recipe).lower() if str(recipe).lower() in RECIPES else str(recipe)
        pairs = [(key, value) for key, value in pairs if key != "recipe"]
    module, section = _recipe(recipe)
    own = section, module.Settings, dataclasses.field(kw_only=True)
    whole = dataclasses.make_dataclass("Whole", [own], bases=(Config,), frozen=True)
    tree = _resolve(whole, tree, pairs)
    for key in set(RECIPES) - {section} | (set() if module.ROWS == "prompts" else set(_ONLINE)):
        if tree.pop(key, None) is not None:
            raise InputError(f"{key} does not apply to the {section} recipe. Remove it, or override it with {key}=null")
    built = schema.build(whole, tree)
    config = Config(**{key: getattr(built, key) for key in schema.fields(Config)})
    if "lr" not in (tree.get("optimizer") or {}):
        lr = getattr(module, "LR", config.optimizer.lr) * (LORA_LR_FACTOR if config.model.lora.rank else 1)
        config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, lr=float(f"{lr:g}")))
    config = dataclasses.replace(config, output_dir=config.output_dir or f"runs/{name or section}")
    job = Job(config, module, getattr(built, section))
    _check_together(job)
    return job


def _read(source: str) -> tuple[dict[str, Any], str]:
    """The tree in a file, and the name that its run has by default."""
    path = Path(source).expanduser()
    if (path / RUN_FILE).is_file():
        path /= "config.yaml"
    name = path.stem
    if not path.is_file():
        if (shipped := shipped_config(source)) is None:
            near = [f"{source}.yaml"] * Path(f"{source}.yaml").is_file()
            near += difflib.get_close_matches(
                source if "/" in source else f"{source}/sentiment", shipped_configs(), 1, 0.85
            )
            hint = f"Did you mean {near[0]}?" if near else "`minirl ls` lists those."
            raise InputError(f"{source} is neither a file nor a shipped config. {hint}")
        path, name = shipped, f"{shipped.parent.name}/{shipped.stem}"
    if path.suffix in (".jsonl", ".csv", ".tsv", ".parquet"):
        raise InputError(f"{path} is data, and a YAML config is needed first. Name it there as data.path")
    try:
        with open_text(path, detect_encoding(path)) as file:
            tree = _parse(file.read(), str(path))
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(tree, Mapping):
        raise InputError(f"{path} must hold keys and values, such as `recipe: dpo`")
    tree = _nested(tree, str(path))
    if path.name == "config.yaml" and (path.parent / RUN_FILE).is_file():
        tree["output_dir"] = _portable(str(path.parent), Rule())
    return tree, name


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, and refuses a key that is given twice."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if key.value in names[:i]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse(text: str, origin: str) -> Any:
    # Indentation pasted from a web page has no-break spaces, which YAML would read as part of a key.
    text = re.sub(r"(?m)^[ \xa0]*(?:[\w.]+:\xa0)?", lambda match: match[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{origin}{line}: {problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin}: {first_line(error)}") from error


def _nested(tree: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A copy of `tree`, in which `optimizer.lr: x` at the top has become `optimizer: {lr: x}`."""

    def copied(value: Any, depth: int) -> Any:
        if depth > 8:
            raise InputError(f"{origin} is nested too deeply, or refers to itself")
        if isinstance(value, Mapping):
            return {str(key): copied(item, depth + 1) for key, item in value.items()}
        return [copied(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    out = copied(tree, 0)
    for key in [key for key in out if "." in key]:
        *sections, name = key.split(".")
        node = out
        for section in sections:
            node = node.setdefault(section, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or name in node:
            raise InputError(f"{origin}: {key} is given twice")
        node[name] = out.pop(key)
    return out


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key := key.strip().removeprefix("--")):
        raise InputError(f"an override looks like optimizer.lr=1e-5, with no spaces; this one is {override!r}")
    return key, value


def _recipe(recipe: Any) -> tuple[ModuleType, str]:
    if recipe in RECIPES:
        return plugins.module(f"minirl.recipes.{recipe}", "recipe"), recipe
    if not (isinstance(recipe, str) and recipe.endswith(".py")):
        found = "It is missing" if recipe is None else f"It is {recipe!r}"
        found += f", which is recipe=dpo dpo.loss={recipe}" if recipe in ("orpo", "simpo", "cpo", "ipo") else ""
        raise InputError(f"recipe must be one of {', '.join(RECIPES)}, or a .py file of your own. {found}")
    module, section = plugins.module(recipe, "recipe"), Path(recipe).stem
    if not section.isidentifier() or section in schema.fields(Config):
        raise InputError(f"recipe: {section} cannot name a config section. Rename {recipe}, as in my_recipe.py")
    if getattr(module, "ROWS", None) not in get_args(RowKind):
        raise InputError(f"recipe: {recipe} must set ROWS to one of {', '.join(get_args(RowKind))}")
    if not dataclasses.is_dataclass(getattr(module, "Settings", None)) or not hasattr(module, "Recipe"):
        raise InputError(f"recipe: {recipe} must define a dataclass Settings and a class Recipe")
    return module, section


def _child(kind: Any, rule: Rule, name: str) -> tuple[Any, Rule]:
    """The type and rule of `name` inside `kind`. Unknown keys pass here, and are refused when the tree is built."""
    if dataclasses.is_dataclass(kind):
        return schema.fields(kind)[name][:2] if name in schema.fields(kind) else (Any, Rule(text=True))
    return schema.member(kind, dict) or Any, rule


def _shield(value: Any, kind: Any, rule: Rule, key: str) -> Any:
    """Free text as bytes, in which OmegaConf sees no `${...}`."""
    if isinstance(value, Mapping):
        return {k: _shield(v, *_child(kind, rule, k), key and f"{key}.{k}" or k) for k, v in value.items()}  # noqa: RUF021
    if isinstance(value, list):
        return [_shield(item, kind, rule, key) for item in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if callable(value):
        raise InputError(f"{key} must be given by name, as in file.py:function, so that the run can be resumed")
    if isinstance(value, str):
        if not rule.text and value.startswith(("\u201c", "\u2018")):
            raise InputError(f"{key} is in curly quotes: {value}. Use straight quotes, or none")
        return value.encode(errors="surrogatepass") if rule.text else value
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _unshield(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unshield(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshield(item) for item in value]
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value


def _resolve(whole: type, tree: dict[str, Any], overrides: list[tuple[str, str]]) -> dict[str, Any]:
    """`tree` with the overrides applied and `${other.key}` filled in."""
    try:
        merged = OmegaConf.create(_shield(tree, whole, Rule(), ""))
        for key, text in overrides:
            kind, rule = whole, Rule()
            for name in key.split("."):
                kind, rule = _child(kind, rule, name)
            section = dataclasses.is_dataclass(kind)
            holds_more = section or kind is Any or schema.member(kind, list) or schema.member(kind, dict)
            value: Any = None if text in ("", "null") else text
            if holds_more and text.startswith(("[", "{")):
                value = _parse(text, f"the override of {key}")
            OmegaConf.update(merged, key, _shield(value, kind, rule, key), merge=section)
        return _unshield(OmegaConf.to_container(merged, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        missing = "Missing mandatory value" in str(error)
        raise InputError(f"{error.full_key}: {'give it a value' if missing else first_line(error)}") from error


def _check_together(job: Job) -> None:
    """Settings that are each valid, and cannot be right together."""
    model, optimizer = job.config.model, job.config.optimizer
    lora = model.lora
    for wrong, message in (
        (job.online and not job.config.rewards, f"rewards: {job.name} needs one, as in rewards.NAME.model=..."),
        (job.online and model.shard, "model.shard is for the offline recipes: sampling cannot keep processes in step"),
        (not lora.rank and (lora.alpha or lora.targets), "model.lora.rank is 0, so its other keys would do nothing"),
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
    if hasattr(job.module, "check"):
        job.module.check(job.config, job.settings)
