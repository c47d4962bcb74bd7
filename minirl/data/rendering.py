"""Text and conversations as tokens, and which of those tokens are a reply."""

import json
import re
from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from minirl.core import files
from minirl.core.errors import InputError
from minirl.core.example import Content, Message
from minirl.data.long_spans import spans_of
from minirl.data.spans import SpanFinder
from minirl.data.template import MARK, Template
from minirl.data.turns import is_prefill, is_reply, shared_length, turn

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


class Renderer:
    """Tokenises as the model will see it."""

    _template_class = Template

    def __init__(self, tokenizer: Any, special_tokens: str = "text") -> None:
        """`special_tokens` says what their spelling in the data is: `text`, or those `tokens`."""
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise InputError(f"the tokenizer of {tokenizer.name_or_path} needs a tokenizer.json and an end token")
        self.tokenizer, self.template = tokenizer, self._template_class(tokenizer)
        self._as_text = special_tokens != "tokens"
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
        tokens = self.tokens(prompt, [reply], {"tools": tools})
        return tokens.prompt, tokens.completions[0]

    def tokens(self, prompt: Content, replies: list[Any], options: dict[str, Any]) -> Tokens:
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


def joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """The whole conversation, in which a prefill and the reply's first turn are one turn."""
    if not (is_prefill(prompt) and reply):
        return prompt + reply
    start = {key: value for key, value in prompt[-1].items() if key != "prefix"}
    return [*prompt[:-1], start | reply[0] | {"content": start["content"] + reply[0]["content"]}, *reply[1:]]
