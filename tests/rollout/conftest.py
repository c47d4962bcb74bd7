import pytest

import minirl
from minirl.config import load
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from scripts import template_sweep
from tests import toys
from tests.rollout import worlds
from tests.toy_tokenizers import make_tokenizer


@pytest.fixture(autouse=True)
def _fresh_log():
    worlds.LOG.clear()


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A model under Qwen3's template, whose tool tags are added tokens that are not special."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (template_sweep.installed() / "qwen3.jinja").read_text()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return toys.save_model(tmp_path_factory.mktemp("qwen"), tokenizer=tokenizer, max_position_embeddings=4096)


@pytest.fixture
def episodes(toy, tmp_path):
    """`episodes(world, *overrides)` gives the config and the overrides of a run in one of `worlds`."""

    def settings(world, *overrides, recipe="grpo", rows=None, out="run"):
        rows = rows or [{"prompt": "Guess", "secret": n} for n in range(6)]
        common = [f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.as_chat=true"]
        common += [f"rollout.environment={worlds.__name__}:{world}", "rollout.max_new_tokens=90"]
        common += ["rewards.low=null", "rollout.max_turns=3", "data.max_length=256"]
        return toys.config(toy, recipe, tmp_path / out), [*common, *overrides]

    return settings


@pytest.fixture
def play(episodes):
    """`play(world, *overrides)` is a whole run."""
    return lambda *words, **options: minirl.run(*episodes(*words, **options))


@pytest.fixture
def trainer_in(episodes):
    """`trainer_in(world, *overrides)` is a trainer before its first step."""

    def assemble(*words, generator=None, **options):
        return Trainer(Setup(load(*episodes(*words, **options)), generator=generator))

    return assemble
