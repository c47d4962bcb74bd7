import pytest

from tests import toys
from tests.parity.oracle import Sides
from tests.toy_tokenizers import make_tokenizer


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A language model and a classifier. TRL's scores are read before the padding, so that is not the end token."""
    folder, tokenizer = tmp_path_factory.mktemp("parity"), make_tokenizer(bos=True)
    tokenizer.pad_token = "<|eot_id|>"
    options = {"tokenizer": tokenizer, "pad_token_id": tokenizer.pad_token_id, "vocab_size": len(tokenizer)}
    toys.save_model(folder / "model", **options)
    toys.save_model(folder / "classifier", kind="AutoModelForSequenceClassification", num_labels=1, **options)
    return folder


@pytest.fixture
def sides(models, tmp_path):
    return Sides(models, tmp_path)
