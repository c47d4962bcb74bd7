"""Rows of data as they come out of a `ChatFormat`."""

from itertools import count

import pytest

from minirl.chat.format import ChatFormat
from minirl.config.settings import DataSettings
from minirl.data.splits import load_splits
from tests import toys
from tests.toy_tokenizers import make_tokenizer


@pytest.fixture
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def data(tmp_path, fresh_cache, tokenizer):
    """`data(rows, kind, tokenizer)` loads a list of rows as a run would."""
    numbers = count()

    def data(rows, kind, tokenizer=tokenizer):
        path = toys.write_rows(tmp_path / f"rows{next(numbers)}.jsonl", rows)
        settings = DataSettings(path=str(path))
        return load_splits(settings, kind, ChatFormat(tokenizer), max_length=512)

    return data


@pytest.fixture
def examples(data):
    """`examples(rows, kind, tokenizer)` gives the training examples of a list of rows."""

    def examples(*args):
        rows = data(*args).train
        return rows.take(range(len(rows)))

    return examples
