"""What later versions must keep: the public names, and resuming the runs that earlier formats saved.

Archives may be added to saved_runs/, and never changed. A line of public_names.txt changes only with an upgrade step.
"""

import dataclasses
import importlib
import inspect
import json
import re
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import minirl
from minirl import ops, recipe
from minirl.api.generate import Generation
from minirl.api.run import RunResult
from minirl.cli import main
from minirl.cli.parser import make_parser
from minirl.config import schema
from minirl.data.cache import Rows
from minirl.models.policy import Policy, PolicyOutput
from minirl.models.scorer import Embedder, Scorer
from minirl.rollout.sampler import Rollout, Sampler
from minirl.runs.record import FORMAT
from minirl.train.learner import Learner
from minirl.train.reference import Reference
from tests import toys
from tests.saved_runs import make_project

HERE = Path(__file__).parent
PINNED = (HERE / "public_names.txt").read_text().splitlines()
METHODS = {
    recipe.Run: " ".join(name for name, _ in inspect.getmembers(recipe.Run, inspect.isfunction) if name[0] != "_"),
    recipe.Batch: "__init__ rows tensor",
    Learner: "step evaluate score score_and_learn",
    Policy: "logprobs outputs values divergence",
    Scorer: "scores values",
    Embedder: "__call__",
    Reference: "logprobs",
    Rows: "__len__ take",
    Sampler: "rollout correction log_advantages",
}


def public_names(run):
    functions = {
        f"{module.__name__}.{name}": value
        for module in (minirl, ops, recipe)
        for name in module.__all__
        if inspect.isfunction(value := getattr(module, name))
    }
    functions |= {f"{c.__name__}.{name}": getattr(c, name) for c, names in METHODS.items() for name in names.split()}
    for name, function in (functions | {"Uses": recipe.Uses}).items():
        for place, p in enumerate(inspect.signature(function).parameters.values()):
            default = "" if p.default is p.empty else f" = {p.default!r}"
            yield f"{name}({'*' if p.kind is p.KEYWORD_ONLY else place}: {p.name}{default})"
    for module in minirl, recipe:
        yield from (f"{module.__name__}.{name}" for name in module.__all__ if getattr(module, name))
    for record in RunResult, Generation, PolicyOutput, Rollout, recipe.Example:
        yield from (f"{record.__name__}.{name}" for name in record.__annotations__)
    members = "config data eval_data learner max_length state step tokenizer"
    yield from (f"Run.{name}" for name in members.split() if hasattr(run, name))
    batch = recipe.Batch(run.data.take([0]))
    for owner, names in (batch, "index mask ends lengths labels examples device"), (run.data, "labels"):
        yield from (f"{type(owner).__name__}.{name}" for name in names.split() if getattr(owner, name) is not None)
    modules = {name: importlib.import_module(f"minirl.recipes.{name}") for name in toys.RECIPES}
    yield from (f"config {name}: optimizer.lr = {module.LR}" for name, module in modules.items())
    for cls, prefix in [(recipe.Config, ""), *((module.Settings, f"{name}.") for name, module in modules.items())]:
        for key, (kind, _, default) in schema.keys(cls, prefix):
            yield f"config {key}" + ("" if default is dataclasses.MISSING else f" = {default!r}")
            yield from (f"config {key}: {value}" for value in schema.literals(kind))
    yield from (f"config dpo.loss: {name}" for name in ops.DPO_LOSSES)
    yield from (f"minirl.ops.DPO_LOSSES[name].{field}" for field in ops.DPO_LOSSES["sigmoid"]._fields[1:])
    for name, command in make_parser()._actions[-1].choices.items():
        yield from (f"minirl {name} {w}" for a in command._actions[1:] for w in a.option_strings or [a.metavar])
        yield f"minirl {name}"


def test_the_public_names_are_the_pinned_ones(assemble):
    assert set(public_names(assemble("kto").run)) == set(PINNED)


