"""From a config and its overrides to a `Job`.

The steps are: read the YAML file, import the recipe, apply the overrides and fill in references,
validate, and choose the defaults that depend on other keys. The recipe comes early because it
declares a section of its own, and a key's type says how its override is read.
"""

import dataclasses
import difflib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from minirl import plugins
from minirl.config import schema, validation
from minirl.config.job import ONLINE_SECTIONS, Job, SetBy, exists, split_name
from minirl.config.overrides import Overrides, Pairs, as_pairs, resolve
from minirl.config.parsing import MAX_CHARACTERS, NO_PATH, TOO_LONG, can_be_path, nested, parse_yaml
from minirl.config.schema import KeyPath
from minirl.config.settings import Config, RowKind
from minirl.errors import InputError, first_line
from minirl.files import shipped_config, shipped_configs, shipped_recipes
from minirl.text import read_text

LORA_LR_FACTOR = 10  # adapters want a higher learning rate than the recipe's own for all weights


def load(
    source: str | os.PathLike | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    environment: bool = True,
) -> Job:
    """Return the job that `source` describes: a YAML file, a shipped config's name, or a mapping.

    `overrides` are `key=value` strings, or a mapping. Without `environment`, no environment
    variable is read, and a reference to one stays as text.
    """
    pairs = as_pairs(overrides)
    if isinstance(source, Mapping):
        tree = nested(source, "the config")
        name = None
    else:
        tree, name = read(os.fspath(source))

    recipe = _recipe_name(dict(pairs).get("recipe", tree.get("recipe")))
    if name in shipped_configs() and Path(recipe).stem.lower() != tree["recipe"]:
        tree.pop(tree["recipe"], None)  # the settings of the recipe that is replaced
    tree["recipe"] = recipe
    pairs = [(key, value) for key, value in pairs if key != "recipe"]
    return _build(tree, pairs, _import_recipe(recipe), name, environment=environment)


def load_sampling(tree: Mapping[str, Any], overrides: Overrides = ()) -> Job:
    """Return a job that only samples, for `minirl generate`. `tree` has no `recipe` key.

    The job reads the keys of data, rollout and rewards for any model, and imports no recipe.
    """
    pairs = as_pairs(overrides)
    tree = nested(tree, "the config") | {"recipe": "generate"}
    return _build(tree, pairs, module=None, name=None, environment=True)


# Reading the file


def read_file(path: str | os.PathLike) -> dict[str, Any]:
    """Return the YAML file at `path` as a nested tree, which `load` takes."""
    file = Path(path)
    if file.suffix in (".jsonl", ".csv", ".tsv", ".parquet"):
        raise InputError(f"{file} is data, and a YAML config is needed first. Name it there as data.path")
    try:
        if file.stat().st_size > 4 * MAX_CHARACTERS:  # a character is at most four bytes
            raise InputError(f"{file} {TOO_LONG}")
        tree = parse_yaml(read_text(file), str(file))
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from error
    if not isinstance(tree, Mapping):
        raise InputError(f"{file} must hold keys and values, such as `recipe: dpo`")
    return nested(tree, str(file))


def read(source: str) -> tuple[dict[str, Any], str]:
    """Return the tree of a file or a shipped config, and the name that its run has by default."""
    _require_path(source, "the config's name")
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if path.is_file():
        return read_file(path), path.stem
    shipped = shipped_config(source)
    if shipped is None:
        raise InputError(f"{source} is neither a file nor a shipped config. {_suggestion(source)}")
    return read_file(shipped), f"{shipped.parent.name}/{shipped.stem}"


def _suggestion(source: str) -> str:
    """Return a hint at the config that the user may have meant by `source`."""
    if Path(f"{source}.yaml").is_file():
        return f"Did you mean {source}.yaml?"
    # For a recipe's name alone, suggest its introductory config.
    wanted = source if "/" in source else f"{source}/sentiment"
    near = difflib.get_close_matches(wanted, shipped_configs(), n=1, cutoff=0.85)
    return f"Did you mean {near[0]}?" if near else "`minirl ls` lists those."


def _require_path(text: str, key: str) -> None:
    if not can_be_path(text):
        raise InputError(f"{key}: {NO_PATH}")


# Importing the recipe


def _recipe_name(value: Any) -> str:
    """Return the value of `recipe` as a shipped recipe's name in lower case, or a `.py` file."""
    choices = f"recipe must be one of {', '.join(shipped_recipes())}, or a .py file of your own"
    if value is None:
        raise InputError(f"{choices}. It is missing")
    recipe = str(value)
    if recipe.lower() in shipped_recipes():
        return recipe.lower()
    _require_path(recipe, "recipe")
    if not recipe.endswith(".py"):
        raise InputError(f"{choices}. It is {recipe!r}{_as_a_setting(recipe)}")
    return recipe


def _as_a_setting(word: str) -> str:
    """Return a hint if `word` is a value of a recipe's setting, as `orpo` is a loss of DPO."""
    for recipe in shipped_recipes():
        settings = _import_recipe(recipe).Settings
        for key, (kind, rule, _) in schema.keys(settings, f"{recipe}."):
            if str in schema.union_members(kind) and not rule.path and f"`{word}`" in rule.doc:
                return f", which is recipe={recipe} {key}={word}"
    return ""


