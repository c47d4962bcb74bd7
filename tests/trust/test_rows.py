"""A row is trained as its author meant it, or left out and counted, or refused."""

import json
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import transformers
from omegaconf import OmegaConf

import minirl
from minirl import config
from minirl.chat.format import ChatFormat
from minirl.data.splits import load_splits
from tests import toys
from tests.data.chat import assistant, system, trained_text, user
from tests.toy_tokenizers import TEMPLATES, make_tokenizer

END = "<|im_end|>"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Like `read`, but with no model and no run, for what only the data's settings decide."""
    monkeypatch.chdir(tmp_path)

    def load(rows, kind="completions", *overrides, tokenizer=None):
        tokenizer = tokenizer or make_tokenizer()
        path = toys.write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows
        tree = {"recipe": "sft", "model.name": "unused", "data.path": str(path)}
        settings = config.load(tree, overrides).config.data
        splits = load_splits(settings, kind, ChatFormat(tokenizer), max_length=32768)
        return [decoded(example, tokenizer) for example in splits.train]

    return load


def decoded(example, tokenizer):
    sides = range(len(example.completions))
    return {
        "whole": [tokenizer.decode(example.prompt + ids) for ids in example.completions or [[]]],
        "trained": ["".join(trained_text(example, tokenizer, side)) for side in sides],
        "columns": example.columns,
    }


def test_rows_stay_whole_up_to_the_models_context(read, capsys):
    toys.save_model("model", max_position_embeddings=8192)
    chats = [[user("RULE " + "7" * size), assistant("Yes")] for size in (1200, 8000, 9000)]
    for kind, kept in ("completions", 2), ("prompts", 1):  # a prompt leaves room for 512 tokens
        found = read([{"messages": chat} for chat in chats], kind)
        for chat, row in zip(chats[:kept], found, strict=True):
            assert chat[0]["content"] in row["whole"][0]
        assert f"{3 - kept} dropped: longer than 8,192 tokens" in capsys.readouterr().err


def test_a_long_pair_is_left_out_and_running_text_is_all_trained(read):
    pairs = [{"prompt": "Q", "chosen": f" A{'7' * size} yes", "rejected": f" B{'7' * size} no"} for size in (9, 300)]
    assert len(read(pairs, "pairs")) == 1
    text = " ".join(map(str, range(1200)))
    assert "".join(row["trained"][0] for row in read([{"text": text}])) == text[1:] + "<|endoftext|>"


def test_a_reward_model_gives_no_score_to_what_it_cannot_read_whole(run):
    toys.save_model("judge", kind="AutoModelForSequenceClassification", num_labels=1, max_position_embeddings=32)
    toys.write_rows("pairs.jsonl", [{"prompt": "Short"}, {"prompt": "7" * 40}])
    judged = "rewards.low=null", "rewards.judge.model=judge"
    assert run("grpo", *judged).metrics["unrated_fraction"] == 0.5
    assert "unrated_fraction" not in run("grpo", *judged, "data.overlong=truncate", out="b").metrics


def save_table(texts, encoding):
    Path("rows.csv").write_bytes("".join(f"{text}\n" for text in ["prompt", *texts]).encode(encoding))
    return "rows.csv"


@pytest.mark.parametrize(
    ("texts", "encoding"),
    [
        (["Type of λx.x?"] * 490, "utf-8"),
        (["Как дела?"], "utf-8"),
        (["Как дела?"], "utf-16-le"),
        (["Schöne Grüße aus Köln!", "It\u2019s a café"], "cp1252"),
        (["A naïve film", "Merci à vous"], "cp1252"),
        (["Plain " * 300] * 200 + ["Où est passé l\u2019été ?"], "cp1252"),
    ],
    ids=range(6),
)
def test_text_is_read_as_it_was_written(load, texts, encoding):
    assert [row["whole"][0] for row in load(save_table(texts, encoding), "prompts")] == texts


@pytest.mark.parametrize("copies", [1, 3, 200])
@pytest.mark.parametrize("text", ["Schöne Grüße", "Un café, s\u2019il vous plaît", "Как дела?"])
def test_a_stray_byte_is_refused_with_its_line(load, text, copies):
    with Path(save_table([text] * copies, "utf-8")).open("ab") as file:
        file.write(b"It\x92s\n")
    with pytest.raises(minirl.InputError, match=rf"line {copies + 2} .*data\.encoding"):
        load("rows.csv", "prompts")


