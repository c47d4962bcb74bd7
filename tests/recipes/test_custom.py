import ast
import json
import re
import shutil
from pathlib import Path

import pytest

import minirl
import minirl.recipe
from minirl import config
from minirl.train.memory import Estimator
from minirl.train.setup import Setup
from tests import toys

DOCS = Path(__file__).parents[2] / "docs"


def test_the_manuals_recipe_learns_and_resumes_with_its_state(toy, tmp_path):
    recipe = DOCS / "rejection_sampling.py"
    assert recipe.read_text() in (DOCS / "custom-recipes.md").read_text()

    def train(out, *overrides):
        common = f"recipe={recipe}", "rejection_sampling.samples=6", "optimizer.lr=1e-2", "train.steps=16"
        return minirl.run(toys.config(toy, "ppo", tmp_path / out), [*common, *overrides])

    straight = train("straight", f"data.eval_path={toy}/pairs.jsonl")
    first, last = toys.lines(straight, evaluations=True)
    assert last["eval/reward"] > first["eval/reward"] + 0.2
    train("run", "train.steps=7")
    toys.assert_same_run(minirl.run(tmp_path / "run/config.yaml", ["train.steps=16"]), straight)
    with pytest.raises(minirl.InputError, match=r"rejection_sampling\.samples: 6 -> 3"):
        train("run", "rejection_sampling.samples=3")


@pytest.mark.parametrize("recipe", toys.RECIPES)
def test_a_shipped_recipe_uses_only_public_names(recipe):
    source = (DOCS.parent / f"recipes/{recipe}.py").read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for node in imports for alias in node.names}
    public = {"minirl.ops", *(f"minirl.recipe.{name}" for name in minirl.recipe.__all__)}
    assert {name for name in names if name.startswith("minirl")} <= public
    assert set(re.findall(r"\bops\.(\w+)", source)) <= set(minirl.ops.__all__)
    assert not re.search(r"\._[a-z]", source)


@pytest.mark.parametrize(
    "recipe",
    [name if name == "distill" else pytest.param(name, marks=pytest.mark.release) for name in toys.RECIPES],
)
def test_a_copy_of_a_shipped_recipe_is_the_same_recipe_under_another_name(train, toy, tmp_path, recipe):
    shutil.copy(DOCS.parent / f"recipes/{recipe}.py", tmp_path / "mine.py")
    tree = toys.config(toy, recipe, tmp_path / "copy")
    tree = {"mine" if key == recipe else key: value for key, value in tree.items()} | {"recipe": f"{tmp_path}/mine.py"}
    minirl.run(tree, ["train.steps=1"])
    toys.assert_same_run(minirl.run(tree), train(recipe))
    jobs = config.load(tree), config.load(toys.config(toy, recipe, tmp_path))
    assert len({Estimator(job, Setup(job).start, "cpu", "fp32").footprint() for job in jobs}) == 1


ASKS = [
    "self.sampler = run.sampler(self.policy)",
    "self.reference = run.frozen_copy(self.policy)",
    'self.critic = run.critic(self.policy, "separate", start=run.source(run.config.model.name, "critic"))',
    "self.cached = run.reference(self.policy)",
]


def test_the_order_in_which_a_recipe_asks_does_not_matter(toy, tmp_path, fresh_cache):
    source, runs = (DOCS.parent / "recipes/ppo.py").read_text(), []
    start, end = source.index("self.sampler = "), source.index("run.state.update(kl_coef=settings")
    for name, asks in ("forward", ASKS), ("backward", ASKS[::-1]):
        noting_draws = "".join(
            f"{ask}\n        run.state['draws'].append(torch.rand(1).item())\n        " for ask in asks
        )
        text = f"{source[:start]}run.state['draws'] = []\n        {noting_draws}{source[end:]}"
        (tmp_path / f"{name}.py").write_text(text)
        overrides = f"recipe={tmp_path}/{name}.py", "model.lora.rank=4", "train.steps=3"
        runs.append(minirl.run(toys.config(toy, "ppo", tmp_path / name), overrides))
    toys.assert_same_run(*runs)
    assert len(list((fresh_cache / "reference").iterdir())) == 1
    states = [json.loads((run.output_dir / "checkpoints/step-000003/state.json").read_text()) for run in runs]
    assert states[0]["recipe"]["draws"] == states[1]["recipe"]["draws"]
    assert len(set(states[0]["recipe"]["draws"])) == len(ASKS)


