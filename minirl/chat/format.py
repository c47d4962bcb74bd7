"""`ChatFormat`: between text or messages and the token ids of one tokenizer, in both directions.

Training rows, prompts, reward models' inputs and observations are all tokenised here, so a model is
trained on exactly what it is later prompted with.

A *control token* steers the model: it is a special token, or one that closes a turn. Where data
only spells one, as a text about `<|im_end|>` does, the spelling is *escaped* and stays plain text.
"""

import copy
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from minirl import files, images
from minirl.chat.messages import (
    Content,
    Message,
    closing_tag,
    is_prefill,
    is_reply,
    joined,
    open_thought,
    shared_length,
    turn,
)
from minirl.chat.spans import SpanFinder, spans_of
from minirl.chat.template import LIKE_A_TOKEN, MARK, Options, Template
from minirl.chat.tool_calls import ResponseTemplate, Schema, ToolSyntax
from minirl.errors import InputError

# Two Unicode noncharacters. Escaping puts them after a spelling's first character, so that the
# tokenizer does not recognise the token. They never reach the ids: see `_bare_copy`.
BREAK = "\ufdd0\ufdef"
_PLACEHOLDER = "Rendered"  # stands in for an observation


class Tokens(NamedTuple):
    """A tokenised row: the prompt that its replies share, and each reply with its loss mask."""

    prompt: list[int]
    completions: list[list[int]]
    trained: list[list[bool]]


class Side(NamedTuple):
    """A prompt and one reply, tokenised together."""

    ids: list[int]
    trained: list[bool]
    before: str  # the text before the reply


