"""Folders, globs, columnar files and the hub."""

import socket

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from minirl.errors import InputError
from tests.data.chat import assistant, user


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def sources(rows):
    return [example.source for example in rows.take(range(len(rows)))]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Recorded as well as refused, since libraries swallow the errors of their own telemetry."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.mark.parametrize("kind", ["prompts", "completions"])
def test_columnar_files_give_the_same_rows_as_json(data, tmp_path, kind):
    call = {"function": {"name": "f", "arguments": {"x": 1}}}
    rows = [
        {"id": None, "prompt": [user("a")], "completion": [assistant("b")]},
        {"id": 7, "prompt": [user("c"), assistant("", tool_calls=[call]), user("d")], "completion": [assistant("e")]},
    ]
    pa.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    pa.feather.write_feather(pa.Table.from_pylist(rows), tmp_path / "a.arrow")
    turns = datasets.List(datasets.Json())
    features = datasets.Features({"id": datasets.Value("int64"), "prompt": turns, "completion": turns})
    saved = datasets.Dataset.from_list(rows, features=features)
    saved.save_to_disk(tmp_path / "saved")
    saved.to_parquet(tmp_path / "saved.parquet")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"id": 0})  # leaves a cache file in the folder
    del rows[0]["id"]
    expected = data(rows, kind).train.fingerprint
    for name in ("a.parquet", "a.arrow", "saved", "saved.parquet"):
        assert data(tmp_path / name, kind).train.fingerprint == expected, name


def test_folders_and_globs_are_read_in_order_of_name(data, write, tmp_path):
    for name, text in {"b.jsonl": "2", "a.json": "1", "c/d.jsonl": "3", ".hidden.json": "x", "README.txt": "x"}.items():
        write(prompts(text), f"set[1]/{name}")
    assert sources(data(tmp_path / "set[1]", "prompts").train) == ["1", "2", "3"]
    assert sources(data(tmp_path / "**/*.jsonl", "prompts").train) == ["2", "3"]


def test_a_folders_splits_and_subsets_are_never_mixed(data, write, tmp_path):
    for name in ("en/train-0", "en/train-1", "en/my_test", "fr/train"):
        write(prompts(name), f"set/{name}.jsonl")
    found = data(tmp_path / "set", "prompts", subset="en", eval_split="test")
    assert (sources(found.train), sources(found.eval)) == (["en/train-0", "en/train-1"], ["en/my_test"])
    with pytest.raises(InputError, match="is in both"):
        data(tmp_path / "set", "prompts")
    with pytest.raises(InputError, match="no file is named for the split 'dev'"):
        data(tmp_path / "set/en", "prompts", split="dev")
    with pytest.raises(InputError, match="need a folder"):
        data(tmp_path / "set/fr/train.jsonl", "prompts", eval_split="test")
    write(prompts("?"), "set/en/more.jsonl")
    with pytest.raises(InputError, match=r"more\.jsonl is in none"):
        data(tmp_path / "set/en", "prompts")


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub, which holds one data set."""
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(prompts(name)) for name in ("train", "test", "odd")}
    )
    asked = []

    def load_dataset(path, name=None, split=None, revision=None):
        asked.append(path)
        if (path, name) != ("someone/prompts", "en"):
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' doesn't exist on the Hub\nmore")
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr("minirl.hub.dataset_commit", lambda name, pins: None)
    return splits, asked


def test_a_hub_data_set_with_subset_and_splits(data, hub, tmp_path):
    found = data("someone/prompts", "prompts", subset="en", eval_path="someone/prompts")
    assert (sources(found.train), sources(found.eval)) == (["train"], ["test"])
    assert sources(data("someone/prompts", "prompts", subset="en", split="odd").train) == ["odd"]
    hub[0].save_to_disk(tmp_path / "saved")
    found = data(tmp_path / "saved", "prompts", eval_split="odd")
    assert (sources(found.train), sources(found.eval)) == (["train"], ["odd"])


def test_a_mistyped_path_is_reported_as_one(data, hub, write, tmp_path, monkeypatch):
    write(prompts("a"), "data/pairs/part.jsonl")
    monkeypatch.chdir(tmp_path)
    for path in ("prat.jsonl", "data/pairs/prat.jsonl", "data/*.csv", "./data/pair", "bundled:nothing"):
        with pytest.raises(InputError, match="no such file or folder"):
            data(path, "prompts")
    assert hub[1] == []
    with pytest.raises(InputError, match=r"no such file or folder \(did you mean data/pairs\?\), and it did not load"):
        data("data/pair", "prompts")
    with pytest.raises(InputError, match="has no rows"):
        data([], "prompts")