def _import_recipe(recipe: str) -> ModuleType:
    """Return the module of a shipped recipe, or of a user's file that has a recipe's parts."""
    if recipe in shipped_recipes():
        return plugins.module(f"minirl.recipes.{recipe}", "recipe")
    module = plugins.module(recipe, "recipe")
    section = Path(recipe).stem
    if not section.isidentifier() or section in schema.fields(Config):
        raise InputError(f"recipe: {section} cannot name a config section. Rename {recipe}, as in my_recipe.py")
    kinds = get_args(RowKind)
    if getattr(module, "ROWS", None) not in kinds:
        raise InputError(f"recipe: {recipe} must set ROWS to one of {', '.join(kinds)}")
    has_settings = dataclasses.is_dataclass(getattr(module, "Settings", None))
    if not has_settings or not hasattr(module, "Recipe"):
        raise InputError(f"recipe: {recipe} must define a dataclass Settings and a class Recipe")
    return module


# Building the job


def _build(
    tree: dict[str, Any],
    overrides: Pairs,
    module: ModuleType | None,
    name: str | None,
    *,
    environment: bool,
) -> Job:
    """Return the job for a tree and its recipe's `module`. `name` is the config's, or None."""
    section = Path(tree["recipe"]).stem
    root = _root_class(module, section)
    tree, references, overridden = resolve(root, tree, overrides, environment=environment)
    _remove_foreign_sections(tree, section, online=module is None or module.ROWS == "prompts")

    built = validation.build(root, tree)
    config = Config(**{key: getattr(built, key) for key in schema.fields(Config)})
    settings = None if module is None else getattr(built, section)

    if "lr" not in (tree.get("optimizer") or {}):
        config = schema.replaced(config, ["optimizer", "lr"], _default_lr(config, module))
    if not config.output_dir:
        config = dataclasses.replace(config, output_dir=f"runs/{name or section}")
    _require_folder(config.output_dir, "output_dir")
    _require_folder(config.resume, "resume")

    set_by = _who_set(tree, overridden, is_shipped=name in shipped_configs())
    job = Job(config, module, settings, set_by)
    secret = {path: text for path, text in references.items() if _may_be_secret(job, root, path)}
    return dataclasses.replace(job, references=secret) if secret else job


def _root_class(module: ModuleType | None, section: str) -> type:
    """Return the dataclass of a whole config: the shared sections, and the recipe's own."""
    if module is None:
        return Config
    own = (section, module.Settings, dataclasses.field(kw_only=True))
    return dataclasses.make_dataclass("Root", [own], bases=(Config,), frozen=True)


def _remove_foreign_sections(tree: dict[str, Any], section: str, *, online: bool) -> None:
    """Refuse the sections that would do nothing under this recipe, and remove the null ones."""
    foreign = [recipe for recipe in shipped_recipes() if recipe != section]
    # An offline recipe samples too, if it has rewards for the prompts in `eval.sets`.
    evaluation = tree.get("eval")
    scores_sets = tree.get("rewards") and isinstance(evaluation, dict) and evaluation.get("sets")
    if not online and not scores_sets:
        foreign += ONLINE_SECTIONS
    for key in foreign:
        if tree.pop(key, None) is not None:
            raise InputError(f"{key} does not apply to the {section} recipe. Remove it, or override it with {key}=null")


def _default_lr(config: Config, module: ModuleType | None) -> float:
    """Return the learning rate for a config that sets none."""
    lr = getattr(module, "LR", config.optimizer.lr)
    if config.model.lora.rank:
        lr *= LORA_LR_FACTOR
    return float(f"{lr:g}")  # 1e-05, and not the product's 9.999999999999999e-06


def _require_folder(text: str, key: str) -> None:
    _require_path(text, key)
    if os.path.expanduser(text).startswith("~"):  # noqa: PTH111
        raise InputError(f"{key}: there is no home folder for {text.partition('/')[0]}")


def _who_set(tree: dict[str, Any], overridden: set[str], *, is_shipped: bool) -> dict[str, SetBy]:
    """Return who set each key and section of `tree`, in which the overrides are in place.

    A shipped config may change between releases, so a resume tells its keys from the user's.
    """
    set_by: dict[str, SetBy] = {}
    for key in _keys_in(tree):
        is_overridden = any(_overlap(key, other) for other in overridden)
        set_by[key] = "shipped config" if is_shipped and not is_overridden else "user"
    return set_by


def _keys_in(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of `tree`, with those of its sections."""
    for name, value in tree.items():
        yield prefix + name
        if isinstance(value, Mapping):
            yield from _keys_in(value, f"{prefix}{name}.")


def _overlap(key: str, other: str) -> bool:
    """Return whether two dotted keys are the same, or one is a part of the other."""
    return key == other or key.startswith(f"{other}.") or other.startswith(f"{key}.")


def _may_be_secret(job: Job, root: type, path: KeyPath) -> bool:
    """Return whether the value at `path` goes to the user's own code as text.

    Only such a value is saved as its reference to the environment. Any other is saved as it was in
    the run, so that the record says what was trained.
    """
    leaves = schema.leaves(job.tree())
    values = [value for place, value in leaves.items() if place[: len(path)] == path]
    if not values:
        return False
    kind, rule, _ = schema.find(root, path)
    if path[0] != job.name:
        return kind is Any or path[-1] == "args"
    if job.config.recipe in shipped_recipes():
        return False

    # In the section of a user's recipe, any text may be a secret but a keyword or a file's name.
    for value in values:
        if isinstance(value, str) and value not in schema.literals(kind):
            file, _name = split_name(value)
            if not (rule.path and exists(file)):
                return True
    return False
