"""What users rely on under default settings, tested through the public names alone."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import minirl
from minirl.cli import main
from tests import toys

# A recipe that writes down the rows that it is given.
SPY = """
import dataclasses, json

ROWS = {rows!r}
Settings = dataclasses.make_dataclass("Settings", [])


class Recipe:
    def __init__(self, run, settings):
        run.policy()
        rows = []
        for example in run.data.take(range(len(run.data))):
            masks = example.trained or [[True] * len(ids) for ids in example.completions]
            trained = [[id for id, flag in zip(*pair) if flag] for pair in zip(example.completions, masks)]
            whole = [example.prompt + ids for ids in example.completions or [[]]]
            whole, trained = (list(map(run.tokenizer.decode, each)) for each in (whole, trained))
            rows.append(dict(whole=whole, trained=trained, columns=example.columns))
        raise StopIteration(rows)
"""


@pytest.fixture
def project(toy, tmp_path, monkeypatch):
    """The working directory, with a toy `model/`, `teacher/`, `pairs.jsonl` and `rewards.py` of its own."""
    monkeypatch.chdir(shutil.copytree(toy, tmp_path / "project"))
    return Path.cwd()


@pytest.fixture
def run(project):
    """`run(recipe, *overrides, out=...)` trains by a file with relative paths, and gives the result."""

    def run(recipe, *overrides, out="runs/a", **objects):
        Path(f"{recipe}.yaml").write_text(yaml.safe_dump(toys.config(Path(), recipe, out)))
        return minirl.run(f"{recipe}.yaml", overrides, **objects)

    return run


@pytest.fixture
def command(capsys):
    """`command(*words)` gives the exit status, and all that was printed."""

    def command(*words):
        capsys.readouterr()
        return main(list(map(str, words))), "".join(capsys.readouterr())

    return command


@pytest.fixture
def read(project):
    """`read(rows or a path, kind, *overrides)` gives the rows as a recipe gets them under default settings."""

    def read(rows, kind="completions", *overrides):
        path = toys.write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows
        Path(f"{kind}_spy.py").write_text(SPY.format(rows=kind))
        config = {"recipe": f"{kind}_spy.py", "model.name": "model", "data.path": str(path), "device": "cpu"}
        rewards = {"rewards.low.function": "rewards.py:low_ids"} if kind == "prompts" else {}
        try:
            minirl.run(config | rewards, overrides)
        except StopIteration as stop:
            return json.loads(json.dumps(stop.value))

    return read
