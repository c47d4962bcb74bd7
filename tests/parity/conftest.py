import pytest
import trl

from tests import toys
from tests.parity.oracle import Sides
from tests.recipes.observing import on_each_rollout
from tests.toy_tokenizers import make_tokenizer

# TRL has dropped PPO and BCO, so test_old_trl.py runs their tests with the last version that has them.
collect_ignore = [] if trl.__version__ == "1.12.0" else ["old_trl"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A language model and a classifier. TRL's scores are read before the padding, so that is not the end token."""
    folder, tokenizer = tmp_path_factory.mktemp("parity"), make_tokenizer(bos=True)
    tokenizer.pad_token = "<|eot_id|>"
    options = {"tokenizer": tokenizer, "pad_token_id": tokenizer.pad_token_id, "vocab_size": len(tokenizer)}
    toys.save_model(folder / "model", **options)
    toys.save_model(folder / "classifier", kind="AutoModelForSequenceClassification", num_labels=1, **options)
    toys.save_model(folder / "teacher", seed=1, hidden_size=48, **options)
    return folder


@pytest.fixture
def sides(models, tmp_path):
    return Sides(models, tmp_path)


@pytest.fixture
def sampled(monkeypatch):
    """The completions of each of minirl's rollouts."""
    rollouts = []

    def record(rollout):
        rollouts.append([ids for example in rollout.batch.examples for ids in example.completions])

    on_each_rollout(monkeypatch, record)
    return rollouts