@pytest.mark.parametrize(
    ("text", "encoding"), [("Çok teşekkürler", "cp1254"), ("Zażółć gęślą jaźń", "cp1250"), ("Как дела?", "cp1251")]
)
def test_another_code_page_is_not_taken_for_the_western_one(load, text, encoding):
    with pytest.raises(minirl.InputError, match=r"line 2 .*data\.encoding"):
        load(save_table([text] * 20, encoding), "prompts")
    assert load("rows.csv", "prompts", f"data.encoding={encoding}")[0]["whole"] == [text]


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        '{"messages": [{"role": "user", "content": "',
        pytest.param('{"prompt": "', marks=pytest.mark.release),
    ],
)
def test_an_endless_line_is_refused_before_it_is_read(load, start):
    with Path("rows.jsonl").open("w") as file:
        file.writelines([start, *["a" * 10**6] * 400])
    tracemalloc.start()
    try:
        with pytest.raises(minirl.InputError, match="more than 4,000,000 characters"):
            load("rows.jsonl", "prompts")
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()
        Path("rows.jsonl").unlink()


@pytest.mark.slow
@pytest.mark.parametrize(("megabytes", "wrapped"), [(15, False), (70, True)])
def test_a_large_file_of_small_rows_may_be_one_line(load, megabytes, wrapped):
    """An array is read in pieces. An object around it is entered once it is too large for a row."""
    rows = [{"prompt": f"Row {n}", "notes": "a" * 10**6} for n in range(megabytes)]
    content = {"version": 1, "data": rows, "end": True} if wrapped else rows
    Path("rows.json").write_text(json.dumps(content))
    found = load("rows.json", "prompts", "data.columns={notes: ''}")
    assert [row["whole"][0] for row in found] == [row["prompt"] for row in rows]


def call(n):
    return {"id": f"call{n:05}", "type": "function", "function": {"name": "find", "arguments": {"n": n}}}


@pytest.mark.parametrize(
    ("template", "agent"),
    [
        ("chatml", True),
        ("llama3", False),
        ("thinking", True),
        ("inline", False),
        pytest.param("chatml", False, marks=pytest.mark.release),
        pytest.param("llama3", True, marks=pytest.mark.release),
        pytest.param("thinking", False, marks=pytest.mark.release),
        pytest.param("inline", True, marks=pytest.mark.release),
    ],
)
def test_the_template_renders_a_number_of_turns_that_is_linear_in_a_conversations(load, template, agent):
    tokenizer = make_tokenizer(template=template)
    method = transformers.PreTrainedTokenizerFast.apply_chat_template
    rendered = []

    def counting(self, messages, **options):
        rendered[-1] += len(messages)
        return method(self, messages, **options)

    for size in 50, 200:
        exchanges = [[user(f"Q{n}"), assistant(f"A{n};")] for n in range(size)]
        if agent:
            steps = [
                [assistant(f"A{n};", tool_calls=[call(n)]), {"role": "tool", "content": f"Q{n}"}]
                for n in range(size - 1)
            ]
            exchanges = [[user("Q")], *steps, [assistant(f"A{size - 1};")]]
        turns = [turn for exchange in exchanges for turn in exchange]
        rendered.append(0)
        with mock.patch.object(transformers.PreTrainedTokenizerFast, "apply_chat_template", counting):
            (row,) = load([{"messages": turns}], tokenizer=tokenizer)
        assert "Q" not in row["trained"][0] and all(f"A{n};" in row["trained"][0] for n in range(size))
    assert rendered[1] < 5 * rendered[0]


def test_a_class_is_no_verdict_on_the_reply(load):
    def kept(rows, *columns):
        return len(load(rows, "completions", f"data.columns={{prompt: {columns[0]}, completion: {columns[1]}}}"))

    assert (
        kept([{"text": f"T{n}", "label": n % 2, "label_text": f"L{n % 2}"} for n in range(2)], "text", "label_text")
        == 2
    )
    assert kept([{"q": f"T{n}", "label": n % 2, "a": f"L{n % 2}"} for n in range(6)], "q", "a") == 6
    assert kept([{"q": f"T{n}", "label": n % 3, "a": f"L{n}"} for n in range(6)], "q", "a") == 6
    assert kept([{"q": f"T{n}", "label": n % 2, "a": f"L{n}"} for n in range(6)], "q", "a") == 3
    assert kept([{"q": f"T{n}", "label": n % 2, "text": f"L{n}"} for n in range(6)], "q", "text") == 3
    with pytest.raises(minirl.InputError, match="`label` is null"):
        kept([{"q": f"T{n}", "label": n % 2 if n else None, "a": f"L{n}"} for n in range(6)], "q", "a")
    assert kept([{"q": f"T{n}", "label": n < 3, "a": f"L{n < 3}"} for n in range(6)], "q", "a") == 3