class ChatFormat:
    """How one model reads and writes. Make it once the tokenizer has its template and its tokens.

    `special_tokens` says what a control token's spelling in the data is: `text`, or that token if
    it is `tokens`. A model that reads images has a function to `load_processor`.
    """

    _template_class = Template

    def __init__(
        self, tokenizer: Any, special_tokens: str = "text", load_processor: Callable[[], Any] | None = None
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            name = tokenizer.name_or_path
            raise InputError(f"the tokenizer of {name} needs a tokenizer.json and an end token")
        self.tokenizer = tokenizer
        self.template = self._template_class(tokenizer, load_processor)
        self.eos: int = tokenizer.eos_token_id
        self.bos: int | None = tokenizer.bos_token_id
        self._escapes = special_tokens != "tokens"
        self._tool_syntax: ToolSyntax | None = None
        self._backend = _bare_backend(tokenizer)

        # What the tokenizer puts before any text by itself, which is BOS or nothing in most.
        bare = self._backend.encode("a").ids
        usual = tokenizer("a")["input_ids"]
        self._leading_ids: list[int] = usual[: usual.index(bare[0])] if bare else []

        added_tokens = tokenizer.added_tokens_decoder
        self.added = frozenset(added_tokens)
        self.terminator = self._find_terminator()  # the ids that close a reply in a chat
        self.end_ids: list[int] = list(dict.fromkeys([self.eos, *self.terminator[-1:]]))
        self._closers = [self.eos, *self.terminator]
        self.controls: dict[int, str] = {}  # the control tokens' spellings
        for id, token in added_tokens.items():
            if token.special or id in self._closers:
                self.controls[id] = token.content

        # A terminator of several tokens is matched as one.
        terminator = "".join(self.controls[id] for id in self.terminator or [self.eos])
        longest_first = sorted(self.controls.values(), key=len, reverse=True)
        self._control_pattern = re.compile(_any_of([terminator, *longest_first]))
        self._spelling_start = _start_of_any(longest_first)

    def with_special_tokens(self, mode: str) -> "ChatFormat":
        """Return a cheap copy with another setting of `special_tokens`."""
        other = copy.copy(self)
        other._escapes = mode != "tokens"
        return other

    @property
    def reads_images(self) -> bool:
        return self.template.load_processor is not None

    @property
    def processor(self) -> Any:
        """The model's `vision.processor.Processor`. It is an error to ask a model of text for one."""
        return self.template.processor

    @property
    def digest(self) -> str:
        """A hash of everything in the tokenizer that decides the ids, its template aside."""
        return files.digest(f"{self._backend.to_str()}{self._leading_ids}{self.controls}".encode())

    @cached_property
    def longest_token(self) -> int:
        """The number of characters in the longest token."""
        return max(len(token) for token in self.tokenizer.get_vocab())

    # How a reply ends

    @cached_property
    def ending(self) -> list[int]:
        """A chat's end token and what follows it. A reward model is read at the last of these."""
        if not self.terminator:
            return []
        return self._ids_after_reply()[len(self.terminator) - 1 :]

    def stop_ids(self, *configs: Any) -> list[int]:
        """Return `end_ids` and the end tokens of a model's configs, sorted. A config may be None."""
        ids = set(self.end_ids)
        for config in configs:
            if hasattr(config, "get_text_config"):
                config = config.get_text_config()
            named = getattr(config, "eos_token_id", None)
            if isinstance(named, list | tuple):
                ids.update(named)
            elif named is not None:
                ids.add(named)
        return sorted(ids)

    def _find_terminator(self) -> list[int]:
        """Return the added token that closes a reply, or the several that close every reply."""
        ids = list(takewhile(lambda id: id in self.added, self._ids_after_reply()))
        closing = self.template.after_reply().strip()
        several = len(ids) > 1 and self._backend.encode(closing).ids == ids
        if several and self.template.after_earlier_reply().lstrip().startswith(closing):
            return ids
        return ids[:1]

    def _ids_after_reply(self) -> list[int]:
        """Return the ids after a last reply, from the first that is not white space."""

        def is_space(id: int) -> bool:
            return not self._backend.decode([id], skip_special_tokens=False).strip()

        ids = self._backend.encode(self.template.after_reply().lstrip()).ids
        return list(dropwhile(is_space, ids))

    # Prompts and training rows

    def prompt(self, content: Content, tools: Any = None, **options: Any) -> list[int]:
        """Return the ids to generate from."""
        if isinstance(content, str):
            ids = self._leading_ids + self._encode(self._escape(self._without_bos(content))).ids
        else:
            options = self._escape(options | {"tools": tools})
            ids = self._encode(self.template.render(self._turns(content), options, asking=True)).ids
            ids = self._with_images(ids, content)
        return ids or self._empty_prompt()

    def supervised(self, prompt: Content, replies: list[Any], options: Options) -> Tokens:
        """Return the ids and the loss masks of a prompt with one or two replies.

        Tokens can merge across the end of the prompt. So each reply is tokenised together with it,
        and the prompt keeps the tokens on which all sides agree.
        """
        if isinstance(prompt, str):
            sides = [self._text_side(prompt, reply) for reply in replies]
        else:
            sides = [self._chat_side(prompt, reply, self._escape(options)) for reply in replies]
        starts = [side.trained.index(True) for side in sides]
        end = min(shared_length(sides[0].ids, sides[-1].ids), *starts)
        have_one_prompt = sides[0].before == sides[-1].before and not images.image_tokens(sides[0].ids[end : starts[0]])
        if have_one_prompt:
            # Text that merged into one side's first token counts there, so it must count on both.
            for side, start in zip(sides, starts, strict=True):
                side.trained[end:start] = [True] * (start - end)
        return Tokens(
            prompt=sides[0].ids[:end] or self._empty_prompt(),
            completions=[side.ids[end:] for side in sides],
            trained=[side.trained[end:] for side in sides],
        )

    def sequence(self, prompt: Content, completion: str, tools: Any = None) -> tuple[list[int], list[int]]:
        """Return the ids of a prompt, and those of a sampled completion with one terminator.

        The completion is escaped whatever `special_tokens` says.
        """
        if not self._escapes:
            completion = _break_at(self._spelling_start, completion)
        reply = completion if isinstance(prompt, str) else [turn("assistant", completion)]
        tokens = self.supervised(prompt, [reply], {"tools": tools})
        return tokens.prompt, tokens.completions[0]

    def document(self, text: str) -> Tokens:
        """Return running text as in pretraining: after BOS only if the tokenizer adds one."""
        ids = self._text_side("", text).ids
        if len(ids) == 1:
            ids = self._empty_prompt() + ids
        return Tokens(ids[:1], [ids[1:]], [[True] * (len(ids) - 1)])

    def token_starts(self, text: str) -> list[int]:
        """Return the places at which a text can be cut without splitting a token."""
        return sorted({start for start, _ in self._backend.encode(text).offsets} | {0})

    def _empty_prompt(self) -> list[int]:
        """Return the ids of a prompt without text: a model needs one token to predict from."""
        return [self.eos if self.bos is None else self.bos]

    def _text_side(self, prompt: str, reply: str) -> Side:
        """Return plain text, whose reply is trained and ends in one end token."""
        end_id = self.eos
        if not self._escapes:  # text that has its markup may end in the template's terminator
            spelt = [id for id in self.end_ids if reply.rstrip().endswith(self.controls[id])]
            end_id = spelt[0] if spelt else self.eos
        text = self._without_bos(prompt + self._without_end(reply, [end_id]))

        # The two are escaped as one, since a spelling may straddle the boundary.
        boundary = len(self._without_bos(prompt))
        if self._escapes:
            breaks = sum(match.start() < boundary for match in self._spelling_start.finditer(text))
            boundary += breaks * len(BREAK)
        encoding = self._encode(self._escape(text))

        ids = [*self._leading_ids, *encoding.ids, end_id]
        in_prompt = bisect_right(encoding.offsets, boundary, key=lambda offsets: offsets[1])
        start = len(self._leading_ids) + in_prompt
        return Side(ids, [False] * start + [True] * (len(ids) - start), before="")

    def _chat_side(self, prompt: list[Message], reply: list[Message], options: Options) -> Side:
        """Return a conversation up to its last trained turn. Only `reply` has trained turns."""
        reply = [self._without_terminator(message) for message in reply]
        messages = joined(prompt, reply)
        reply_indices = range(len(messages) - len(reply), len(messages))
        wanted = [index for index in reply_indices if is_reply(messages[index])]
        turns = self._turns(messages[: wanted[-1] + 1])
        finder = SpanFinder(self.template, turns, options, self._control_pattern)
        spans = spans_of(finder, wanted)

        if is_prefill(prompt) and wanted[0] < len(prompt):
            # The prefill is context, so training starts inside its turn.
            marked = joined(prompt, [reply[0] | {"content": MARK + reply[0]["content"]}])[-1]
            prefill_end = finder.mark_position(wanted[0], self._turns([marked])[0])
            spans[0] = spans[0]._replace(start=max(spans[0].start, prefill_end))

        text = finder.text
        ending = []
        if not spans[-1].closed:
            # The template ends turns with ordinary text or nothing, which would not stop sampling.
            text = text[: spans[-1].stop]
            ending = [self.eos]

        encoding = self._encode(text)
        token_ends = [end for _, end in encoding.offsets]
        trained = [False] * len(token_ends)
        for span in spans:
            first = bisect_right(token_ends, span.start)
            stop = bisect_right(token_ends, span.stop)
            if span.closed:  # with the closer, even if its token takes in the space after it
                stop = bisect_left(token_ends, span.stop) + 1
            trained[first:stop] = [True] * (stop - first)
        return Side(
            ids=self._with_images(encoding.ids[:stop], turns) + ending,
            trained=trained[:stop] + [True] * len(ending),
            before=finder.text[: spans[0].start],
        )

    def _with_images(self, ids: list[int], messages: list[Message]) -> list[int]:
        """Return a conversation's ids, in which each image's first token names its picture."""
        shown = images.pictures_of(messages)
        return self.template.processor.marked(ids, shown) if shown else ids

    def _turns(self, messages: list[Message]) -> list[Message]:
        """Return the messages ready for the template."""
        return self._escape(self.template.adapted(messages))

    def _without_bos(self, text: str) -> str:
        """Return `text` without a BOS that the tokenizer would add a second time."""
        if self._leading_ids == [self.bos]:
            return text.removeprefix(self.tokenizer.bos_token)
        return text

    def _without_terminator(self, message: Message) -> Message:
        """Return a reply without a terminator that the template would add a second time."""
        if is_reply(message):
            return message | {"content": self._without_end(message["content"])}
        return message

    def _without_end(self, text: str, ids: list[int] | None = None) -> str:
        """Return `text` without the spellings of `ids`, or of any end token, at its end."""
        spellings = [self.controls[id] for id in ids or self._closers]
        while True:
            stripped = text.rstrip()
            found = [spelling for spelling in spellings if stripped.endswith(spelling)]
            if not found:
                return text
            text = stripped.removesuffix(found[0])

    # Sampled turns

    def decode(self, ids: list[int], end_ids: Collection[int], context: Sequence[int] = ()) -> str:
        """Return the text of a sampled turn, without its terminator.

        For plain text, give the prompt as `context`: some tokenizers drop a text's first space.
        """

        def text_of(ids: list[int]) -> str:
            return self.tokenizer.decode(
                ids,
                skip_special_tokens=False,
                clean_up_tokenization_spaces=False,
            )

        if ids and ids[-1] in end_ids:
            length = len(self.terminator)
            ids = ids[:-length] if ids[-length:] == self.terminator else ids[:-1]
        context = list(context[-4:])
        before = text_of(context)
        whole = text_of(context + ids)
        return whole.removeprefix(before) if whole.startswith(before) else text_of(ids)

    def ends_in_thought(self, text: str, context: Sequence[int], prefill: str | None = None) -> bool:
        """Return whether a sampled turn ends inside its reasoning.

        The reasoning may have been opened for it: by the `prefill` that it continues, or by the
        generation prompt at the end of `context`, the ids before the turn.
        """
        if prefill is not None:
            return bool(open_thought(prefill + text))
        return bool(open_thought(self.opened_thought(context) + text))

    def opened_thought(self, context: Sequence[int]) -> str:
        """Return the tag of reasoning with which a generation prompt ends, or "" if it has none."""
        before = self.tokenizer.decode(list(context[-16:])).rstrip()
        tag = open_thought(before)
        return tag if before.endswith(tag) else ""

    def tool_stop_ids(self, options: Options) -> list[int]:
        """Return the ids at which a tool call ends, and refuse a model whose calls cannot be read.

        The syntax of calls is found once, under the template options of the first use.
        """
        return self._find_tool_syntax(options).stop_ids

    def parse(self, ids: list[int], text: str, context: list[int], tools: list[Schema]) -> Message:
        """Return a sampled turn as a message with its tool calls, or raise `MalformedCall`.

        `text` is what `decode` gives for `ids`, and `context` has the ids before them.
        """
        return self._find_tool_syntax({}).parse(ids, text, context, tools)

    def response_template(self, options: Options) -> ResponseTemplate:
        """Return how `parse` reads a turn, as a tokenizer's `response_template`."""
        # transformers reads from the last such anchor in the prompt, so an open thought must follow it.
        header = re.sub(r"\s*<think>.*", "", self.template.header, flags=re.DOTALL).strip()
        return self._find_tool_syntax(options).standalone(header, self.end_ids)

    def call_opening(self, name: str | None, options: Options) -> list[int]:
        """Return the ids with which a reply begins that calls this tool, or with None any tool."""
        any_call, _ = self.call_text(_PLACEHOLDER, {}, options)
        before, _, after = any_call.partition(_PLACEHOLDER)
        thought = self.opened_thought(self.prompt([turn("user", "Hello")], **options))
        if thought and closing_tag(thought) not in before:
            before = closing_tag(thought) + before
        start = len(before)
        encoding = self._encode(before + self.escape_observation(name or _PLACEHOLDER) + after)
        token_ends = [end for _, end in encoding.offsets]
        if name is None:
            return encoding.ids[: bisect_right(token_ends, start)]
        # With the token after the name, or the model could make another name of it.
        return encoding.ids[: bisect_right(token_ends, start + len(name)) + 1]

    def _find_tool_syntax(self, options: Options) -> ToolSyntax:
        if self._tool_syntax is None:
            self._tool_syntax = ToolSyntax(self.tokenizer, self.call_text, options)
        return self._tool_syntax

    # Observations

    def observation(self, last: int, end_ids: Collection[int], messages: list[Message], options: Options) -> list[int]:
        """Return the ids between a sampled turn, which ends in `last`, and the model's next turn.

        They close the turn unless it is closed, and give the `messages`, of which a tool's needs
        its `name`. They are cut out of a made-up conversation. Rendering the real one again would
        change what was sampled, and many templates rewrite a turn once another follows it.
        """
        placeholders = [message | {"content": _PLACEHOLDER} for message in messages]
        before, reply, closer = self._split_at_reply(_exchange(placeholders), options)
        exchange = _exchange(
            [message | {"content": self.escape_observation(message["content"])} for message in messages]
        )
        text = self.template.render(self._turns(exchange), self._escape(options), asking=True)
        if not text.startswith(before + reply + closer):
            raise InputError("the chat template rewrites a turn according to what the next one says")

        start = len(before + reply)
        if self._has_ended(last, end_ids, closer):
            start += len(closer)
        backend = self._backend_escaping_tags if BREAK in text else self._backend
        encoding = backend.encode(text)
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        ids = [id for id, (_, stop) in tokens if stop > start]
        return self._with_images(ids, messages)

    def escape_observation(self, observation: str) -> str:
        """Return an observation escaped, so that none of it is read as a control token or tag."""
        return _break_at(self._observation_spelling_start, observation)

    def call_text(
        self, name: str, arguments: dict[str, Any], options: Options, count: int = 1
    ) -> tuple[str, list[int]]:
        """Return `count` calls as the model is to write them, and the id that ends them, if any."""
        exchange = _exchange([turn("tool", _PLACEHOLDER) | {"name": name}] * count, arguments)
        _, reply, closer = self._split_at_reply(exchange, options)
        return reply, self._backend.encode(closer).ids[-1:]

    def _has_ended(self, last: int, end_ids: Collection[int], closer: str) -> bool:
        """Return whether the sampled token `last` takes the place of the template's `closer`.

        Any end token stands for the usual terminator. A closer that also opens the next turn, as in
        GLM, is needed unless it was itself sampled.
        """
        spelling = self.controls.get(last) or self._tags.get(last)
        if spelling and closer.endswith(spelling):
            return True
        if last not in end_ids or not self.terminator:
            return False
        return self.template.after_earlier_reply().lstrip().startswith(closer)

    def _split_at_reply(self, exchange: list[Message], options: Options) -> tuple[str, str, str]:
        """Return the text before an exchange's reply, the reply, and its closing token or ""."""
        turns = self._turns(exchange)
        finder = SpanFinder(self.template, turns, self._escape(options), self._control_pattern)
        start, stop, closed = next(iter(finder.spans(1)))
        if finder.text[stop:].count(_PLACEHOLDER) < len(exchange[2:]):
            roles = " and a ".join(message["role"] for message in exchange[2:])
            raise InputError(f"the chat template does not show a {roles} turn after the assistant's")
        # The span can start inside a tag, since `<tool_call>` begins as `<think>` does.
        half_a_tag = re.search(r"<[^<>\s]{0,40}\Z", finder.text[:start])
        if half_a_tag:
            start = half_a_tag.start()
        reply = finder.text[start:stop]
        closer = self._control_pattern.findall(reply)[-1] if closed else ""
        return finder.text[:start], reply.removesuffix(closer), closer

    # What the template does with the data

    def with_reasoning_renamed(self, message: Message) -> Message:
        """Return the turn with its reasoning under a key that the template reads, if it has one."""
        return self.template.with_reasoning_renamed(message)

    def omits(self, messages: list[Message], options: Options) -> list[str]:
        """Return what the template silently leaves out of a conversation."""
        return self.template.omits(self._turns(messages), self._escape(options))

    def options_taken_as_true(self, options: Options) -> list[str]:
        """Return the options that are meant to be false, such as "no", and act as true."""
        return self.template.options_taken_as_true(options)

    def between_turns(self, roles: Sequence[str], options: Options, system: str | None = None) -> list[str] | None:
        """Return the texts around turns with these roles, or None if the template cannot show them.

        The `system` prompt opens a conversation that has none, as part of the first text.
        """
        opening = [turn("system", system)] if system and roles[0] != "system" else []
        return self.template.between_turns(roles, options, opening)

    def missing_tokens(self, *, whole_template: bool, calls: bool) -> list[str]:
        """Return what looks like a token in the template's text, and is none in the vocabulary.

        A model's own template may mark turns with plain text, as the model has learned them. So
        only the end of a reply counts, unless `whole_template`. `calls` adds the markup of tools.
        """
        markup = self.template.after_reply()
        if whole_template:
            markup += self.template.markup(calls=calls)
        for known in sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True):
            if known.strip():
                markup = markup.replace(known, " ")
        spellings = dict.fromkeys(LIKE_A_TOKEN.findall(markup))
        return [spelling for spelling in spellings if len(self.tokenizer.tokenize(spelling)) > 1]

    def spells_special(self, content: Content) -> bool:
        """Return whether a spelling is escaped, apart from a text's own BOS and terminator."""
        if not self._escapes:
            return False
        texts = [self._without_end(self._without_bos(text)) for text in _texts(content)]
        return any(self._spelling_start.search(text) for text in texts)

    def is_rendered(self, content: Content) -> bool:
        """Return whether a text has been through a chat template already.

        Such a text opens with a control token, and has more of them.
        """
        inner = [each for id, each in self.controls.items() if id not in (self.bos, self.eos)]
        for text in _texts(content):
            text = text.lstrip()
            if self._spelling_start.match(text) and any(each in text[1:] for each in inner):
                return True
        return False

    # Escaping and encoding

    def _escape(self, value: Any) -> Any:
        """Return a copy of a string, list or dict with every spelling escaped, if they are text."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, str) and self._escapes:
            return _break_at(self._spelling_start, value)
        return value

    def _encode(self, text: str) -> Any:
        """Return the ids and offsets of a text that may be escaped, with nothing added to them."""
        if BREAK not in text:
            return self._backend.encode(text)
        # Data keeps its tags, so an escaped tag is from `as_text`.
        if any(tag[0] + BREAK + tag[1:] in text for tag in self._tags.values()):
            return self._backend_escaping_tags.encode(text)
        return self._backend_escaping_controls.encode(text)

    @cached_property
    def _tags(self) -> dict[int, str]:
        """The spellings of the added tokens that the template uses, and that are no control tokens.

        Qwen's `</tool_response>` is not marked special, and still steers the model. Data may use
        such a tag, as it does `<think>`, but an observation must not.
        """
        source = str(self.tokenizer.chat_template).replace("/", "")
        tags = {}
        for id, token in self.tokenizer.added_tokens_decoder.items():
            is_tag = id not in self.controls and LIKE_A_TOKEN.fullmatch(token.content)
            if is_tag and token.content.replace("/", "") in source:
                tags[id] = token.content
        return tags

    @cached_property
    def _observation_spelling_start(self) -> re.Pattern:
        return _start_of_any([*self.controls.values(), *self._tags.values()])

    @cached_property
    def _backend_escaping_controls(self) -> Any:
        return _bare_backend(self.tokenizer, escaped=frozenset(self.controls))

    @cached_property
    def _backend_escaping_tags(self) -> Any:
        return _bare_backend(self.tokenizer, escaped=frozenset(self.controls | self._tags))


def _texts(content: Content) -> list[str]:
    return [content] if isinstance(content, str) else [message["content"] for message in content]


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(re.escape(spelling) for spelling in spellings)


def _start_of_any(spellings: Iterable[str]) -> re.Pattern:
    """Return a pattern for the first character of any spelling, even where spellings overlap."""
    return re.compile(f"(?={_any_of(spellings)}).")


def _break_at(pattern: re.Pattern, text: str) -> str:
    return pattern.sub(rf"\g<0>{BREAK}", text)


def _bare_backend(tokenizer: Any, escaped: frozenset[int] | None = None) -> Any:
    backend = tokenizer.backend_tokenizer
    return _bare_copy(backend.from_str, backend.to_str(), escaped)


# A copy takes half a second, and the policy and a reward model often have the same tokenizer.
@lru_cache(maxsize=4)
def _bare_copy(from_str: Any, serialised: str, escaped: frozenset[int] | None) -> Any:
    """Return a copy of a `tokenizers` backend that adds, trims and pads nothing.

    Given the `escaped` ids, it deletes `BREAK` after it has looked for those tokens and before it
    splits words. So the text around a spelling gets the tokens that it would have had anyway.
    """
    spec = json.loads(serialised) | {"post_processor": None, "truncation": None, "padding": None}
    if escaped is not None:
        normalizers = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
        if spec["normalizer"]:
            normalizers.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in spec["added_tokens"]:
            if token["id"] in escaped:
                token["normalized"] = False  # so it is looked for before the normalizer runs
    return from_str(json.dumps(spec))


def _exchange(following: list[Message], arguments: Any = None) -> list[Message]:
    """Return a made-up question and reply before these turns. The reply calls the tools among them."""
    calls = []
    turns = []
    for number, message in enumerate(following):
        if message["role"] == "tool":
            call_id = f"call{number:05}"  # Mistral's templates want nine letters and digits
            function = {"name": message.get("name", "unknown"), "arguments": arguments or {}}
            calls.append({"id": call_id, "type": "function", "function": function})
            message = message | {"name": function["name"], "tool_call_id": call_id}
        turns.append(message)
    reply = turn("assistant", "") | {"tool_calls": calls} if calls else turn("assistant", "Hello")
    return [turn("user", "Hello"), reply, *turns]