@pytest.mark.parametrize("ask", ["policy", "reward_model"])
def test_asking_for_a_model_does_not_start_the_recipes_random_numbers_again(train, tmp_path, ask):
    (tmp_path / "mine.py").write_text(f"""
import dataclasses, random, torch
ROWS, uses = "pairs", ["a name of the recipe's own"]
Settings = dataclasses.make_dataclass("Settings", [])
class Recipe:
    def __init__(self, run, settings):
        self.draws = [random.random(), torch.rand(1).item()]
        run.{ask}()
        self.draws += [random.random(), torch.rand(1).item()]
    def step(self, batch):
        return dict(loss=0.0, different_draws=len(set(self.draws)))
""")
    run = train("sft", f"recipe={tmp_path}/mine.py", "sft=null", "train.steps=1")
    assert run.metrics["different_draws"] == 4


def test_a_model_that_is_asked_for_after_training_has_begun_is_refused(train, before_each_step):
    def ask_late(recipe):
        for ask, arguments in ("critic", ["separate"]), ("frozen_copy", []), ("reference", []):
            with pytest.raises(minirl.InputError, match="model after training has begun"):
                getattr(recipe.run, ask)(recipe.policy, *arguments)

    steps = before_each_step("kto", ask_late)
    train("kto", "train.steps=1")
    assert len(steps) == 1


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ('Literal["none", "all"] | None', "none", "none"),
        ('Literal["none", "all"] | None', "null", None),
        ("bool | str", "y", "y"),
        ("bool | str", "Yes", True),
        ("str | list[str]", "a", ["a"]),
        ("int | float", "2.5", 2.5),
        ("SupportsIndex | None", "null", None),
        ('TypedDict("Options", {"a": int}) | None', "null", None),
    ],
)
def test_a_recipes_own_setting_is_read_as_its_type(tmp_path, kind, text, expected):
    (tmp_path / "mine.py").write_text(f"""
import dataclasses
from typing import *
ROWS, Recipe = "pairs", None
Settings = dataclasses.make_dataclass("Settings", [("x", {kind}, None)])
""")
    tree = {"recipe": f"{tmp_path}/mine.py", "model.name": "m", "data.path": "d"}
    assert repr(config.load(tree, [f"mine.x={text}"]).settings.x) == repr(expected)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("mine.py", "\nraise KeyError('oops')", r"KeyError: 'oops' \(.*mine\.py, line 2\)"),
        ("mine.py", "ROWS = 'rows'", "must set ROWS"),
        ("mine.py", "ROWS = 'pairs'", "must define a dataclass Settings"),
        ("train.py", "", "cannot name a config section"),
    ],
)
def test_a_broken_recipe_is_named(train, tmp_path, name, source, message):
    (tmp_path / name).write_text(source)
    with pytest.raises(minirl.InputError, match=message):
        train("dpo", f"recipe={tmp_path / name}")


@pytest.mark.parametrize("value", ["torch.ones(1)", "{1: 2}"])
def test_state_that_a_checkpoint_would_change_is_refused_at_once(toy, tmp_path, value):
    source = (DOCS / "rejection_sampling.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("= 0  #", f"= 0; run.state['odd'] = {value}  #"))
    with pytest.raises(minirl.MinirlError, match=r"run\.state must hold only"):
        minirl.run(toys.config(toy, "ppo", tmp_path / "run"), [f"recipe={tmp_path}/mine.py"])
