"""Held-out rows, fingerprints and the cache."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from minirl.chat.format import ChatFormat
from minirl.config.settings import DataSettings
from minirl.data import splits
from minirl.data.prepare import Preparer
from minirl.errors import InputError
from tests.data.chat import assistant, user
from tests.toy_tokenizers import make_tokenizer

PAIRS = [{"prompt": f"Q{n // 2}:", "chosen": f" good {n}", "rejected": " bad"} for n in range(40)]
HELD = {"Q3:", "Q8:", "Q10:", "Q16:"}  # with seed 0, on every machine


def prompts_of(rows):
    return [example.source for example in rows.take(range(len(rows)))]


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that data is prepared, and not taken from the cache."""
    calls = []
    read = Preparer.read

    def counting(self, source):
        calls.append(source)
        return read(self, source)

    monkeypatch.setattr(Preparer, "read", counting)
    return calls


def test_take_follows_the_indices(data):
    rows = data(PAIRS, "pairs").train
    found = rows.take([39, 0, 39])
    assert [each.source for each in found] == ["Q19:", "Q0:", "Q19:"]
    assert [len(each.prompt) + sum(map(len, each.completions)) for each in found] == rows.lengths[[39, 0, 39]].tolist()
    assert (len(rows), rows.labels, rows.take([])) == (40, None, [])


def test_a_fraction_is_held_out_by_prompt(data):
    train, held, *_ = data(PAIRS, "labelled", eval_fraction=0.2)
    assert (len(train), len(held)) == (64, 16)
    assert set(prompts_of(held)) == HELD
    assert HELD.isdisjoint(prompts_of(train))
    assert set(prompts_of(data(PAIRS[::-1], "pairs", eval_fraction=0.2).eval)) == HELD
    assert set(prompts_of(data(PAIRS, "pairs", eval_fraction=0.2, seed=1).eval)) != HELD


def test_neither_side_of_a_split_is_empty(data):
    assert [len(data(PAIRS, "pairs", eval_fraction=share).eval) for share in (0.001, 0.999)] == [2, 38]
    assert len(data([{"text": f"story {n}"} for n in range(10)], "completions", eval_fraction=0.3).eval) == 3
    with pytest.raises(InputError, match="only one"):
        data(PAIRS[:2], "pairs", eval_fraction=0.5)


def test_limits_count_source_rows(data, write):
    train, held, *_ = data([*PAIRS[:5], {"broken": 1}], "labelled", limit=5, eval_path=write(PAIRS), eval_limit=3)
    assert (len(train), len(held)) == (10, 6)
    train, held, *_ = data(PAIRS, "labelled", eval_fraction=0.2, eval_limit=3)
    assert (len(train), len(held)) == (64, 6)
    with pytest.raises(InputError, match="not both"):
        data(PAIRS, "pairs", eval_fraction=0.2, eval_path=write(PAIRS))


def test_the_fingerprint_follows_what_is_trained_on(data):
    def fingerprint(rows, kind):
        return data(rows, kind).train.fingerprint

    spare = [row | {"id": 1} for row in PAIRS]
    assert fingerprint(spare, "pairs") == fingerprint(PAIRS, "pairs") != fingerprint(PAIRS[::-1], "pairs")
    assert fingerprint(spare, "prompts") != fingerprint(PAIRS, "prompts")
    row = {"prompt": "a", "completion": "b"}
    assert fingerprint([row | {"label": 1}], "labelled") != fingerprint([row | {"label": 0}], "labelled")
    chats = [[user("a"), assistant("b"), assistant("c", weight=weight), assistant("d")] for weight in (0, 1)]
    assert len({fingerprint([{"messages": chat}], "completions") for chat in chats}) == 2


def test_fingerprints_in_saved_checkpoints_stay_valid(data):
    assert [data(PAIRS, kind).train.fingerprint for kind in ("pairs", "prompts")] == [
        "dd49409e85425e6c6a1a795f3905825c",
        "b5c116360110a802c096529ef31388b5",
    ]


