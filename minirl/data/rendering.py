"""Text and conversations as tokens, and which of those tokens are a reply."""

import json
import re
from bisect import bisect_right
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import dropwhile
from typing import Any, NamedTuple

from minirl.core import files
from minirl.core.errors import InputError, first_line
from minirl.core.example import Content, Message
from minirl.data.turns import shared_length, turn

# Both are Unicode noncharacters, which are set aside for a program's internal use.
_BREAK = "\ufdd0\ufdef"  # put inside a special token's spelling, so that the tokenizer does not recognise it
_PROBE = turn("assistant", "\ufdd1")  # stands in for a reply, to show where a template puts one


class Tokens(NamedTuple):
    prompt: list[int]
    completions: list[list[int]]
    trained: list[list[bool]]


class _Side(NamedTuple):
    """A prompt and one reply, tokenised together."""

    ids: list[int]
    trained: list[bool]
    before: str  # the text before the reply


class Renderer:
    """Tokenises as the model will see it. Only the template makes special tokens: their spelling in data is text."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise InputError(f"the tokenizer of {tokenizer.name_or_path} needs a tokenizer.json and an end token")
        self.tokenizer = tokenizer
        self.eos: int = tokenizer.eos_token_id
        self.bos: int | None = tokenizer.bos_token_id
        self._plain = self._backend(breaks=False)
        bare, dressed = self._plain.encode("a").ids, tokenizer("a")["input_ids"]
        self._lead: list[int] = dressed[: dressed.index(bare[0])] if bare else []

        added = tokenizer.added_tokens_decoder
        self.end_ids: list[int] = list(dict.fromkeys([self.eos, *(id for id in self._closing()[:1] if id in added)]))
        self._controls = {id: token.content for id, token in added.items() if token.special or id in self.end_ids}
        spellings = "|".join(map(re.escape, self._controls.values()))
        self._spelling = re.compile(f"(?={spellings}).")

    @property
    def digest(self) -> str:
        """Changes with anything in the tokenizer, its template aside, that decides the ids."""
        return files.digest(f"{self._plain.to_str()}{self._lead}{self._controls}".encode())

    @cached_property
    def ending(self) -> list[int]:
        """A chat's terminator and what the template puts after it. A reward model is read at the last of these."""
        closing = self._closing()
        return closing if closing and closing[0] in self._controls else []

    def prompt(self, content: Content, tools: Any = None, **options: Any) -> list[int]:
        """The ids to generate from."""
        if isinstance(content, str):
            ids = self._lead + self._encode(self._escape(self._without_bos(content))).ids
        else:
            ids = self._encode(self._render(self._escape(content), True, self._escape(options | {"tools": tools}))).ids
        return ids or self._start()

    def sequence(self, prompt: Content, completion: str, tools: Any = None) -> tuple[list[int], list[int]]:
        """The ids of a prompt, and of a completion with one terminator."""
        reply = completion if isinstance(prompt, str) else [turn("assistant", completion)]
        tokens = self.tokens(prompt, [reply], {"tools": tools})
        return tokens.prompt, tokens.completions[0]

    def tokens(self, prompt: Content, replies: list[Any], options: dict[str, Any]) -> Tokens:
        """Each reply is tokenised with the prompt, which keeps the tokens that all agree on."""
        if isinstance(prompt, str):
            sides = [self._text_side(prompt, reply) for reply in replies]
        else:
            prompt, options = self._escape(prompt), self._escape(options)
            sides = [self._chat_side(prompt, reply, options) for reply in replies]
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

    def spells_special(self, content: Content) -> bool:
        """Whether a special token is spelt out, other than as the text's own start or terminator."""
        texts = [content] if isinstance(content, str) else [message["content"] for message in content]
        return any(self._spelling.search(self._without_end(self._without_bos(text))) for text in texts)

    def omits(self, messages: list[Message], options: dict[str, Any]) -> list[str]:
        """What the chat template leaves out of a conversation without complaint."""
        lost = []
        messages, options = self._escape(messages), self._escape(options)
        text = self._render(messages, False, options)
        if options.get("tools") and text == self._render(messages, False, options | {"tools": None}):
            lost.append("tools")
        no_calls = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
        if no_calls != messages and text == self._render(no_calls, False, options):
            lost.append("tool calls")
        for index, message in enumerate(messages):
            if message["role"] != "assistant" and message["content"].strip() not in text:
                blank = [*messages[:index], message | {"content": ""}, *messages[index + 1 :]]
                if text == self._render(blank, False, options):  # or else it is there in another spelling
                    lost.append(f"a {message['role']} turn")
        reasoning, tag, _ = messages[-1]["content"].partition("</think>")
        if tag and reasoning.replace("<think>", "").strip() not in text:
            lost.append("reasoning")
        return lost

    def _start(self) -> list[int]:
        return [self.eos if self.bos is None else self.bos]

    def _text_side(self, prompt: str, reply: str) -> _Side:
        text = self._without_bos(prompt + self._without_end(reply, [self.eos]))
        # Escaped as one, since a spelling may straddle the boundary.
        boundary = len(self._without_bos(prompt))
        boundary += len(_BREAK) * sum(match.start() < boundary for match in self._spelling.finditer(text))
        encoding = self._encode(self._escape(text))
        start = len(self._lead) + bisect_right(encoding.offsets, boundary, key=lambda span: span[1])
        ids = [*self._lead, *encoding.ids, self.eos]
        return _Side(ids, [False] * start + [True] * (len(ids) - start), "")

    def _chat_side(self, prompt: list[Message], reply: list[Message], options: dict[str, Any]) -> _Side:
        reply = [each | {"content": self._without_end(each["content"])} if is_reply(each) else each for each in reply]
        messages = prompt + self._escape(reply)
        wanted = [index for index in range(len(prompt), len(messages)) if is_reply(messages[index])]
        messages = messages[: wanted[-1] + 1]
        text = self._render(messages, False, options)
        spans = [self._span(messages, index, text, options) for index in wanted]
        encoding = self._encode(text)
        ids, ends = encoding.ids, [end for _, end in encoding.offsets]
        trained = [False] * len(ids)
        for start, stop in spans:
            first, last = bisect_right(ends, start), bisect_right(ends, stop)
            closer = last
            while closer < len(ids) and ids[closer] not in self._controls and not text[stop : ends[closer]].strip():
                closer += 1
            closed = closer < len(ids) and ids[closer] in self._controls
            last = closer + 1 if closed else last
            trained[first:last] = [True] * (last - first)
        before = text[: spans[0][0]]
        if closed:
            return _Side(ids[:last], trained[:last], before)
        # The template ends turns with ordinary text or with nothing, which would never stop generation.
        ids = self._encode(text[:stop]).ids
        trained = [*trained[:first], *[True] * (len(ids) + 1 - first)]
        return _Side([*ids, self.eos], trained, before)

    def _span(self, messages: list[Message], index: int, text: str, options: dict[str, Any]) -> tuple[int, int]:
        """Where in `text` an assistant turn lies, up to its terminator.

        A template may render a turn differently once others follow, so the lengths of shorter conversations say
        nothing. Replacing the one turn and seeing what changes works for any template.
        """
        probe = self._render([*messages[:index], _PROBE, *messages[index + 1 :]], False, options)
        start = shared_length(text, probe)
        if index and text.startswith(asking := self._render(messages[:index], True, options)):
            start = min(start, len(asking))  # the model writes all that follows the generation prompt
        after = probe.rpartition(_PROBE["content"])[2]
        return start, max(start, len(text) - shared_length(text[::-1], after[::-1]))

    def _closing(self) -> list[int]:
        """The tokens after a last reply, from the first that is not white space."""
        if not self.tokenizer.chat_template:
            return []
        text = self._render([turn("user", "Hello"), _PROBE], False, {})
        if _PROBE["content"] not in text:
            raise InputError("the chat template does not show the assistant's reply")
        after = text.rpartition(_PROBE["content"])[2].lstrip()
        return list(dropwhile(lambda id: not self._plain.decode([id], False).strip(), self._plain.encode(after).ids))

    def _render(self, messages: list[Message], asking: bool, options: dict[str, Any]) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                "this is a conversation, but the model has no chat template. "
                "Set data.chat_template to a Jinja file, or to a model whose template to use"
            )
        try:
            template = _undated(self.tokenizer.get_chat_template(tools=options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=asking, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed: {first_line(error)}") from error

    def _without_bos(self, text: str) -> str:
        return text.removeprefix(self.tokenizer.bos_token) if self._lead == [self.bos] else text

    def _without_end(self, text: str, ids: list[int] | None = None) -> str:
        spellings = [self._controls[id] for id in ids or self.end_ids]
        while found := [spelling for spelling in spellings if text.rstrip().endswith(spelling)]:
            text = text.rstrip().removesuffix(found[0])
        return text

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelling.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def _encode(self, text: str) -> Any:
        return (self._breaking if _BREAK in text else self._plain).encode(text)

    @cached_property
    def _breaking(self) -> Any:
        return self._backend(breaks=True)

    def _backend(self, breaks: bool) -> Any:
        backend = self.tokenizer.backend_tokenizer
        return _bare_copy(backend.from_str, backend.to_str(), frozenset(self._controls) if breaks else None)


@lru_cache(maxsize=4)  # it takes half a second, and policy, sampler and reward model often have the same tokenizer
def _bare_copy(parse: Any, serialised: str, controls: frozenset[int] | None) -> Any:
    """A copy of a tokenizer that adds, trims and pads nothing.

    Given `controls`, it deletes `_BREAK` after it has looked for those tokens and before it splits words, so the
    text around a spelling gets the tokens it would have had anyway.
    """
    spec = json.loads(serialised) | {"post_processor": None, "truncation": None, "padding": None}
    if controls is not None:
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        for token in spec["added_tokens"]:
            token["normalized"] &= token["id"] not in controls
    return parse(json.dumps(spec))


@lru_cache(maxsize=8)
def _undated(template: str) -> str:
    """A template that prints today's date would change the data overnight, and the run could not be continued."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(datetime(2025, 1, 1).strftime(match[2])), template)


def is_reply(message: Message) -> bool:
    """Whether a turn is one to train on. OpenAI's format excludes a turn with `weight: 0`."""
    return message["role"] == "assistant" and message.get("weight") != 0
