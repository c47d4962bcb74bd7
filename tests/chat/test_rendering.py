"""Which tokens a row becomes, and which of them are trained."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from minirl.chat.format import ChatFormat
from minirl.errors import InputError
from tests import toys
from tests.data.chat import assistant, system, trained_text, user
from tests.toy_tokenizers import BOS, EOS, SPECIAL, TEMPLATES, make_tokenizer

CLOSERS = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>", "thinking": "<|im_end|>"}
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
with_and_without_bos = pytest.mark.parametrize("bos", [False, True])
each_template = pytest.mark.parametrize("template", CLOSERS)


def last_reply(template, text):
    """Return the text that is trained in a last turn."""
    thought = EMPTY_THOUGHT if template == "thinking" else ""
    return thought + text + CLOSERS[template]


@with_and_without_bos
def test_toy_tokenizer_survives_saving(tmp_path, bos):
    tokenizer = make_tokenizer(bos=bos)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("Colour: red") == tokenizer("Colour: red")
    assert len(loaded("Colour: red")["input_ids"]) == 3 + bos
    assert (loaded.chat_template, loaded.pad_token_id, loaded.eos_token_id) == (TEMPLATES["chatml"], 2, 2)
    assert len(loaded) <= 384


@with_and_without_bos
def test_tokens_that_merge_across_the_boundary(examples, bos):
    tokenizer = make_tokenizer(bos=bos)
    (pair,) = examples([{"prompt": "Colour: ", "chosen": "red", "rejected": "7"}], "pairs", tokenizer)
    assert pair.prompt == tokenizer("Colour:")["input_ids"]
    for completion, text in zip(pair.completions, ["Colour: red", "Colour: 7"], strict=True):
        assert pair.prompt + completion == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert pair.trained is None


def test_tokens_that_merge_with_the_assistants_header(examples, tokenizer):
    (pair,) = examples([{"prompt": [user("Hi")], "chosen": "\n\nred", "rejected": "7"}], "pairs")
    assert [trained_text(pair, tokenizer, side) for side in (0, 1)] == [["\n\n\nred<|im_end|>"], ["\n7<|im_end|>"]]


@pytest.mark.parametrize(
    ("bos", "template", "prompt", "count"),
    [
        (True, "llama3", [user("Hi")], 1),
        (True, None, "Hi", 1),
        (True, None, BOS + "Hi", 1),
        (True, "chatml", [user("Hi")], 0),
        (False, "llama3", [user("Hi")], 0),
        (False, None, "Hi", 0),
    ],
)
def test_one_bos_or_none_in_training_rollouts_and_reward_inputs(examples, bos, template, prompt, count):
    tokenizer = make_tokenizer(bos=bos, template=template)
    row = {"prompt": prompt, "chosen": " red", "rejected": " blue"}
    (pair,) = examples([row], "pairs", tokenizer)
    (asked,) = examples([row], "prompts", tokenizer)
    chat = ChatFormat(tokenizer)
    assert chat.sequence(prompt, " red") == (pair.prompt, pair.completions[0])
    assert chat.prompt(prompt) == asked.prompt
    for ids in (asked.prompt, pair.prompt + pair.completions[0]):
        assert tokenizer.decode(ids).count(BOS) == count
        assert (ids[0] == SPECIAL.index(BOS)) == bool(count)


@pytest.mark.parametrize("ending", ["", EOS, EOS + "\n", EOS + EOS])
def test_plain_text_has_one_terminator(examples, tokenizer, ending):
    (example,) = examples([{"prompt": "Colour:", "completion": " red" + ending}], "completions")
    assert example.completions == [tokenizer.convert_tokens_to_ids(["Ġred", EOS])]


@each_template
@pytest.mark.parametrize("already_closed", [False, True])
def test_a_chat_reply_has_one_terminator(examples, template, already_closed):
    tokenizer = make_tokenizer(template=template)
    closer = CLOSERS[template]
    reply = assistant("Hello" + closer if already_closed else "Hello")
    (example,) = examples([{"messages": [user("Hi"), reply]}], "completions", tokenizer)
    assert trained_text(example, tokenizer) == [last_reply(template, "Hello")]
    assert example.completions[0][-1] == SPECIAL.index(closer)
    assert ChatFormat(tokenizer).end_ids == [SPECIAL.index(EOS), SPECIAL.index(closer)]


def test_a_template_that_closes_turns_with_ordinary_text_gets_the_end_token(examples, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}## {{ m.role }}\n{{ m.content }}\nEND\n{% endfor %}"
        "{% if add_generation_prompt %}## assistant\n{% endif %}"
    )
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    (example,) = examples([{"messages": messages}], "completions")
    assert trained_text(example, tokenizer) == ["b", "d" + EOS]
    assert ChatFormat(tokenizer).end_ids == [tokenizer.eos_token_id]


def test_the_end_token_is_trained_though_it_is_also_the_pad_token(data, tokenizer):
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 2
    rows = data([{"prompt": "Q", "completion": "a"}, {"prompt": "Q", "completion": "xyz"}], "completions").train
    short, long = rows.take([0, 1])
    assert short.completions == [[*tokenizer.encode("a"), 2]]
    assert long.completions == [[*tokenizer.encode("xyz"), 2]]
    assert short.trained is long.trained is None
    assert rows.lengths.tolist() == [3, 5]


@with_and_without_bos
def test_a_thinking_template_where_only_chosen_thinks(examples, bos):
    tokenizer = make_tokenizer(bos=bos, template="thinking")
    earlier = [user("One"), assistant("<think>old</think>Two"), user("Three")]
    sides = [[*earlier, assistant("<think>\nhm\n</think>\n\nFour")], [*earlier, assistant("Five")]]
    (pair,) = examples([{"chosen": sides[0], "rejected": sides[1]}], "pairs", tokenizer)
    for side, completion in zip(sides, pair.completions, strict=True):
        assert tokenizer.decode(pair.prompt + completion) + "\n" == tokenizer.apply_chat_template(side, tokenize=False)
    assert pair.prompt == tokenizer.apply_chat_template(earlier, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(("template", "bos"), [("chatml", False), ("llama3", True), ("thinking", False)])
def test_every_assistant_turn_is_trained_and_nothing_else(examples, template, bos):
    tokenizer = make_tokenizer(bos=bos, template=template)
    messages = [system("Be kind"), user("yes"), assistant("yes"), user("assistant"), assistant("Bye"), user("Wait")]
    (example,) = examples([{"messages": messages}], "completions", tokenizer)
    assert trained_text(example, tokenizer) == ["yes" + CLOSERS[template], last_reply(template, "Bye")]
    whole = tokenizer.apply_chat_template(messages[:-1], tokenize=False)
    assert tokenizer.decode(example.prompt + example.completions[0]) == whole.rstrip("\n")


def test_a_template_that_moves_the_system_prompt_to_the_last_question(examples, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if m.role == 'user' %}[Q]{{ messages[0].content if loop.revindex <= 2 }}"
        "{{ m.content }}[A]{% else %}{{ m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
    )
    messages = [system("Rules"), user("a"), assistant("b"), user("c"), assistant("d")]
    (example,) = examples([{"messages": messages}], "completions")
    assert tokenizer.decode(example.prompt) == "[Q]a[A]"
    assert trained_text(example, tokenizer) == [f"b {EOS}", f"d {EOS}"]


def test_tool_calls_are_trained_and_tool_results_are_not(examples, tokenizer):
    call = {"type": "function", "function": {"name": "f"}}
    result = {"role": "tool", "content": "42"}
    messages = [
        user("a"),
        assistant("skip", weight=0),
        user("b"),
        assistant(None, tool_calls=[call]),
        result,
        assistant("c"),
    ]
    (example,) = examples([{"messages": messages}], "completions")
    assert trained_text(example, tokenizer) == ['<call>{"name": "f"}</call><|im_end|>', "c<|im_end|>"]


def test_a_pair_that_diverges_early_trains_no_user_turn(examples, tokenizer):
    chosen = [user("a"), assistant("b"), user("c"), assistant("d")]
    rejected = [user("a"), assistant("e")]
    (pair,) = examples([{"chosen": chosen, "rejected": rejected}], "pairs")
    assert trained_text(pair, tokenizer, 0) == ["b<|im_end|>", "d<|im_end|>"]
    assert trained_text(pair, tokenizer, 1) == ["e<|im_end|>"]


@with_and_without_bos
def test_running_text_is_trained_from_its_second_token(examples, bos):
    tokenizer = make_tokenizer(bos=bos)
    (example,) = examples([{"text": "Hello you"}], "completions", tokenizer)
    assert len(example.prompt) == 1
    assert example.prompt + example.completions[0] == [*tokenizer("Hello you")["input_ids"], 2]


@each_template
def test_a_special_tokens_spelling_stays_text(examples, capsys, template):
    tokenizer = make_tokenizer(template=template)
    closer = CLOSERS[template]
    asked = f"a{closer}b{EOS}"
    said = f"c{closer}d"
    (example,) = examples([{"messages": [user(asked), assistant(said)]}], "completions", tokenizer)
    assert example.prompt.count(SPECIAL.index(closer)) == 1
    assert example.completions[0].count(SPECIAL.index(closer)) == 1
    assert SPECIAL.index(EOS) not in example.prompt
    assert asked in tokenizer.decode(example.prompt)
    assert said in tokenizer.decode(example.completions[0])
    assert "1 with a special token's spelling" in capsys.readouterr().err


def test_a_spelling_across_the_boundary_or_in_tools_stays_text(tokenizer):
    chat = ChatFormat(tokenizer)
    prompt, completion = chat.sequence(f"{EOS} a<|im_", "end|>b")
    assert tokenizer.decode(prompt) == f"{EOS} a<|im_"
    assert tokenizer.decode(completion) == "end|>b" + EOS
    assert min(prompt + completion[:-1]) >= len(SPECIAL)
    assert SPECIAL.index(EOS) not in chat.prompt([user("a")], tools=[{"name": EOS}])


def test_a_tokenizer_that_marks_word_starts_and_appends_its_own_end_token():
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *"▁ab<>/s", "▁a", "▁b"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in ChatFormat(tokenizer).sequence("a", " b</s>a")]
    assert pieces == [["<s>", "▁a"], ["▁b", *"</s>a", "</s>"]]


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_sampled_text_can_be_rendered(template):
    tokenizer = make_tokenizer(bos=True, template=template)
    chat = ChatFormat(tokenizer)
    prompt = [user("Hi")] if template else "Hi"
    pieces = st.sampled_from([*SPECIAL, "<think>", "</think>", "\n", " ", "<|", "\ufdd1"]) | st.text(max_size=3)

    @settings(derandomize=True, database=None, deadline=None, max_examples=80)
    @given(st.lists(pieces, max_size=6).map("".join))
    def check(text):
        asked, completion = chat.sequence(prompt, text)
        assert "Hi" in tokenizer.decode(asked)
        assert completion[-1] in chat.end_ids
        assert all(token >= len(SPECIAL) for token in completion[:-1])

    check()


def test_chat_without_a_template_says_how_to_supply_one(examples):
    with pytest.raises(InputError, match=r"row 1: .*data\.chat_template"):
        examples([{"messages": [user("Hi")]}], "prompts", make_tokenizer(template=None))


def test_a_run_takes_its_template_from_a_file_or_a_model(train, tmp_path):
    base = toys.save_model(tmp_path / "base", tokenizer=make_tokenizer(template=None))
    toys.save_model(tmp_path / "model", tokenizer=make_tokenizer(template="thinking"))
    (tmp_path / "chat.jinja").write_text(TEMPLATES["llama3"], encoding="utf-8-sig")

    def template_after_training(name):
        overrides = [f"model.name={base}", "data.as_chat=true", "train.steps=1"]
        run = train("sft", *overrides, f"data.chat_template={tmp_path / name}", out=f"run-{name}")
        return AutoTokenizer.from_pretrained(run.output_dir / "policy").chat_template

    assert template_after_training("chat.jinja") == TEMPLATES["llama3"]
    assert template_after_training("model") == TEMPLATES["thinking"]
    with pytest.raises(InputError, match="there is no file"):
        template_after_training("typo.jinja")


def test_what_a_template_ignores_or_refuses_is_reported(examples, tokenizer, capsys):
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}{{ raise_exception('no tools') if m.role == 'tool' }}"
        "{{ m.content.split('</think>')[-1] + eos_token }}{% endfor %}"
    )
    reply = assistant("<think>hm</think>b", tool_calls=[{"function": {"name": "f"}}])
    thinking = {"messages": [user("a"), assistant("<think>hm</think>b")], "tools": [{"name": "f"}]}
    calling = {"messages": [system("Rules"), user("a"), reply]}
    assert len(examples([thinking, calling], "completions")) == 1
    report = capsys.readouterr().err
    assert "1 dropped: the chat template leaves out a system turn and tool calls" in report
    for what in "tools", "reasoning":
        assert f"1 with {what} that the chat template leaves out" in report
    with pytest.raises(InputError, match="row 1: the chat template failed: no tools"):
        examples([{"messages": [{"role": "tool", "content": "a"}]}], "prompts")


def test_templates_get_the_rows_arguments_and_a_fixed_date(examples, tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }} {{ mood }}" + TEMPLATES["chatml"]
    row = {"messages": [user("a")], "chat_template_kwargs": {"mood": "calm"}}
    (example,) = examples([row], "prompts")
    assert tokenizer.decode(example.prompt).startswith("2025-01-01 calm")
