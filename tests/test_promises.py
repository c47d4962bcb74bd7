"""What later versions must keep: the public names, and resuming the runs that earlier formats saved.

Lines may be added to public_names.txt and archives to saved_runs/. None may be changed or removed.
"""

import dataclasses
import importlib
import inspect
import json
import re
import runpy
import tarfile
from pathlib import Path

import pytest
import torch

import minirl
from minirl import cli, config, ops, recipe
from minirl.config import validation
from minirl.models.policy import Policy, PolicyOutput
from minirl.models.scorer import Scorer
from minirl.outputs import checkpoints
from minirl.sampling import engine
from minirl.sampling.sampler import Rollout, Sampler
from minirl.training import launch
from minirl.training.learner import Learner
from minirl.training.reference import Reference
from tests import toys

HERE = Path(__file__).parent
METHODS = {
    recipe.Run: "policy reward_model critic reference frozen_copy sampler source train_on",
    recipe.Batch: "rows tensor",
    Learner: "step evaluate score",
    Policy: "logprobs outputs",
    Scorer: "scores values",
    Reference: "logprobs",
    Sampler: "rollout",
}


def public_names():
    functions = {"minirl.run": minirl.run, "minirl.generate": minirl.generate, "minirl.recipe.setting": recipe.setting}
    functions |= {f"minirl.ops.{name}": getattr(ops, name) for name in ops.__all__}
    functions |= {f"{c.__name__}.{name}": getattr(c, name) for c, names in METHODS.items() for name in names.split()}
    for name, function in functions.items():
        for place, p in enumerate(inspect.signature(function).parameters.values()):
            default = "" if p.default is p.empty else f" = {p.default!r}"
            yield f"{name}({'*' if p.kind is p.KEYWORD_ONLY else place}: {p.name}{default})"
    for module in minirl, recipe:
        yield from (f"{module.__name__}.{name}" for name in module.__all__ if getattr(module, name))
    for record in launch.RunResult, engine.Generation, PolicyOutput, Rollout:
        yield from (f"{record.__name__}.{name}" for name in record.__annotations__)
    yield from (f"Batch.{name}" for name in ("index", "mask", "lengths", "labels") if hasattr(recipe.Batch, name))
    modules = {name: importlib.import_module(f"minirl.recipes.{name}") for name in config.RECIPES}
    yield from (f"config {name}: optimizer.lr = {module.LR}" for name, module in modules.items())
    for cls, prefix in [(recipe.Config, ""), *((module.Settings, f"{name}.") for name, module in modules.items())]:
        for key, (kind, _, default) in validation.keys(cls, prefix):
            yield f"config {key}" + ("" if default is dataclasses.MISSING else f" = {default!r}")
            yield from (f"config {key}: {word}" for word in validation.words(kind))
    yield from (f"config dpo.loss: {name}" for name in ops.preference.LOSSES)
    for name, command in cli.parser()._actions[-1].choices.items():
        yield from (f"minirl {name} {w}" for a in command._actions[1:] for w in a.option_strings or [a.metavar])
        yield f"minirl {name}"


def test_the_public_names_are_the_pinned_ones():
    assert set(public_names()) == set((HERE / "public_names.txt").read_text().splitlines())


def test_the_config_reference_is_current():
    script = runpy.run_path(str(HERE.parent / "scripts/config_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"]()


def test_the_manuals_links_lead_somewhere():
    for page in [HERE.parent / "README.md", *HERE.parent.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_current_format_has_its_archive():
    assert (HERE / f"saved_runs/format-{checkpoint.FORMAT}.tar.xz").is_file()


@pytest.mark.parametrize("archive", sorted(HERE.glob("saved_runs/*.tar.xz")), ids=lambda path: path.name)
def test_saved_runs_go_on_as_they_did(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    assert len(expected) >= 7
    for name, steps in expected.items():
        found = toys.lines(minirl.run(f"{name}/config.yaml", ["train.steps=4"]))
        found = [{key: line[key] for key in step} for line, step in zip(found, steps, strict=True)]
        torch.testing.assert_close(found, steps, rtol=1e-3, atol=1e-4, msg=lambda text: f"{name}: {text}")  # noqa: B023
