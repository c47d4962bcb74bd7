"""From a config's name and overrides to a `Job`."""

import contextlib
import dataclasses
import difflib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from minirl import plugins
from minirl.config import saved, schema, validation
from minirl.config.job import ONLINE_SECTIONS, Job, exists, portable, split_name
from minirl.config.overrides import Overrides, as_pairs, overridden_keys, resolve
from minirl.config.parsing import MAX_CHARACTERS, NO_PATH, can_be_path, nested, parse_yaml
from minirl.config.schema import Rule
from minirl.config.settings import Config, RowKind
from minirl.errors import InputError, first_line
from minirl.files import RUN_FILE, shipped_config, shipped_configs, shipped_recipes
from minirl.text import read_text

LORA_LR_FACTOR = 10


def load(source: str | os.PathLike | Mapping[str, Any], overrides: Overrides = (), *, environment: bool = True) -> Job:
    """`source` is a YAML file, a shipped config's name, or a mapping. Overrides are `key=value`, or a mapping.

    Without `environment`, no environment variable is read, and a reference to one stays as text.
    """
    pairs = as_pairs(overrides)
    if isinstance(source, Mapping):
        tree, name = nested(source, "the config"), None
    else:
        tree, name = _read(os.fspath(source), pairs)
    is_shipped = name in shipped_configs()
    recipe = dict(pairs).get("recipe", tree.get("recipe"))
    if is_shipped and Path(str(recipe)).stem.lower() != tree["recipe"]:
        tree.pop(tree["recipe"], None)  # the settings of the recipe that is replaced
    if recipe is not None:
        tree["recipe"] = recipe = str(recipe).lower() if str(recipe).lower() in shipped_recipes() else str(recipe)
        pairs = [(key, value) for key, value in pairs if key != "recipe"]
        _require_path(recipe, "recipe")
    module, section = _recipe(recipe)
    own = section, module.Settings, dataclasses.field(kw_only=True)
    root = dataclasses.make_dataclass("Root", [own], bases=(Config,), frozen=True)
    tree, references = resolve(root, tree, pairs, environment=environment)
    evaluation = tree.get("eval")
    samples = module.ROWS == "prompts" or (
        tree.get("rewards") and isinstance(evaluation, dict) and evaluation.get("sets")
    )
    for key in set(shipped_recipes()) - {section} | (set() if samples else set(ONLINE_SECTIONS)):
        if tree.pop(key, None) is not None:
            raise InputError(f"{key} does not apply to the {section} recipe. Remove it, or override it with {key}=null")
    built = validation.build(root, tree)
    config = Config(**{key: getattr(built, key) for key in schema.fields(Config)})
    if "lr" not in (tree.get("optimizer") or {}):
        lr = getattr(module, "LR", config.optimizer.lr) * (LORA_LR_FACTOR if config.model.lora.rank else 1)
        config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, lr=float(f"{lr:g}")))
    config = dataclasses.replace(config, output_dir=config.output_dir or f"runs/{name or section}")
    _require_path(config.output_dir, "output_dir")
    _require_path(config.resume, "resume")
    given = frozenset(_keys_in(tree))
    preset = _untouched(given, overridden_keys(root, pairs)) if is_shipped else frozenset()
    job = Job(config, module, getattr(built, section), given, preset=preset)
    secret = {path: text for path, text in references.items() if _may_be_secret(job, root, path)}
    return dataclasses.replace(job, references=secret) if secret else job


def _keys_in(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        yield prefix + name
        if isinstance(value, Mapping):
            yield from _keys_in(value, f"{prefix}{name}.")


def _untouched(keys: frozenset[str], overridden: set[str]) -> frozenset[str]:
    """Return the `keys` that are not overridden themselves, by a section that holds them, or in a part."""

    def overlap(key: str, other: str) -> bool:
        return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")

    return frozenset(key for key in keys if not any(overlap(key, other) for other in overridden))


def _may_be_secret(job: Job, root: type, path: tuple[str, ...]) -> bool:
    """Whether a value goes to the user's own code as text. Other settings are saved as they were in the run."""
    found = [value for place, value in schema.leaves(job.tree()).items() if place[: len(path)] == path]
    kind, rule, _ = schema.find(root, path)
    if not found or (path[0] not in schema.fields(Config) and job.config.recipe in shipped_recipes()):
        return False
    if path[0] != job.name:
        return kind is Any or path[-1] == "args"
    texts = [value for value in found if isinstance(value, str) and value not in schema.literals(kind)]
    return any(not (rule.path and exists(split_name(text)[0])) for text in texts)


def _require_path(text: str, key: str) -> None:
    if not can_be_path(text):
        raise InputError(f"{key}: {NO_PATH}")
    if os.path.expanduser(text).startswith("~") and key in ("output_dir", "resume"):  # noqa: PTH111
        raise InputError(f"{key}: there is no home folder for {text.partition('/')[0]}")


def _read(source: str, overrides: list[tuple[str, Any]]) -> tuple[dict[str, Any], str]:
    """The tree in a file, and the name that its run has by default."""
    _require_path(source, "the config's name")
    path = Path(os.path.expanduser(source))  # noqa: PTH111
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
        if path.stat().st_size > 4 * MAX_CHARACTERS:
            raise InputError(f"{path} is too long: a config has at most {MAX_CHARACTERS:,} characters")
        tree = parse_yaml(read_text(path), str(path))
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(tree, Mapping):
        raise InputError(f"{path} must hold keys and values, such as `recipe: dpo`")
    tree = nested(tree, str(path))
    if path.name == "config.yaml" and (path.parent / RUN_FILE).is_file():
        record = {}
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # the run says what is wrong with it
            record = dict(json.loads((path.parent / RUN_FILE).read_bytes()))
            tree["output_dir"] = record["config"]["output_dir"]
        record = saved.opened(record | {"config": tree}, path.parent)
        saved.require_files(record, overrides)
        tree = record["config"] | {"output_dir": portable(str(path.parent), Rule())}
    return tree, name


def _recipe(recipe: Any) -> tuple[ModuleType, str]:
    if recipe in shipped_recipes():
        return plugins.module(f"minirl.recipes.{recipe}", "recipe"), recipe
    if not (isinstance(recipe, str) and recipe.endswith(".py")):
        found = "It is missing" if recipe is None else f"It is {recipe!r}{_setting_named(recipe)}"
        raise InputError(f"recipe must be one of {', '.join(shipped_recipes())}, or a .py file of your own. {found}")
    module, section = plugins.module(recipe, "recipe"), Path(recipe).stem
    if not section.isidentifier() or section in schema.fields(Config):
        raise InputError(f"recipe: {section} cannot name a config section. Rename {recipe}, as in my_recipe.py")
    if getattr(module, "ROWS", None) not in get_args(RowKind):
        raise InputError(f"recipe: {recipe} must set ROWS to one of {', '.join(get_args(RowKind))}")
    if not dataclasses.is_dataclass(getattr(module, "Settings", None)) or not hasattr(module, "Recipe"):
        raise InputError(f"recipe: {recipe} must define a dataclass Settings and a class Recipe")
    return module, section


def _setting_named(value: Any) -> str:
    """For a name that is a recipe's setting and no recipe, as a loss may be."""
    for recipe in shipped_recipes():
        for key, (kind, rule, _) in schema.keys(_recipe(recipe)[0].Settings, f"{recipe}."):
            if str in schema.union_members(kind) and not rule.path and f"`{value}`" in rule.doc:
                return f", which is recipe={recipe} {key}={value}"
    return ""
