"""The tokens that follow a sampled turn: its end, the observations, and the start of the model's next turn.

They are cut out of a short made-up conversation. The real one is never rendered again, since that would change what
was sampled, and since many templates rewrite a turn once another follows it.
"""

import copy
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from minirl import files
from minirl.chat.messages import Content, Message, is_prefill, is_reply, joined, open_thought, shared_length, turn
from minirl.chat.spans import SpanFinder, spans_of
from minirl.chat.template import LIKE_A_TOKEN, MARK, Options, Template
from minirl.chat.tool_calls import ToolSyntax
from minirl.errors import InputError

# Unicode noncharacters, put inside a special token's spelling so that the tokenizer does not recognise it.
BREAK = "\ufdd0\ufdef"


class Tokens(NamedTuple):
    prompt: list[int]
    completions: list[list[int]]
    trained: list[list[bool]]


class Side(NamedTuple):
    """A prompt and one reply, tokenised together."""

    ids: list[int]
    trained: list[bool]
    before: str  # the text before the reply


_RESULT = "Rendered"


class _Reply(NamedTuple):
    """An assistant's turn in a rendered conversation."""

    before: str
    text: str
    closer: str  # the control token that ends it, if there is one


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates want nine letters and digits


class ChatFormat:
    """Tokenises as the model will see it."""

    _template_class = Template

    def __init__(self, tokenizer: Any, special_tokens: str = "text") -> None:
        """`special_tokens` says what their spelling in the data is: `text`, or those `tokens`."""
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise InputError(f"the tokenizer of {tokenizer.name_or_path} needs a tokenizer.json and an end token")
        self.tokenizer, self.template = tokenizer, self._template_class(tokenizer)
        self._as_text = special_tokens != "tokens"
        self._tool_syntax: ToolSyntax | None = None
        self.eos: int = tokenizer.eos_token_id
        self.bos: int | None = tokenizer.bos_token_id
        self._plain = self._backend(breaks=False)
        bare, dressed = self._plain.encode("a").ids, tokenizer("a")["input_ids"]
        self._lead: list[int] = dressed[: dressed.index(bare[0])] if bare else []

        added = tokenizer.added_tokens_decoder
        self.added = frozenset(added)
        self.terminator = self._find_terminator()
        self.end_ids: list[int] = list(dict.fromkeys([self.eos, *self.terminator[-1:]]))
        self._closers = [self.eos, *self.terminator]
        self.controls = {id: token.content for id, token in added.items() if token.special or id in self._closers}
        spellings = "|".join(map(re.escape, sorted(self.controls.values(), key=len, reverse=True)))
        whole = "".join(self.controls[id] for id in self.terminator or [self.eos])
        self._control = re.compile(f"{re.escape(whole)}|{spellings}")
        self._spelling = re.compile(f"(?={spellings}).")

    @property
    def digest(self) -> str:
        """Changes with anything in the tokenizer, its template aside, that decides the ids."""
        return files.digest(f"{self._plain.to_str()}{self._lead}{self.controls}".encode())

    @cached_property
    def ending(self) -> list[int]:
        """A chat's terminator and what the template puts after it. A reward model is read at the last of these."""
        return self._closing()[len(self.terminator) - 1 :] if self.terminator else []

    def prompt(self, content: Content, tools: Any = None, **options: Any) -> list[int]:
        """The ids to generate from."""
        if isinstance(content, str):
            ids = self._lead + self._encode(self._escape(self._without_bos(content))).ids
        else:
            options = self._escape(options | {"tools": tools})
            ids = self._encode(self.template.render(self._turns(content), options, asking=True)).ids
        return ids or self._start()

    def sequence(self, prompt: Content, completion: str, tools: Any = None) -> tuple[list[int], list[int]]:
        """The ids of a prompt, and of a sampled completion with one terminator. That is always read as text."""
        completion = completion if self._as_text else self._as_plain(completion)
        reply = completion if isinstance(prompt, str) else [turn("assistant", completion)]
        tokens = self.supervised(prompt, [reply], {"tools": tools})
        return tokens.prompt, tokens.completions[0]

    def supervised(self, prompt: Content, replies: list[Any], options: dict[str, Any]) -> Tokens:
        """Each reply is tokenised with the prompt, which keeps the tokens that all agree on."""
        if isinstance(prompt, str):
            sides = [self._text_side(prompt, reply) for reply in replies]
        else:
            sides = [self._chat_side(prompt, reply, self._escape(options)) for reply in replies]
        starts = [side.trained.index(True) for side in sides]
        end = min(shared_length(sides[0].ids, sides[-1].ids), *starts)
        if sides[0].before == sides[-1].before:
            # Text that merged into one side's first token counts there, so it must count on the other side too.
            for side, start in zip(sides, starts, strict=True):
                side.trained[end:start] = [True] * (start - end)
        prompt_ids = sides[0].ids[:end] or self._start()
        return Tokens(prompt_ids, [side.ids[end:] for side in sides], [side.trained[end:] for side in sides])

    def document(self, text: str) -> Tokens:
        """Running text as the model was pretrained on it: after BOS if the tokenizer adds one, else as it is."""
        ids = self._text_side("", text).ids
        ids = ids if len(ids) > 1 else self._start() + ids
        return Tokens(ids[:1], [ids[1:]], [[True] * (len(ids) - 1)])

    def token_starts(self, text: str) -> list[int]:
        """The places at which a text can be cut without splitting a token."""
        return sorted({start for start, _ in self._plain.encode(text).offsets} | {0})

    def spells_special(self, content: Content) -> bool:
        """Whether a special token's spelling is kept as text. The text's own start and terminator do not count."""
        texts = [content] if isinstance(content, str) else [message["content"] for message in content]
        return self._as_text and any(self._spelling.search(self._without_end(self._without_bos(t))) for t in texts)

    def is_rendered(self, content: Content) -> bool:
        """Whether a text has been through a chat template already: it opens with a control token, and has more."""
        inner = [spelling for id, spelling in self.controls.items() if id not in (self.bos, self.eos)]
        for text in [content] if isinstance(content, str) else [message["content"] for message in content]:
            opens = self._spelling.match(text := text.lstrip())
            if opens and any(spelling in text[1:] for spelling in inner):
                return True
        return False

    def omits(self, messages: list[Message], options: dict[str, Any]) -> list[str]:
        """What the chat template leaves out of a conversation without complaint."""
        return self.template.omits(self._turns(messages), self._escape(options))

    def with_special_tokens(self, mode: str) -> "ChatFormat":
        other = copy.copy(self)
        other._as_text = mode != "tokens"
        return other

    def stop_ids(self, *configs: Any) -> list[int]:
        ids = set(self.end_ids)
        for config in configs:
            if hasattr(config, "get_text_config"):
                config = config.get_text_config()
            named = getattr(config, "eos_token_id", None)
            ids.update(named if isinstance(named, list | tuple) else [] if named is None else [named])
        return sorted(ids)

    def decode(self, ids: list[int], end_ids: Collection[int], context: Sequence[int] = ()) -> str:
        def decode(ids: list[int]) -> str:
            return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

        context = list(context[-4:])
        if ids and ids[-1] in end_ids:
            ids = ids[: -len(self.terminator) if ids[-len(self.terminator) :] == self.terminator else -1]
        before, after = decode(context), decode(context + ids)
        return after.removeprefix(before) if after.startswith(before) else decode(ids)

    def ends_in_thought(self, text: str, context: Sequence[int], prefill: str | None = None) -> bool:
        if prefill is not None:
            return bool(open_thought(prefill + text))
        before = self.tokenizer.decode(list(context[-16:])).rstrip()
        opened = tag if before.endswith(tag := open_thought(before)) else ""
        return bool(open_thought(opened + text))

    def missing_tokens(self, *, whole_template: bool, calls: bool) -> list[str]:
        markup = self.template.after_reply()
        if whole_template:
            markup += self.template.markup() + "".join(self.template.tool_markup() if calls else ())
        for known in sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True):
            markup = markup.replace(known, " ") if known.strip() else markup
        return [each for each in dict.fromkeys(LIKE_A_TOKEN.findall(markup)) if len(self.tokenizer.tokenize(each)) > 1]

    def with_reasoning_renamed(self, message: Message) -> Message:
        return self.template.with_reasoning_renamed(message)

    def options_taken_as_true(self, options: Options) -> list[str]:
        return self.template.takes_as_true(options)

    def tool_stop_ids(self, options: Options) -> list[int]:
        if self._tool_syntax is None:
            self._tool_syntax = ToolSyntax(self.tokenizer, self.call_text, options)
        return self._tool_syntax.stop_ids

    def parse(self, ids: list[int], text: str, context: list[int], tools: list[dict[str, Any]]) -> Message:
        self.tool_stop_ids({})
        assert self._tool_syntax
        return self._tool_syntax.parse(ids, text, context, tools)

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def _tags(self) -> dict[int, str]:
        template = str(self.tokenizer.chat_template).replace("/", "")
        added = {id: token.content for id, token in self.tokenizer.added_tokens_decoder.items()}
        return self.controls | {
            i: t for i, t in added.items() if LIKE_A_TOKEN.fullmatch(t) and t.replace("/", "") in template
        }

    @cached_property
    def _tag(self) -> re.Pattern:
        return re.compile(f"(?={'|'.join(map(re.escape, self._tags.values()))}).")

    @cached_property
    def _breaking_tags(self) -> Any:
        backend = self.tokenizer.backend_tokenizer
        return _bare_copy(backend.from_str, backend.to_str(), frozenset(self._tags))

    def as_text(self, observation: str) -> str:
        """Such that no part of it is read as a control token."""
        return self._tag.sub(rf"\g<0>{BREAK}", observation)

    def call_text(self, name: str, arguments: dict[str, Any], options: Options) -> tuple[str, list[int]]:
        """A call as the model is to write it, and the token at which it is to stop, if there is one."""
        reply = self._reply(self._exchange([name], [_RESULT], arguments), options)
        return reply.text, self._plain.encode(reply.closer).ids[-1:]

    def observation(
        self, last: int, end_ids: Collection[int], tool_names: list[str], texts: list[str], options: Options
    ) -> list[int]:
        ends, tools, observations = end_ids, tool_names, texts
        """After a turn whose `last` token may be among the model's `ends`. With no `tools`, the user speaks."""
        reply = self._reply(self._exchange(tools, [_RESULT] * len(observations)), options)
        exchange = self._exchange(tools, list(map(self.as_text, observations)))
        text = self.template.render(self._turns(exchange), self._escape(options), asking=True)
        if not text.startswith(reply.before + reply.text + reply.closer):
            raise InputError("the chat template rewrites a turn according to what the next one says")
        # A turn ends once. A closer that also opens the next turn, as in GLM, stays unless it was itself sampled.
        spelling = self._tags.get(last)
        usual = self.terminator and self.template.after_earlier_reply().lstrip().startswith(reply.closer)
        ended = (spelling and reply.closer.endswith(spelling)) or (last in ends and usual)
        start, encoding = (
            len(reply.before + reply.text) + len(reply.closer) * bool(ended),
            (self._breaking_tags if BREAK in text else self._plain).encode(text),
        )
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

    def _start(self) -> list[int]:
        return [self.eos if self.bos is None else self.bos]

    def _text_side(self, prompt: str, reply: str) -> Side:
        spelt = [id for id in self.end_ids if not self._as_text and reply.rstrip().endswith(self.controls[id])]
        end = (spelt or [self.eos])[0]
        text = self._without_bos(prompt + self._without_end(reply, [end]))
        # Escaped as one, since a spelling may straddle the boundary.
        boundary = len(self._without_bos(prompt))
        if self._as_text:
            boundary += len(BREAK) * sum(match.start() < boundary for match in self._spelling.finditer(text))
        encoding = self._encode(self._escape(text))
        start = len(self._lead) + bisect_right(encoding.offsets, boundary, key=lambda span: span[1])
        ids = [*self._lead, *encoding.ids, end]
        return Side(ids, [False] * start + [True] * (len(ids) - start), "")

    def _chat_side(self, prompt: list[Message], reply: list[Message], options: dict[str, Any]) -> Side:
        reply = [each | {"content": self._without_end(each["content"])} if is_reply(each) else each for each in reply]
        messages = joined(prompt, reply)
        wanted = [index for index in range(len(messages) - len(reply), len(messages)) if is_reply(messages[index])]
        finder = SpanFinder(self.template, self._turns(messages[: wanted[-1] + 1]), options, self._control)
        text = finder.text
        spans = spans_of(finder, wanted)
        if is_prefill(prompt) and wanted[0] < len(prompt):
            marked = joined(prompt, [reply[0] | {"content": MARK + reply[0]["content"]}])[-1:]
            start = max(spans[0].start, finder.after(wanted[0], self._turns(marked)[0]))
            spans[0] = spans[0]._replace(start=start)
        # If the template ends turns with ordinary text or with nothing, that would never stop generation.
        ending = [] if spans[-1].closed else [self.eos]
        encoding = self._encode(text[: spans[-1].stop] if ending else text)
        ends = [end for _, end in encoding.offsets]
        trained = [False] * len(ends)
        for start, stop, closed in spans:
            first, last = bisect_right(ends, start), bisect_left(ends, stop) + 1 if closed else bisect_right(ends, stop)
            trained[first:last] = [True] * (last - first)
        return Side(encoding.ids[:last] + ending, trained[:last] + [True] * len(ending), text[: spans[0].start])

    def _turns(self, messages: list[Message]) -> list[Message]:
        return self._escape(self.template.adapted(messages))

    def _find_terminator(self) -> list[int]:
        """The added token that closes a reply, or the several that close every reply together."""
        ids = list(takewhile(self.added.__contains__, self._closing()))
        closing = self.template.after_reply().strip()
        whole = ids[1:] and self._plain.encode(closing).ids == ids
        return ids if whole and self.template.after_earlier_reply().lstrip().startswith(closing) else ids[:1]

    def _closing(self) -> list[int]:
        """The tokens after a last reply, from the first that is not white space."""
        ids = self._plain.encode(self.template.after_reply().lstrip()).ids
        return list(dropwhile(lambda id: not self._plain.decode([id], False).strip(), ids))

    def _without_bos(self, text: str) -> str:
        return text.removeprefix(self.tokenizer.bos_token) if self._lead == [self.bos] else text

    def _without_end(self, text: str, ids: list[int] | None = None) -> str:
        spellings = [self.controls[id] for id in ids or self._closers]
        while found := [spelling for spelling in spellings if text.rstrip().endswith(spelling)]:
            text = text.rstrip().removesuffix(found[0])
        return text

    def _as_plain(self, text: str) -> str:
        return self._spelling.sub(rf"\g<0>{BREAK}", text)

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._as_plain(value) if self._as_text else value
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def _encode(self, text: str) -> Any:
        if BREAK in text and any(t[0] + BREAK + t[1:] in text for i, t in self._tags.items() if i not in self.controls):
            return self._breaking_tags.encode(text)
        return (self._breaking if BREAK in text else self._plain).encode(text)

    @cached_property
    def _breaking(self) -> Any:
        return self._backend(breaks=True)

    def _backend(self, breaks: bool) -> Any:
        backend = self.tokenizer.backend_tokenizer
        return _bare_copy(backend.from_str, backend.to_str(), frozenset(self.controls) if breaks else None)


@lru_cache(maxsize=4)  # it takes half a second, and policy, sampler and reward model often have the same tokenizer
def _bare_copy(parse: Any, serialised: str, controls: frozenset[int] | None) -> Any:
    """A copy of a tokenizer that adds, trims and pads nothing.

    Given `controls`, it deletes `BREAK` after it has looked for those tokens and before it splits words, so the
    text around a spelling gets the tokens it would have had anyway.
    """
    spec = json.loads(serialised) | {"post_processor": None, "truncation": None, "padding": None}
    if controls is not None:
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        for token in spec["added_tokens"]:
            token["normalized"] &= token["id"] not in controls
    return parse(json.dumps(spec))
