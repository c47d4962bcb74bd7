"""Finding a mistyped key at once. Validating a config imports its recipe, and so waits for torch."""

import ast
import dataclasses
import difflib
from pathlib import Path
from typing import Any

from minirl import files
from minirl.config import loader, schema
from minirl.config.overrides import Overrides, as_pairs
from minirl.config.settings import Config
from minirl.config.validation import TYPO
from minirl.errors import InputError


def refuse_typos(source: str, overrides: Overrides) -> None:
    """Raise for a key that is nearly the name of a setting. Any other fault is left to `load`."""
    try:
        tree, _ = loader.read(source)
        pairs = dict(as_pairs(overrides))
    except InputError:
        return
    recipe = str(pairs.get("recipe", tree.get("recipe"))).lower()
    if recipe not in files.shipped_recipes():
        return
    known: dict[str, Any] = _names(Config) | dict.fromkeys(files.shipped_recipes())
    known[recipe] = dict.fromkeys(_declared_names(recipe))

    # An override may take the file's key out, with its section.
    overridden = tuple(f"{key}." for key in pairs)
    in_file = [".".join(map(str, path)) for path in schema.leaves(tree)]
    for key in [*pairs, *(key for key in in_file if not f"{key}.".startswith(overridden))]:
        _check(key.split("."), known, "")


def _names(cls: Any) -> dict[str, Any]:
    """Return the tree of a section's keys, with None for each that is no section."""
    kinds = {name: kind for name, (kind, _, _) in schema.fields(cls).items()}
    return {name: _names(kind) if dataclasses.is_dataclass(kind) else None for name, kind in kinds.items()}


def _declared_names(recipe: str) -> list[str]:
    """Return the names of a shipped recipe's settings, from its source."""
    module = ast.parse((Path(files.__file__).parent / "recipes" / f"{recipe}.py").read_bytes())
    (settings,) = [each for each in module.body if isinstance(each, ast.ClassDef) and each.name == "Settings"]
    return [ast.unparse(line.target) for line in settings.body if isinstance(line, ast.AnnAssign)]


def _check(path: list[str], known: dict[str, Any], section: str) -> None:
    name, *rest = path
    if name not in known:
        for near in difflib.get_close_matches(name.lower(), known, n=1, cutoff=TYPO):
            raise InputError(f"{section}{name} is not a setting. Did you mean {section}{near}?")
    elif rest and known[name]:
        _check(rest, known[name], f"{section}{name}.")
