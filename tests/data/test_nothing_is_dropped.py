"""Parts of a file or a row that must be read, or else refused."""

import json

import pytest

from minirl import InputError
from minirl.config import load
from minirl.config.settings import DataSettings
from minirl.data import readers
from minirl.data.sources import find_source, read_rows
from minirl.data.splits import inherited_settings
from minirl.runs.former_rows import Format2Preparer
from tests import toys
from tests.data.chat import assistant, system, user


def read(path, kind):
    return list(read_rows(find_source(str(path), None, None), kind, DataSettings(path=str(path))))


def read_as_format_2(path, kind):
    return list(
        Format2Preparer(DataSettings(path=str(path)), kind, None, 99, 0).read(find_source(str(path), None, None))
    )


@pytest.mark.parametrize("prompt", [[user("Hi"), assistant("Hello")], [system("Be kind")]])
def test_sides_that_go_on_from_the_prompt_keep_it(prompt, tmp_path):
    sides = {"chosen": [user("Why?"), assistant("So")], "rejected": [user("How?"), assistant("No")]}
    path = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, **sides}])
    (row,) = read(path, "pairs")
    assert (row.prompt, row.replies) == (prompt, list(sides.values()))
    assert read_as_format_2(path, "pairs")[0].prompt == []
    with pytest.raises(InputError, match="do not begin with the prompt"):
        read(toys.write_rows(path, [{"prompt": [user("Hi")], **sides}]), "pairs")


def test_a_large_file_with_two_lists_of_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_MAX_JSON", 1000)
    rows = [{"text": "word " * 20}] * 50_000
    path = tmp_path / "rows.json"
    path.write_text(json.dumps({"train": rows, "version": 2}))
    assert len(read(path, "completions")) == len(rows)
    path.write_text(json.dumps({"train": rows, "version": 2, "test": rows}))
    with pytest.raises(InputError, match="several lists"):
        read(path, "completions")
    assert len(read_as_format_2(path, "completions")) == len(rows)


def test_calls_that_are_no_list_are_refused(tmp_path):
    path = toys.write_rows(tmp_path / "rows.jsonl", [{"messages": [user("Hi"), assistant("") | {"tool_calls": 5}]}])
    with pytest.raises(InputError, match="`tool_calls` must be a list"):
        read(path, "completions")


def test_an_agents_further_rows_keep_the_runs_columns(toy, tmp_path):
    path = str(toys.write_rows(tmp_path / "tasks.jsonl", [{"problem": "Mend it"}]))
    job = load(toys.config(toy, "grpo", tmp_path), ["rollout.agent=a.py:solve", "data.columns={task: problem}"])
    assert inherited_settings(job.config, path=path).columns == {"task": "problem"}
