"""What docs/architecture.md says of the source, beyond the import contracts."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from minirl.config import schema
from minirl.config.settings import Config
from minirl.metrics import STANDARD_METRICS
from tests import toys

ROOT = Path(__file__).parent.parent


def trees(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in paths}


def recipes_own_names():
    """Each recipe's name, its settings and the metrics that it logs, unless the framework has the same word."""
    names = set(toys.RECIPES)
    for recipe in toys.RECIPES:
        module = importlib.import_module(f"minirl.recipes.{recipe}")
        names |= set(schema.fields(module.Settings))
        for node in ast.walk(ast.parse(Path(module.__file__).read_text("utf-8"))):
            if isinstance(node, ast.Dict):
                names |= {key.value for key in node.keys if isinstance(key, ast.Constant)}
    shared = {part for key, _ in schema.keys(Config) for part in key.split(".")}
    # These are also a role of `load_model`, a verdict's metric, and a column of samples.jsonl.
    return names - shared - STANDARD_METRICS - {"critic", "margin", "advantage"}


def knowledge_of_recipes(tree, names):
    """The strings by which code picks out a recipe, a setting or a metric, and its reads of a recipe's settings."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            is_role = node.value == "teacher"
            found |= set() if is_role else names.intersection(re.split(r"[.|()]", node.value))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("job.settings"):
            found.add(node.attr)
    return found


@pytest.mark.parametrize(
    "code",
    [
        'job.name == "dpo"',
        'key.endswith(".teacher")',
        'getattr(job.settings, "group_size", 1)',
        "self.job.settings.anything",
        're.compile("step|(policy|value)_loss|clip_fraction")',
    ],
)
def test_knowledge_of_a_recipe_is_noticed(code):
    assert knowledge_of_recipes(ast.parse(code), recipes_own_names())


def test_the_framework_knows_no_recipe():
    names = recipes_own_names()
    source = {path: tree for path, tree in trees("minirl").items() if "ops" not in path.parts}  # `ops` names losses
    assert len(source) > 50
    found = {str(path): knowledge_of_recipes(tree, names) for path, tree in source.items()}
    assert {path: words for path, words in found.items() if words} == {}


def test_the_source_patches_nothing_with_mock():
    for path, tree in trees("minirl", "recipes").items():
        imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not any("unittest" in line for line in imports), path


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = set(re.findall(r"`([\w/.-]+(?:\.py|/))`", page))
    assert len(paths) > 40
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "minirl" / path).exists()] == []


def test_no_test_or_script_patches_minirl_by_assignment():
    """An assignment succeeds after its target has moved. `monkeypatch.setattr` and `mock.patch` then fail."""
    for path, tree in trees("tests", "scripts").items():
        imports = (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and (n.module or "").startswith("minirl"))
        ours = {"minirl", *(alias.asname or alias.name for node in imports for alias in node.names)}
        stores = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
        targets = {ast.unparse(n) for n in stores} - {"console.out.quiet", "console.err.quiet"}  # rich's own switch
        assert not [target for target in targets if target.partition(".")[0] in ours], path


def test_the_patch_that_skips_reports_takes_effect(train):
    assert not (train("sft").output_dir / "report.html").exists()
