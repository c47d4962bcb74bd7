"""One system turn, template options, rendered text, encodings, and rows that are not what they seem."""

import pytest

from minirl.errors import InputError
from tests.data.chat import assistant, system, trained_text, user
from tests.toy_tokenizers import BOS, SPECIAL, TEMPLATES, make_tokenizer


def test_the_system_turn_goes_to_rows_that_have_none(examples):
    rows = [{"prompt": [user("a")]}, {"prompt": [system("own"), user("a")]}, {"prompt": [user("a")], "system": "col"}]
    found = examples(rows, "prompts", system="all")
    assert [each.source for each in found] == [[system(text), user("a")] for text in ("all", "own", "col")]


def test_a_system_turn_that_plain_text_cannot_use_is_reported(data, capsys):
    data([{"prompt": "a"}], "prompts", system="all")
    assert "`data.system`, which plain text does not use" in capsys.readouterr().err


def test_a_rows_own_template_options_win_key_by_key(examples, tokenizer, capsys):
    tokenizer.chat_template = "{{ mood }} {{ pace }};" + TEMPLATES["chatml"]
    rows = [{"prompt": [user("a")], "chat_template_kwargs": own} for own in (None, {"mood": "wild"}, {"mood": None})]
    found = examples(rows, "prompts", chat_template_kwargs={"mood": "calm", "pace": 1, "typo": 1})
    assert [tokenizer.decode(each.prompt).partition(";")[0] for each in found] == ["calm 1", "wild 1", "calm 1"]
    assert "3 with the option typo that the chat template leaves out" in capsys.readouterr().err


@pytest.mark.parametrize(("template", "bos"), [("chatml", False), ("llama3", True)])
def test_rendered_text_gives_the_tokens_of_its_conversation(examples, template, bos):
    tokenizer, turns = make_tokenizer(bos=bos, template=template), [user("a"), assistant("b")]
    whole = tokenizer.apply_chat_template(turns, tokenize=False)
    asked = tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    (chat,) = examples([{"messages": turns}], "completions", tokenizer)
    for row in {"text": whole}, {"prompt": asked, "completion": whole.removeprefix(asked)}:
        (found,) = examples([row], "completions", tokenizer, special_tokens="tokens")
        assert found.prompt + found.completions[0] == chat.prompt + chat.completions[0]
        assert found.prompt.count(SPECIAL.index(BOS)) == bos
        (found,) = examples([row], "completions", tokenizer, special_tokens="text")
        assert min([*found.prompt, *found.completions[0]][bos:-1]) >= len(SPECIAL)


@pytest.mark.parametrize("row", [["2+2?", "4"], [user("2+2?"), assistant("4")], [2, 4]])
@pytest.mark.parametrize("count", [1, 2])
def test_rows_that_are_arrays_are_refused(data, row, count):
    with pytest.raises(InputError, match="rows are arrays"):
        data([row] * count, "completions")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("<image> What?"), assistant("b")], "images": ["cat"]},
        {"prompt": "a", "completion": "b", "image": "cat.png"},
        {"prompt": "a", "completion": "b", "audio": {"path": "x"}},
        {"messages": [user("a") | {"images": ["aGk="]}, assistant("b")]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}]), assistant("b")]},
    ],
)
def test_rows_with_media_are_refused(data, row):
    with pytest.raises(InputError, match=r"row 1: .*(text alone|no video or sound)"):
        data([row], "completions")


@pytest.mark.parametrize("more", [{"images": []}, {"images": None}, {"image": "ubuntu"}])
def test_a_column_that_only_has_the_name_of_media_is_no_obstacle(data, more):
    assert len(data([{"prompt": "a", "completion": "b"} | more], "completions").train) == 1


@pytest.mark.parametrize("part", [{"value": "Hi"}, {"text": "Hi"}, {"type": "output_text", "content": "Hi"}])
def test_parts_of_text_are_read_under_any_of_their_keys(examples, tokenizer, part):
    (example,) = examples([{"messages": [user("a"), assistant([{"type": "text"} | part] * 2)]}], "completions")
    assert trained_text(example, tokenizer) == ["HiHi<|im_end|>"]


def test_a_guessed_encoding_names_the_key_that_mends_it(examples, tmp_path, capsys):
    path = tmp_path / "rows.csv"
    path.write_bytes("prompt,completion\nMerci à vous,De rien\n".encode("cp1252"))
    examples(path, "completions")
    assert "read as Windows-1252. data.encoding names another" in capsys.readouterr().err
    assert examples(path, "completions", encoding="cp1250")[0].source == "Merci ŕ vous"
    assert "data.encoding" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"enable_thinking": "no"}, "enable_thinking='no', which the chat template takes as true"),
        ({"enable_thinking": 0}, "enable_thinking=0, which"),
        ({"thinking": False}, "the option thinking that the chat template leaves out"),
        ({"enable_thinking": False}, None),
    ],
)
def test_an_option_that_does_not_act_is_reported(data, tokenizer, capsys, options, note):
    tokenizer.chat_template = "{{ 'off' if enable_thinking is false }}" + TEMPLATES["chatml"]
    data([{"prompt": [user("a")]}], "prompts", chat_template_kwargs=options)
    said = capsys.readouterr().err
    assert note in said if note else "thinking" not in said
