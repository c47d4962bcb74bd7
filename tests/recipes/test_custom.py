from pathlib import Path

import pytest

import minirl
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
