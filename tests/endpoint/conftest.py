import numpy as np
import pytest

from minirl.config import load
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from scripts import template_sweep
from tests import toys
from tests.scripted import ScriptedGenerator
from tests.toy_tokenizers import make_tokenizer


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (template_sweep.installed() / "qwen3.jinja").read_text()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return toys.save_model(tmp_path_factory.mktemp("qwen"), tokenizer=tokenizer, max_position_embeddings=2048)


@pytest.fixture
def settings(toy, qwen, tmp_path):
    """`settings(agent, **overrides)` gives the config and the overrides of a run with that agent."""

    def settings(agent, recipe="grpo", out="run", **overrides):
        rows = toys.write_rows(tmp_path / "rows.jsonl", [{"question": f"What is {n}?", "number": n} for n in range(6)])
        tree = toys.config(toy, recipe, tmp_path / out)
        tree.pop("rewards", None)
        tree["model"]["name"] = str(qwen)
        tree["data"] = {"path": str(rows)}
        tree["train"]["batch_size"] = 2
        tree["rollout"] = {"max_new_tokens": 6, "temperature": 0.8}
        return tree, {"rollout.agent": agent} | {key.replace("__", "."): value for key, value in overrides.items()}

    return settings


@pytest.fixture
def trainer_with(settings):
    return lambda agent, generator=None, **options: Trainer(
        Setup(load(*settings(agent, **options)), generator=generator)
    )


@pytest.fixture
def played(trainer_with):
    """`played(agent, script)` gives the one trajectory of an episode in which the model says the script."""

    def played(agent, script, **options):
        generator = script if hasattr(script, "generate") else ScriptedGenerator(script, end="<|im_end|>")
        trainer = trainer_with(agent, generator, **{"rollout__max_new_tokens": 200} | options)
        ((trajectory,),) = trainer.run.samplers[0].collector.collect(
            trainer.run.data.take([0]), 1, np.random.RandomState(0)
        )
        assert not generator.kept
        trajectory.decode = trainer.setup.chat.tokenizer.decode
        trajectory.contexts = generator.contexts
        return trajectory

    return played
