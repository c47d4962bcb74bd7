"""Small tokenizers that need no download and behave like real ones: bytes, merges, special tokens, templates."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

EOS, BOS = "<|endoftext|>", "<|begin_of_text|>"
SPECIAL = [BOS, "<|im_start|>", EOS, "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]

# Each word is built up from its left, one merge per letter. `Ġ` is a space and `Ċ` a newline.
WORDS = "Ġthe Ġand Ġis Ġit Ġto Ġof Ġon Ġnow Ġred Ġblue Ġgood Ġbad Ġyes Ġyou ĊĊ user assistant system Colour Hello"

TOOLS = "{% if tools %}{{ open('system') }}Tools: {{ tools | tojson }}{{ close }}{% endif %}"
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
ASK = "{% if add_generation_prompt %}{{ open('assistant') }}{% endif %}"
CHATML = "{% macro open(role) %}{{ '<|im_start|>' + role + '\n' }}{% endmacro %}{% set close = '<|im_end|>\n' %}"
LLAMA3 = (
    "{% macro open(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}"
    "{% set close = '<|eot_id|>' %}{{ bos_token or '' }}"
)
# Only the last turn shows its reasoning, and it has a block for it even when there is none.
THOUGHT = (
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}{% set thought = parts[0].replace('<think>', '') if parts[1:] else '' %}"
    "{{ '<think>\n' + thought.strip() + '\n</think>\n\n' }}{% endif %}{{ parts[-1].lstrip() }}{% endif %}"
)
# A tool's result stays inside the model's turn, as in Gemma 4.
INLINE = (
    "{% for m in messages %}{% if m.role != 'tool' %}{% set next = loop.nextitem.role if loop.nextitem else '' %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}{{ open(m.role) }}{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{% if next == 'tool' %}<|start_header_id|>{{ loop.nextitem.content }}<|end_header_id|>"
    "{% else %}{{ '<|start_header_id|>' if m.tool_calls else close }}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}{{ open('assistant') }}{% endif %}"
)


def _template(head, content):
    turns = "{% for m in messages %}{{ open(m.role) }}" + content + CALLS + "{{ close }}{% endfor %}"
    return head + TOOLS + turns + ASK


TEMPLATES = {
    None: None,
    "chatml": _template(CHATML, "{{ m.content }}"),
    "llama3": _template(LLAMA3, "{{ m.content | trim }}"),
    "thinking": _template(CHATML, THOUGHT),
    "inline": CHATML + TOOLS + INLINE,
}


def make_tokenizer(*, bos=False, template="chatml"):
    """A fresh byte-level BPE tokenizer. Every variant has the same vocabulary, and pad = end = 2."""
    merges = list(dict.fromkeys((word[:n], word[n]) for word in WORDS.split() for n in range(1, len(word))))
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", pair=f"{BOS} $A $B", special_tokens=[(BOS, SPECIAL.index(BOS))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=EOS,
        pad_token=EOS,
        chat_template=TEMPLATES[template],
        **({"bos_token": BOS} if bos else {}),
    )