def test_rows_that_the_template_cannot_show_are_left_out_or_refused(read, capsys):
    Path("plain.jinja").write_text(TEMPLATES["chatml"].replace("m.tool_calls", "m.nothing"))
    plain, calling = (
        {"messages": [user("Q"), reply]} for reply in (assistant("A"), assistant("", tool_calls=[call(1)]))
    )
    assert len(read([plain, calling, plain], "completions", "data.chat_template=plain.jinja")) == 2
    assert "1 dropped: the chat template leaves out tool calls" in capsys.readouterr().err
    with pytest.raises(minirl.InputError, match="cannot show most of the 3 rows"):
        read([plain, calling, calling], "completions", "data.chat_template=plain.jinja")


def test_text_that_is_rendered_already_needs_a_decision(load):
    asked = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    for row in {"text": asked + "A"}, {"prompt": asked, "completion": "A"}:
        with pytest.raises(minirl.InputError, match=r"data\.special_tokens"):
            load([row])
        assert all(load([row], "completions", f"data.special_tokens={choice}") for choice in ("tokens", "text"))
    assert load([{"text": f"ChatML looks like {asked}"}])


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"train": False},
        {"weight": "0"},
        {"masked": True},
        {"step_loss_mask": 0},
        {"training": "false"},
    ],
    ids=str,
)
def test_a_turn_that_is_marked_so_is_context(load, mark):
    (row,) = load([{"messages": [user("Q"), assistant("Wrong", **mark), user("No"), assistant("Right")]}])
    assert "Wrong" in row["whole"][0] and row["trained"] == ["Right" + END]


@pytest.mark.parametrize(
    "reply",
    [
        assistant("A", weight=0.5),
        assistant("A", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]),
        assistant([{"type": "text", "text": "A", "train": False}, {"type": "text", "text": "B"}]),
    ],
)
def test_marks_that_cannot_be_followed_are_refused(load, reply):
    with pytest.raises(minirl.InputError, match="turn 2 of `messages`"):
        load([{"messages": [user("Q"), reply]}])


@pytest.mark.parametrize(
    "history", [[["Q1", "A1"]], [user("Q1"), assistant("A1")], [{"user": "Q1", "assistant": "A1"}], "[('Q1', 'A1')]"]
)
def test_a_history_goes_before_the_prompt(load, history):
    rows = [{"query": "Q2", "response": "A2", "history": each} for each in (history, [])]
    found = load(rows, "completions", "data.columns={prompt: query, completion: response}")
    chats = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")], [user("Q2"), assistant("A2")]
    assert [row["whole"] for row in found] == [row["whole"] for row in load([{"messages": chat} for chat in chats])]


def test_no_part_of_a_conversation_is_dropped_unsaid(load, capsys):
    load([{"prompt": "Q", "completion": "A", "context": [user("Earlier")], "reasoning": "Hm"}])
    said = capsys.readouterr().err
    assert "with `context`" in said and "with `reasoning`" in said
    with pytest.raises(minirl.InputError, match=r"`system`.*data\.as_chat"):
        load([{"system": "S", "prompt": "Q", "completion": "A"}])
    assert load("rows.jsonl", "completions", "data.columns={system: ''}")[0]["whole"][0].startswith("QA")


@pytest.mark.parametrize(
    "reply",
    [
        assistant("A", reasoning_content=[{"type": "text", "text": "H"}, {"type": "text", "text": "m"}]),
        assistant("A", thinking="Hm"),
        assistant([{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "text", "text": "A"}]),
    ],
)
def test_reasoning_is_read_in_every_form(load, reply):
    shown = "{% if m.reasoning_content is string %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}"
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATES["chatml"].replace("{{ m.content }}", shown)
    (row,) = load([{"messages": [user("Q"), reply]}], tokenizer=tokenizer)
    assert row["trained"] == ["[Hm]A" + END]


