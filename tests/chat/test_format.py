"""What a `ChatFormat` makes of sampled turns, of observations and of new tokens."""

import pytest
from tokenizers import AddedToken
from transformers import GenerationConfig, LlamaConfig, LlavaConfig

from minirl.chat.format import ChatFormat
from minirl.chat.template import add_tokens
from minirl.errors import InputError
from tests.data.chat import user
from tests.toy_tokenizers import EOS, SPECIAL, TEMPLATES

CLOSER = SPECIAL.index("<|im_end|>")


def test_a_copy_with_another_mode_leaves_the_original_as_it_is(tokenizer):
    chat = ChatFormat(tokenizer)
    assert CLOSER in chat.with_special_tokens("tokens").prompt("a<|im_end|>")
    assert CLOSER not in chat.prompt("a<|im_end|>")


def test_stop_ids_gather_the_end_tokens_of_the_template_and_the_configs(tokenizer):
    chat = ChatFormat(tokenizer)
    with_images = LlavaConfig(text_config=LlamaConfig(eos_token_id=90))
    configs = [with_images, GenerationConfig(eos_token_id=[80, CLOSER]), GenerationConfig(), None]
    assert chat.stop_ids(*configs) == [SPECIAL.index(EOS), CLOSER, 80, 90]


def test_a_turn_is_decoded_without_its_terminator_alone(tokenizer):
    chat = ChatFormat(tokenizer)
    ids = tokenizer.encode(f"a{EOS}b<|im_end|>")
    assert chat.decode(ids, chat.end_ids) == f"a{EOS}b"
    assert chat.decode(ids, [], context=tokenizer.encode("Colour: red")) == f"a{EOS}b<|im_end|>"
    assert chat.decode([], chat.end_ids) == ""


@pytest.mark.parametrize(
    ("context", "prefill", "text", "expected"),
    [
        ("", None, "<think>hm", True),
        ("<think>\n", None, "hm", True),
        ("<think>\n", None, "hm</think>7", False),
        ("<think>?\n", None, "7", False),  # the tag is in the question
        ("", "<think>Let", " me", True),
    ],
)
def test_whether_a_turn_ends_in_its_reasoning(tokenizer, context, prefill, text, expected):
    ids = tokenizer.encode(context)
    assert ChatFormat(tokenizer).ends_in_thought(text, ids, prefill) == expected


@pytest.mark.parametrize("normalized", [False, True])
def test_a_templates_tag_is_a_token_in_data_and_text_in_an_observation(tokenizer, normalized):
    tokenizer.add_tokens([AddedToken("</result>", special=False, normalized=normalized)])
    tokenizer.chat_template = "{# <result> #}" + TEMPLATES["chatml"]
    tag = tokenizer.convert_tokens_to_ids("</result>")
    chat = ChatFormat(tokenizer)
    text = f"a</result>b{EOS}"

    observed = chat.observation(CLOSER, chat.end_ids, [{"role": "user", "content": text}], {})
    from_reset = chat.prompt([user(chat.escape_observation(text))])
    for ids in (observed, from_reset):
        assert text in tokenizer.decode(ids)
        assert not {tag, chat.eos} & set(ids)
    assert tag in chat.prompt([user(text)])


def test_a_templates_missing_tokens_are_found_and_added_as_special(tokenizer):
    tokenizer.chat_template = "{% for m in messages %}<|go|>{{ m.content }}<|halt|>{% endfor %}"
    chat = ChatFormat(tokenizer)
    assert chat.missing_tokens(whole_template=False, calls=False) == ["<|halt|>"]
    assert chat.missing_tokens(whole_template=True, calls=True) == ["<|halt|>", "<|go|>"]

    halt, go, word = add_tokens(tokenizer, ["<|halt|>", "<|go|>", "<word>"])
    chat = ChatFormat(tokenizer)
    assert chat.missing_tokens(whole_template=True, calls=True) == []
    assert chat.end_ids == [chat.eos, halt]
    assert go in chat.controls
    assert word not in chat.controls
    with pytest.raises(InputError, match="twice"):
        add_tokens(tokenizer, ["<x>", "<x>"])
