"""Episodes under every chat template that the installed TRL ships, against transformers' rendering."""

import re

import pytest
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from minirl import InputError
from minirl.chat.format import ChatFormat
from minirl.chat.tool_calls import MalformedCall
from scripts.template_sweep import TOOLS, Oracle, ask, call, installed, result, say
from tests.toy_tokenizers import make_tokenizer

NAMES = sorted(path.stem for path in installed().glob("*.jinja") if "training" not in path.stem)
# The main syntaxes of calls, and a template that has none.
USUAL = (
    "qwen3",
    "qwen3_5_think",
    "glm4moe",
    "llama3_1",
    "gptoss",
    "gemma4",
    "deepseekv3",
    "mistral_large_4",
    "lfm2_v2",
    "gemma3",
)
PARSED = r"qwen(2_5|3)|nemotron_3|glm|laguna|llama3_[12]|mistral_(large|medium)|gptoss|gemma4|deepseekv3"
PARSED += "|lfm2_(2|v2)" * ("python-call-list" in CONTENT_PARSERS)  # transformers 5.17 lacks it


def load(name):
    oracle = Oracle((installed() / f"{name}.jinja").read_text("utf-8"))
    return oracle, ChatFormat(oracle.tokenizer)


def answers(tools, texts):
    if not tools:
        return [{"role": "user", "content": texts[0]}]
    return [{"role": "tool", "name": name, "content": text} for name, text in zip(tools, texts, strict=True)]


def assert_continues(oracle, renderer, turns, word, tools, observations):
    """What the model wrote, its end token and our tokens must be the end of the conversation's own text."""
    options = {"tools": TOOLS} if tools else {}
    whole = oracle.text(turns, options.get("tools"), add_generation_prompt=True)
    after = whole.rpartition(word)[2]
    unended = oracle.tokenizer.decode(renderer.observation(-1, [], answers(tools, observations), options))
    assert re.sub(r"call\d{5}", "", after).endswith(re.sub(r"call\d{5}", "", unended))
    assert [unended.count(each) for each in observations] == [1] * len(observations)
    if not tools:
        assert after.lstrip() == unended.lstrip()
    if closer := oracle.control.match(unended.lstrip()):
        last = oracle.tokenizer.encode(closer[0])[-1]
        ended = oracle.tokenizer.decode(renderer.observation(last, [last], answers(tools, observations), options))
        assert closer[0] + ended == unended.lstrip()


@pytest.mark.parametrize(
    "name", [name if name in USUAL else pytest.param(name, marks=pytest.mark.release) for name in NAMES]
)
def test_observations_and_calls(name):
    oracle, renderer = load(name)
    assert_continues(oracle, renderer, [ask(1), say(1), ask(2)], "Reply1Z", [], ["Question2Z"])
    shown = oracle.text([ask(1), call(1), result(1)], TOOLS) or ""
    try:
        renderer.tool_stop_ids({})
    except InputError:
        assert not (re.match(PARSED, name) and "Argument1Z" in shown and "Result1Z" in shown)
        return
    assert_continues(oracle, renderer, [ask(1), call(1), result(1)], "Argument1Z", ["tide"], ["Result1Z"])
    for port in "Leith", "007", 'a "b" <c>\n  {d}' if "lfm" not in name else "a, b":
        text, _ = renderer.call_text("tide", {"port": port}, {"tools": TOOLS})
        (parsed,) = renderer.parse([], text, [], TOOLS)["tool_calls"]
        assert parsed == {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
    if "Argument2Z" in (oracle.text(two := [ask(1), call(1, 2), result(1), result(2)], TOOLS) or ""):
        assert_continues(oracle, renderer, two, "Argument2Z", ["tide"] * 2, ["Result1Z", "Result2Z"])
        text, _ = renderer.call_text("tide", {}, {"tools": TOOLS}, count=2)
        assert len(renderer.parse([], text, [], TOOLS)["tool_calls"]) == 2
    plain = "<|channel|>final<|message|>" * (name == "gptoss") + "No call."
    assert renderer.parse([], plain, [], TOOLS) == {"role": "assistant", "content": "No call."}


@pytest.mark.parametrize(
    ("name", "sampled", "tools", "start"),
    [
        ("gptoss", "<|return|>", [], "<|start|>user"),  # the history would have <|end|>
        ("llama3_1", "<|eom_id|>", ["tide"], "<|start_header_id|>ipython"),
        ("qwen3", "the end of text", [], "\n<|im_start|>user"),
        ("glm4moe", "the end of text", [], "<|user|>"),  # it ends the model's turn by opening the next
        ("glm4moe", "<|observation|>", ["tide"], "\n<tool_response>"),
        ("gemma4", "<turn|>", ["tide"], "<|tool_response>response"),
    ],
)
def test_a_turn_that_ends_in_another_token_than_the_templates_ends_once(name, sampled, tools, start):
    oracle, renderer = load(name)
    (last,) = oracle.tokenizer.encode(oracle.tokenizer.eos_token if sampled == "the end of text" else sampled)
    assert oracle.tokenizer.decode(renderer.observation(last, [last], answers(tools, ["Hi"]), {})).startswith(start)


def test_a_thought_that_the_template_opened_is_no_call():
    oracle, renderer = load("qwen3_5_think")
    context = oracle.tokenizer.encode("assistant\n<think>\n")
    message = renderer.parse([], "Try <tool_call>x</tool_call>?\n</think>\n\nNo.", context, TOOLS)
    assert message == {"role": "assistant", "reasoning_content": "Try <tool_call>x</tool_call>?", "content": "No."}
    with pytest.raises(MalformedCall):
        renderer.parse([], "</think><tool_call>x</tool_call>", context, TOOLS)


def test_calls_as_a_json_list():
    tokenizer = make_tokenizer()
    calls = (
        "{% if m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}{{ m.content }}" + calls + "<|im_end|>{% endfor %}"
    text = '[TOOL_CALLS] [{"name": "a", "arguments": {}, "id": "1"}, {"name": "b", "arguments": {"x": 1}}]'
    parsed = ChatFormat(tokenizer).parse([], text, [], [])["tool_calls"]
    assert [each["function"] for each in parsed] == [
        {"name": "a", "arguments": {}},
        {"name": "b", "arguments": {"x": 1}},
    ]


@pytest.mark.parametrize("name", [name for name in USUAL if re.match(PARSED, name)])
def test_a_call_can_be_begun_for_the_model_and_is_read_by_the_exported_response_template(name):
    oracle, renderer = load(name)
    tokenizer = oracle.tokenizer
    options = {"tools": TOOLS}
    prompt = renderer.prompt([ask(1), say(1), ask(2)], **options)
    text, end = renderer.call_text("tide", {"port": "Leith"}, options)
    text = "</think>" * (name == "deepseekv3") + text  # its generation prompt opens a thought
    any_call, this_call = (tokenizer.decode(renderer.call_opening(tool, options)) for tool in (None, "tide"))
    assert text.startswith(this_call)
    assert "tide" in this_call[:-1]
    assert any_call == text.partition("tide")[0]

    ids = tokenizer.encode(text, add_special_tokens=False) + end
    parsed = tokenizer.parse_response(ids, renderer.response_template({}), prefix=prompt, tools=TOOLS)
    assert not parsed.get("content", "").strip()
    (function,) = [each["function"] for each in parsed["tool_calls"]]
    assert function["name"] == "tide"
    assert function.get("arguments", function.get("parameters")) == {"port": "Leith"}
