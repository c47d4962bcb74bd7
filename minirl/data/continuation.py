"""The tokens that follow a sampled turn: its end, the observations, and the start of the model's next turn.

They are cut out of a short made-up conversation. The real one is never rendered again, since that would change what
was sampled, and since many templates rewrite a turn once another follows it.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from minirl.core.errors import InputError
from minirl.core.example import Message
from minirl.data.rendering import BREAK, Renderer
from minirl.data.spans import SpanFinder
from minirl.data.template import LIKE_A_TOKEN, Options
from minirl.data.turns import turn

_RESULT = "Rendered"


class _Reply(NamedTuple):
    """An assistant's turn in a rendered conversation."""

    before: str
    text: str
    closer: str  # the control token that ends it, if there is one


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates want nine letters and digits


class Continuation(Renderer):
    def __init__(self, tokenizer: Any, special_tokens: str = "text") -> None:
        super().__init__(tokenizer, special_tokens)
        # Tokens such as Qwen's `</tool_response>` are not marked special, and still steer the model.
        template = str(tokenizer.chat_template).replace("/", "")
        added = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}
        self.controls |= {
            i: t for i, t in added.items() if LIKE_A_TOKEN.fullmatch(t) and t.replace("/", "") in template
        }
        self._markup = re.compile(f"(?={'|'.join(map(re.escape, self.controls.values()))}).")
        self.longest_token = max(map(len, tokenizer.get_vocab()))  # in characters

    def as_text(self, observation: str) -> str:
        """Such that no part of it is read as a control token."""
        return self._markup.sub(rf"\g<0>{BREAK}", observation)

    def call_text(self, name: str, arguments: dict[str, Any], options: Options) -> tuple[str, list[int]]:
        """A call as the model is to write it, and the token at which it is to stop, if there is one."""
        reply = self._reply(self._exchange([name], [_RESULT], arguments), options)
        return reply.text, self._plain.encode(reply.closer).ids[-1:]

    def following(
        self, last: int, ends: Collection[int], tools: list[str], observations: list[str], options: Options
    ) -> list[int]:
        """After a turn whose `last` token may be among the model's `ends`. With no `tools`, the user speaks."""
        reply = self._reply(self._exchange(tools, [_RESULT] * len(observations)), options)
        exchange = self._exchange(tools, list(map(self.as_text, observations)))
        text = self.template.render(self._turns(exchange), self._escape(options), asking=True)
        if not text.startswith(reply.before + reply.text + reply.closer):
            raise InputError("the chat template rewrites a turn according to what the next one says")
        # A turn ends once. A closer that also opens the next turn, as in GLM, stays unless it was itself sampled.
        spelling = self.controls.get(last)
        usual = self.terminator and self.template.after_earlier_reply().lstrip().startswith(reply.closer)
        ended = (spelling and reply.closer.endswith(spelling)) or (last in ends and usual)
        start, encoding = len(reply.before + reply.text) + len(reply.closer) * bool(ended), self._encode(text)
        return [id for id, (_, stop) in zip(encoding.ids, encoding.offsets, strict=True) if stop > start]

    def _exchange(self, tools: list[str], observations: list[str], arguments: Any = None) -> list[Message]:
        if not tools:
            return [turn("user", "Hello"), turn("assistant", "Hello"), turn("user", observations[0])]
        calls = [
            {"id": _call_id(number), "type": "function", "function": {"name": name, "arguments": arguments or {}}}
            for number, name in enumerate(tools)
        ]
        results = [
            turn("tool", observation) | {"name": name, "tool_call_id": _call_id(number)}
            for number, (name, observation) in enumerate(zip(tools, observations, strict=True))
        ]
        return [turn("user", "Hello"), turn("assistant", "") | {"tool_calls": calls}, *results]

    def _reply(self, exchange: list[Message], options: Options) -> _Reply:
        finder = SpanFinder(self.template, self._turns(exchange), self._escape(options), self._control)
        start, stop, closed = next(iter(finder.spans(1)))
        if _RESULT not in finder.text[stop:]:
            raise InputError(f"the chat template does not show a {exchange[-1]['role']} turn after the assistant's")
        if begun := re.search(r"<[^<>\s]{0,40}\Z", finder.text[:start]):  # `<tool_call>` starts as `<think>` does
            start = begun.start()
        text = finder.text[start:stop]
        closer = [match[0] for match in self._control.finditer(text)][-1] if closed else ""
        return _Reply(finder.text[:start], text.removesuffix(closer), closer)