def test_every_pinned_name_is_in_the_manual():
    pages = [
        path for path in [HERE.parent / "README.md", *HERE.parent.glob("docs/*.md")] if path.stem != "architecture"
    ]
    manual = "\n".join(path.read_text("utf-8") for path in pages)
    shown = set(re.findall(r"[-\w]+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))
    undocumented = []
    for line in PINNED:
        # The first word is a class or a kind of name, and a capital one is a placeholder in a command.
        words = re.findall(r"[-\w]+", line.partition(" = ")[0])[1:]
        names = [word for word in words if not re.fullmatch(r"\d+|self|__\w+|[A-Z_]+", word)]
        if not shown.issuperset(names):
            undocumented.append(line)
    assert undocumented == []


def test_the_config_reference_is_current():
    script = runpy.run_path(str(HERE.parent / "scripts/config_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"]()


def test_the_current_format_has_its_archive():
    assert (HERE / f"saved_runs/format-{FORMAT}.tar.xz").is_file()


def unpacked(archive, folder):
    """Each run's name, with its first four steps as the version that saved it took them."""
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) >= 6
    return expected.items()


def assert_steps(name, found, steps):
    found = [{key: line[key] for key in step} for line, step in zip(found, steps, strict=True)]
    torch.testing.assert_close(found, steps, rtol=1e-3, atol=1e-4, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("archive", sorted(HERE.glob("saved_runs/format-?.tar.xz")), ids=lambda path: path.name)
@pytest.mark.slow
def test_saved_runs_go_on_as_they_did(archive, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, steps in unpacked(archive, tmp_path):
        assert_steps(name, toys.lines(minirl.run(f"{name}/config.yaml", ["train.steps=4", "model.shard=false"])), steps)
    assert "this run began" not in capsys.readouterr().err


@pytest.mark.slow
def test_runs_of_format_1_go_on_and_say_what_has_been_mended(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    kept = {"lora-on-base": "stay frozen", "qwen3.5": "without its image", "gemma3-lora": "open to training"}
    kept["qwen3.5-lora"] = kept["qwen3.5"]
    for name, steps in unpacked(HERE / "saved_runs/format-1-mended.tar.xz", tmp_path):
        assert main(["export", name, f"{name}-export"]) == 0
        for total in 3, 4:  # the second time from a checkpoint in today's format
            found = toys.lines(minirl.run(f"{name}/config.yaml", [f"train.steps={total}"]))
            assert kept.get(name, "now read differently") in capsys.readouterr().err, name
        same = 4 if name in kept else 2
        assert len(found) == 4
        assert_steps(name, found[:same], steps[:same])
        assert main(["generate", name, "Hello", "--max-new-tokens", "2"]) == 0
        assert "has changed" not in capsys.readouterr().err


@pytest.mark.parametrize("archive", sorted(HERE.glob("saved_runs/project-?.tar.xz")), ids=lambda path: path.name)
@pytest.mark.parametrize("name", make_project.CONFIGS)
@pytest.mark.slow
def test_a_moved_project_goes_on_as_it_was_under_its_own_commands(archive, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_KEY", "another")
    steps, run, objects = dict(unpacked(archive, tmp_path))[name], tmp_path / "runs" / name, make_project.objects(name)
    before = toys.contents(run)
    assert minirl.run(f"{name}.yaml", **objects).step == 2
    assert main(["export", str(run), "exported"]) == main(["generate", str(run), "Hi", "--max-new-tokens=2"]) == 0
    assert main(["eval", str(run)]) == (2 if name == "misread" else 0)  # which evaluated on its training rows
    assert name == "misread" or toys.contents(run) == before
    shutil.copytree(run, "saved")
    for total in 3, 4:  # the second time from a checkpoint in today's format
        found = toys.lines(minirl.run(f"{name}.yaml", [f"train.steps={total}"], **objects))
    assert_steps(name, found, steps)
    shutil.rmtree(run)
    shutil.move("saved", run)
    assert_steps(name, toys.lines(minirl.run(run, ["train.steps=4"])), steps)
