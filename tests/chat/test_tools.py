"""Tool calls, their results, reasoning and prefills."""

import json

import pytest

from minirl.chat.format import ChatFormat
from tests.data.chat import assistant, trained_text, user
from tests.toy_tokenizers import CALLS, EOS, SPECIAL, TEMPLATES, make_tokenizer

RESULT = {"role": "tool", "content": "high water"}
ARGUMENTS = {"port": "Léith", "due": None, "more": {"why": None, "list": [None, 1]}}


def calling(arguments, content=None):
    return assistant(content, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


def writing_calls(calls):
    """Return a tokenizer whose template writes a turn's text and calls with this Jinja."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATES["chatml"].replace("{{ m.content }}" + CALLS, calls)
    return tokenizer


@pytest.mark.parametrize("given", [ARGUMENTS, json.dumps(ARGUMENTS), json.dumps(ARGUMENTS, indent=2)])
@pytest.mark.parametrize("written", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_arguments_reach_the_template_in_its_form_with_their_nulls(examples, given, written):
    tokenizer = writing_calls(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ " + written + " }}{% endfor %}"
    )
    (example,) = examples([{"messages": [user("a"), calling(given)]}], "completions", tokenizer)
    assert trained_text(example, tokenizer) == ["f" + json.dumps(ARGUMENTS, ensure_ascii=False) + "<|im_end|>"]


def test_arguments_that_are_no_object_are_reported(data, capsys):
    data([{"messages": [user("a"), calling('{"port": ')]}], "completions")
    assert "1 with tool arguments that are no JSON object" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, ""])
def test_a_template_that_shows_calls_only_where_content_is_null(examples, content):
    tokenizer = writing_calls("{% if m.get('content') is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}")
    (example,) = examples([{"messages": [user("a"), calling({}, content)]}], "completions", tokenizer)
    assert trained_text(example, tokenizer) == ['<call>{"name": "f", "arguments": {}}</call><|im_end|>']


@pytest.mark.parametrize(("template", "closer"), [("chatml", "<|im_end|>"), ("inline", "<|start_header_id|>")])
def test_results_are_context_even_inside_the_models_turn(examples, template, closer):
    tokenizer = make_tokenizer(template=template)
    messages = [user("a"), calling({}), RESULT, calling({}), RESULT, assistant("b")]
    (example,) = examples([{"messages": messages}], "completions", tokenizer)
    call = '<call>{"name": "f", "arguments": {}}</call>' + closer
    assert trained_text(example, tokenizer) == [call, call, "b<|im_end|>"]


def test_a_call_keeps_its_terminator_where_only_the_last_turn_ends_in_the_end_token(examples, tokenizer):
    ending = "{{ eos_token if loop.last and m.role == 'assistant' else close }}{% endfor %}"
    tokenizer.chat_template = TEMPLATES["chatml"].replace("{{ close }}{% endfor %}", ending)
    (example,) = examples([{"messages": [user("a"), calling({}), RESULT, assistant("b")]}], "completions")
    assert trained_text(example, tokenizer) == ['<call>{"name": "f", "arguments": {}}</call><|im_end|>', "b" + EOS]


def test_a_terminator_of_two_tokens_is_trained_whole_and_generation_stops_at_the_second(examples):
    tokenizer = writing_calls("{{ m.content }}{{ '<|eot_id|>' if m.role == 'assistant' }}")
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    (example,) = examples([{"messages": messages}], "completions", tokenizer)
    assert trained_text(example, tokenizer) == ["b<|eot_id|><|im_end|>", "d<|eot_id|><|im_end|>"]
    chat = ChatFormat(tokenizer)
    assert chat.end_ids == [SPECIAL.index(EOS), SPECIAL.index("<|im_end|>")]
    assert tokenizer.decode(chat.sequence([user("a")], "b<|eot_id|>")[1]) == "b<|eot_id|><|im_end|>"
    assert tokenizer.decode(chat.ending) == "<|im_end|>\n"
    assert chat.decode(tokenizer.encode("b<|eot_id|><|im_end|>"), chat.end_ids) == "b"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_reported_if_and_only_if_the_template_leaves_it_out(data, capsys, key):
    rows = [{"messages": [user("a"), assistant("b", **{key: "hm"})]}] * 2
    data(rows, "completions")
    assert "2 with reasoning that the chat template leaves out" in capsys.readouterr().err
    data(rows, "completions", writing_calls("{{ m." + key + " }}{{ m.content }}"))
    assert "leaves out" not in capsys.readouterr().err


@pytest.mark.parametrize("template", ["chatml", "llama3", "thinking"])
def test_a_prefill_is_continued_in_training_and_in_rollouts(examples, template):
    tokenizer = make_tokenizer(template=template)
    prompt = [user("a"), assistant("Working:")]
    row = {"prompt": prompt, "chosen": [assistant(" red")], "rejected": " blue"}
    (pair,) = examples([row], "pairs", tokenizer)
    (asked,) = examples([{"prompt": prompt}], "prompts", tokenizer)
    expected = tokenizer.apply_chat_template(prompt, continue_final_message=True, return_dict=False)
    assert pair.prompt == asked.prompt == expected
    assert [tokenizer.decode(ids[:-1]) for ids in pair.completions] == [" red", " blue"]
    assert ChatFormat(tokenizer).sequence(asked.source, " red") == (pair.prompt, pair.completions[0])


@pytest.mark.parametrize("opens", ["", "<think>\n", "<think>\n\n</think>\n\n"])
def test_a_prefill_that_opens_a_thought_has_no_other_before_it(examples, opens):
    tokenizer = make_tokenizer(template="thinking")
    asking = "{{ open('assistant') }}"
    tokenizer.chat_template = TEMPLATES["thinking"].replace(asking, f"{asking}{{{{ {opens!r} }}}}")
    row = {"prompt": [user("a"), assistant("<think>\nLet")], "completion": " me</think>b"}
    (asked,) = examples([row], "prompts", tokenizer)
    (trained,) = examples([row], "completions", tokenizer)
    assert asked.prompt == trained.prompt
    assert tokenizer.decode(asked.prompt).endswith("assistant\n<think>\nLet")


def test_calls_are_read_in_older_spellings_too(examples, tokenizer):
    (call,) = calling({"id": 3})["tool_calls"]
    function = {"name": "f", "parameters": {}}
    usual = {"messages": [user("a"), calling({"id": 3})], "tools": [{"type": "function", "function": function}]}
    (expected,) = examples([usual], "completions")
    older = [
        assistant(None, function_call=call["function"]),
        assistant(None, tool_calls=call),
        assistant(None, tool_calls=json.dumps([call])),
    ]
    for reply in older:
        row = {"messages": [user("a"), reply], "functions": [function]}
        (found,) = examples([row], "completions")
        assert (found.prompt, found.completions) == (expected.prompt, expected.completions)


def test_an_empty_turn_before_a_result_trains_its_terminator_alone(examples):
    tokenizer = make_tokenizer(template="thinking")
    turns = [user("a"), assistant(""), RESULT, assistant("b")]
    (example,) = examples([{"messages": turns}], "completions", tokenizer)
    assert trained_text(example, tokenizer)[0] == "<|im_end|>"
