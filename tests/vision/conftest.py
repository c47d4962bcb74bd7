import functools

import pytest

from minirl.config import load
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from tests import toys
from tests.vision import tiny


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """`model_of(family)` is the folder of a tiny model."""
    return functools.cache(lambda family, **options: tiny.save(tmp_path_factory.mktemp(family), family, **options))


@pytest.fixture
def rows(tmp_path):
    """Pairs in LLaMA-Factory's manner. Two have the same text and other images, and one has no image."""
    for number, size in enumerate([(40, 24), (40, 24), (16, 48), (24, 24)]):
        tiny.picture(number, size).save(tmp_path / f"{number}.png")
    questions = ["<image>What is it?", "<image>What is it?", "Is <image> like <image>?", "No image"]
    shown = [["0.png"], ["1.png"], ["2.png", "3.png"], []]
    return [
        {"prompt": question, "chosen": "It is red", "rejected": "A blue one, and bad", "images": images}
        for question, images in zip(questions, shown, strict=True)
    ]


@pytest.fixture
def settings(toy, model_of, rows, tmp_path):
    """`settings(recipe, family, *overrides)` gives the config and the overrides of a run on those rows."""

    def settings(recipe, family="idefics3", *overrides, out="run", data=None):
        tree = toys.config(toy, recipe, tmp_path / out)
        tree["model"]["name"] = str(model_of(family))
        tree["data"] = {"path": str(toys.write_rows(tmp_path / "rows.jsonl", data or rows)), "shuffle": False}
        if "rollout" in tree:
            del tree["rollout"]["stop_token_ids"]
        if recipe == "distill":
            tree["distill"]["teacher"] = str(model_of(family, seed=1))
        return tree, list(overrides)

    return settings


@pytest.fixture
def trainer_for(settings):
    return lambda *words, generator=None, **options: Trainer(
        Setup(load(*settings(*words, **options)), generator=generator)
    )