def test_rows_do_not_depend_on_the_hash_seed_and_importing_is_light(write):
    row = {
        "prompt": "a",
        "chosen": [user("a"), assistant("b")],
        "rejected": [user("a"), assistant("c")],
        "x": 1,
        "y": 2,
    }
    script = (
        "import sys; from minirl.data import sources; from minirl.config.settings import DataSettings;"
        "assert not {'torch', 'datasets', 'transformers'} & set(sys.modules);"
        "print(*sources.read_rows(sources.find_source(sys.argv[1]), 'pairs', DataSettings(path='')))"
    )
    command = [sys.executable, "-c", script, write([row])]
    outputs = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(outputs) == 1


def test_the_cache_is_hit_by_content_and_missed_by_anything_that_changes_tokens(data, write, builds):
    path = write(PAIRS)
    data(path, "pairs")
    data(write(PAIRS), "pairs", make_tokenizer(), seed=3, eval_fraction=0.1, shuffle=False)
    assert len(builds) == 1
    larger = make_tokenizer()
    larger.add_tokens(["good"])
    changes = [{"tokenizer": each} for each in (larger, make_tokenizer(bos=True), make_tokenizer(template="llama3"))]
    changes += [{"max_length": 9}, {"limit": 3}, {"as_chat": True}, {"prompt_template": "{prompt}!"}]
    changes += [{"overlong": "drop"}, {"columns": {"chosen": "prompt"}}]
    for count, change in enumerate(changes, 2):
        data(path, "pairs", **change)
        assert len(builds) == count, change
    write(PAIRS[::-1], Path(path).name)
    assert prompts_of(data(path, "pairs").train)[0] == "Q19:"


def test_the_cache_is_missed_by_another_preparer_and_by_other_code(write, tokenizer, builds, monkeypatch):
    class Subclass(Preparer):
        pass

    settings = DataSettings(path=write(PAIRS[:2]))
    chat = ChatFormat(tokenizer)

    def is_prepared_anew(preparer):
        builds.clear()
        splits.load_splits(settings, "pairs", chat, max_length=64, preparer=preparer)
        return bool(builds)

    assert is_prepared_anew(Preparer)
    assert is_prepared_anew(Subclass)
    assert not is_prepared_anew(Subclass)
    digest = splits.digest_file
    for changed in "data/layouts.py", "chat/spans.py", "minirl/text.py", __file__:
        monkeypatch.setattr(splits, "digest_file", lambda file, changed=changed: file.match(changed) or digest(file))
        assert is_prepared_anew(Subclass), changed


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rows.arrow", lambda content: content[: len(content) // 2]),
        ("rows.arrow", lambda content: content.replace(b"Q7:", b"Q8:")),
        ("counts.json", lambda content: content[:-5]),
        ("counts.json", lambda content: content.replace(b'"read": 40', b'"read": 41')),
    ],
)
def test_a_damaged_cache_is_reported_and_rebuilt(data, cache, builds, capsys, name, damage):
    expected = data(PAIRS, "pairs").train.take(range(40))
    (file,) = cache.glob(f"*/{name}")
    file.write_bytes(damage(file.read_bytes()))
    assert "warning" not in capsys.readouterr().err
    assert data(PAIRS, "pairs").train.take(range(40)) == expected
    assert "is damaged" in capsys.readouterr().err
    assert len(builds) == 2


def test_a_failed_preparation_leaves_nothing_behind(data, cache):
    with pytest.raises(InputError, match="row 41"):
        data([*PAIRS, {"prompt": "a"}], "pairs")
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}


def test_two_loads_at_once_prepare_the_data_once(data, write, builds):
    path, gate = write(PAIRS * 10), threading.Barrier(2)

    def load(tokenizer):
        gate.wait()
        return data(path, "pairs", tokenizer).train.fingerprint

    with ThreadPoolExecutor(2) as pool:  # the lock is a file's, so it works between processes in the same way
        assert len(set(pool.map(load, [make_tokenizer(), make_tokenizer()]))) == 1
    assert len(builds) == 1
