import json
from itertools import count

import pytest

from minirl.chat.format import ChatFormat
from minirl.config.settings import DataSettings
from minirl.data.splits import load_splits
from tests.toy_tokenizers import make_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """A cache of each test's own."""
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MINIRL_CACHE", str(root))
    return root / "data"


@pytest.fixture
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def write(tmp_path):
    """Saves rows as JSON Lines, and gives the path."""
    numbers = count()

    def write(rows, name=None):
        path = tmp_path / (name or f"rows{next(numbers)}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write


@pytest.fixture
def data(write, tokenizer):
    """`load_splits`, on a path or on a list of rows."""

    def data(rows, kind, tokenizer=tokenizer, max_length=512, reserve=0, seed=0, **settings):
        path = write(rows) if isinstance(rows, list) else str(rows)
        return load_splits(
            DataSettings(path=path, **settings),
            kind,
            ChatFormat(tokenizer),
            max_length=max_length,
            reserve=reserve,
            seed=seed,
        )

    return data


@pytest.fixture
def examples(data):
    def examples(*args, **kwargs):
        rows = data(*args, **kwargs).train
        return rows.take(range(len(rows)))

    return examples
