"""What docs/architecture.md says of the source, beyond the import contract."""

import ast
import collections
from pathlib import Path

from tests import toys

ROOT = Path(__file__).parent.parent


def trees(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in paths}


def repeated(names):
    return [name for name, count in collections.Counter(names).items() if count > 1]


def test_no_two_files_or_classes_share_a_name():
    source = trees("minirl")
    assert len(source) > 50
    assert repeated(path.name for path in source) == ["__init__.py"]
    assert repeated(node.name for tree in source.values() for node in tree.body if isinstance(node, ast.ClassDef)) == []


def test_the_framework_knows_no_recipe_by_name():
    names = set(toys.RECIPES) - {"reward"}  # which is also a model's folder and a metric. `ops` names losses
    for path, tree in trees("minirl").items():
        strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert "ops" in path.parts or not names & {text.split(".")[0] for text in strings if isinstance(text, str)}, (
            path
        )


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
