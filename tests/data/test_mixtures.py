"""Several sources in one run."""

from collections import Counter

import pytest

from minirl import config
from minirl.chat.format import ChatFormat
from minirl.data.splits import load_splits
from minirl.errors import InputError
from tests.data.chat import assistant, system, user

PLAIN = [{"q": f"P{n}", "completion": "a"} for n in range(10)]
CHAT = [{"messages": [user(f"C{n}"), assistant("b")]} for n in range(10)]


@pytest.fixture
def mixed(write, tokenizer):
    plain, chat = {"path": write(PLAIN), "columns": {"prompt": "q"}}, {"path": write(CHAT)}

    def mixed(first=None, second=None, **keys):
        data = {"path": [plain | (first or {}), chat | (second or {})], **keys}
        settings = config.load({"recipe": "sft", "model": {"name": "m"}, "data": data}).config.data
        return load_splits(settings, "completions", ChatFormat(tokenizer), max_length=64)

    return mixed


def prompts(rows):
    sources = [each.source for each in rows.take(range(len(rows)))]
    return Counter(each if isinstance(each, str) else each[-1]["content"] for each in sources)


def test_a_weight_is_how_often_an_epoch_has_each_row(mixed):
    seen = prompts(mixed({"weight": 2.5}, {"weight": 0.3}).train)
    assert sorted(seen[f"P{n}"] for n in range(10)) == [2] * 5 + [3] * 5
    assert sorted(seen[f"C{n}"] for n in range(10)) == [0] * 7 + [1] * 3
    with pytest.raises(InputError, match="leaves none"):
        mixed({"weight": 0.01})


def test_a_sources_own_keys_replace_the_shared_ones(mixed):
    rows = mixed({"as_chat": True, "system": "own", "limit": 1}, system="all", limit=2).train
    assert [each.source[0] for each in rows.take(range(len(rows)))] == [system("own"), system("all"), system("all")]


def test_no_copy_of_a_held_out_row_is_trained_on(mixed):
    train, held, *_ = mixed({"weight": 3}, eval_fraction=0.5)
    assert list(prompts(held).values()) == [1] * 10
    assert len(prompts(train)) == 10 and not prompts(train).keys() & prompts(held).keys()
    assert {name[0] for name in prompts(held)} == {"P", "C"}


def test_the_sources_are_kept_as_they_were_read(mixed):
    splits = mixed({"weight": 3}, eval_fraction=0.5)
    assert [(len(source.rows), source.weight) for source in splits.sources] == [(10, 3), (10, 1)]
    assert [part.held_out for part in splits.parts] == [False, True, False, True]


def test_held_out_rows_may_come_from_several_sources(mixed, write):
    sources = [write(CHAT), {"path": write(PLAIN), "columns": {"prompt": "q"}}]
    assert prompts(mixed(eval_path=sources, eval_limit=2).eval) == Counter(["C0", "C1", "P0", "P1"])


def test_the_fingerprint_follows_the_weights(mixed):
    assert mixed().train.fingerprint == mixed({"weight": 1}).train.fingerprint != mixed({"weight": 2}).train.fingerprint


def test_an_override_names_a_source_by_its_number():
    tree = {"recipe": "sft", "model": {"name": "m"}, "data": {"path": ["a.jsonl", {"path": "b.jsonl"}]}}
    sources = config.load(tree, ["data.path.0.weight=2", "data.path.1.limit=3"]).config.data.sources()
    assert [(entry.path, entry.weight, entry.limit) for entry, _ in sources] == [
        ("a.jsonl", 2, None),
        ("b.jsonl", 1, 3),
    ]
    for key in "data.path.weight", "data.path.x.weight", "data.path.2.weight":
        with pytest.raises(InputError, match="is a list of 2"):
            config.load(tree, [f"{key}=2"])
    with pytest.raises(InputError, match=r"above 0.*item 1 of the list"):
        config.load(tree, ["data.path.1.weight=0"])