@pytest.mark.parametrize("rejected", ["B", assistant("B"), [assistant("B")]])
def test_a_bare_reply_answers_the_other_sides_question(load, rejected):
    asked = [system("S"), user("Q1"), assistant("A1"), user("Q2")]
    expected = load([{"prompt": asked, "chosen": "A", "rejected": "B"}], "pairs")
    assert load([{"chosen": [*asked, assistant("A")], "rejected": rejected}], "pairs") == expected


SCHEMA = {"name": "find", "description": "Finds", "parameters": {"type": "object", "properties": {}}}
FUNCTION = call(1)["function"]
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "R"}
DIALECTS = {
    "anthropic": (
        {"name": "find", "description": "Finds", "input_schema": SCHEMA["parameters"]},
        assistant(
            [{"type": "text", "text": "T"}, {"type": "tool_use", "id": "call00001", "name": "find", "input": {"n": 1}}]
        ),
        user([{"type": "tool_result", "tool_use_id": "call00001", "content": [{"type": "text", "text": "R"}]}]),
    ),
    "roles": (
        SCHEMA,
        assistant("T"),
        {"role": "tool_call", "content": json.dumps(FUNCTION)},
        {"role": "tool_response", "content": "R"},
    ),
    "parts": (SCHEMA, assistant([{"type": "text", "text": "T"}, {"type": "tool_call", "tool_call": FUNCTION}]), RESULT),
    "responses": (
        {"type": "function"} | SCHEMA,
        assistant("T"),
        {"type": "function_call", "call_id": "call00001", "name": "find", "arguments": '{"n": 1}'},
        {"type": "function_call_output", "call_id": "call00001", "output": "R"},
    ),
    "flat": (SCHEMA, assistant("T", tool_calls=[{"name": "find", "args": {"n": 1}}]), RESULT),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_other_tools_calls_give_the_tokens_of_openais(load, name):
    def whole(tool, *turns):
        (row,) = load([{"messages": [user("Q"), *turns, assistant("A")], "tools": [tool]}])
        return row["whole"], row["trained"]

    openai = {"type": "function", "function": SCHEMA}, assistant("T", tool_calls=[call(1)]), RESULT
    assert whole(*DIALECTS[name]) == whole(*openai)


def test_nested_fields_can_be_mapped(load):
    rows = [{"reward_model": {"ground_truth": "7"}, "extra": json.dumps({"asked": ["Q"]})}]
    mapped = "data.columns.answer=reward_model.ground_truth", "data.prompt_template={extra.asked.0} {x.y}"
    (row,) = load(rows, "prompts", *mapped)
    assert (row["whole"], row["columns"]["answer"]) == (["Q {x.y}"], "7")
    others = [{"question": {"stem": "Q"}, "completion": ["a", "b"]}]
    assert load(others, "prompts", "data.columns.prompt=question.stem")[0]["whole"] == ["Q"]
    with pytest.raises(minirl.InputError, match=r"reward_model\.truth"):
        load(rows, "prompts", "data.columns.prompt=reward_model.truth")


def test_untyped_values_are_read_as_omegaconf_reads_them(run):
    args = "{a: no, b: '007', c: '1.10', d: 1e-3, e: '1e-3', f: [On, 'off', 12], g: 'costs \\${price}', h: 1_000}"
    Path("noting.py").write_text(
        "import json\n\ndef make(**args):\n    open('args.json', 'w').write(json.dumps(args))\n"
        "    return lambda completions: list(map(len, completions))\n"
    )
    given = (
        f"rewards.low.args={args}",
        "rewards.low.args.i=no",
        "rewards.low.args.j='no'",
        "rewards.low.args.k=${optimizer.lr}",
    )
    run("grpo", "rewards.low.function=noting.py:make", "optimizer.lr=1e-4", *given)
    expected = OmegaConf.to_container(OmegaConf.create(args), resolve=True) | {"i": False, "j": "no", "k": 1e-4}
    for again in False, True:
        if again:
            Path("args.json").unlink()
            minirl.run("runs/a/config.yaml", ["train.steps=3"])
        assert Path("args.json").read_text() == json.dumps(expected)
