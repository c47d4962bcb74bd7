"""A chat template, found out by experiment: the forms that it takes, where it puts a reply, and what it leaves out."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from minirl.chat.messages import (
    REASONING,
    Message,
    is_prefill,
    map_calls,
    parsed_arguments,
    shared_length,
    turn,
    with_tool_calls,
)
from minirl.errors import InputError, first_line

MARK = "\ufdd1"  # a Unicode noncharacter, which is set aside for a program's internal use
PROBE = turn("assistant", MARK)  # stands in for a reply, to show where a template puts one
LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")
_OPEN_THOUGHT = re.compile(r"\s*<think>(?!.*</think>)", re.DOTALL)
_DENIALS = "false", "no", "off", "0"
_HELLO = turn("user", "Hello")

Options = dict[str, Any]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: list[Message], options: Options, *, asking: bool = False) -> str:
        """If `asking`, up to where the model goes on: in a new turn, or in a last one that is a prefill."""
        if not self.tokenizer.chat_template:
            raise InputError(
                "this is a conversation, but the model has no chat template. "
                "Set data.chat_template to a Jinja file, or to a model whose template to use"
            )
        if asking and is_prefill(messages) and _OPEN_THOUGHT.match(begun := messages[-1]["content"]):
            # Templates take a thought that has no end for the answer, and put an empty one before it.
            header = self._apply(self._formed(messages[:-1]), options, True)
            return re.sub(r"<think>\s*(</think>\s*)?\Z", "", header) + begun
        return self._apply(self._formed(messages), options, asking)

    def _formed(self, messages: list[Message]) -> list[Message]:
        """With the content in the form that this template reads."""
        if self._takes_parts:
            return _in_parts(messages)
        return [
            each | {"content": self._call_form[0]} if "tool_calls" in each and not each["content"] else each
            for each in messages
        ]

    def _apply(self, messages: list[Message], options: Options, asking: bool) -> str:
        ending = {"continue_final_message" if is_prefill(messages) else "add_generation_prompt": asking}
        try:
            source = _undated(self.tokenizer.get_chat_template(tools=options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **ending, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed: {first_line(error)}") from error

    def _attempt(self, messages: list[Message], *, parts: bool | None = None) -> str:
        """The text, or nothing if the template refuses."""
        try:
            return self._apply(
                _in_parts(messages) if (self._takes_parts if parts is None else parts) else messages, {}, False
            )
        except InputError:
            return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates of image-text models read only content that is a list of parts."""
        probe = [turn("user", MARK), PROBE]
        return self._attempt(probe, parts=True).count(MARK) > self._attempt(probe, parts=False).count(MARK)

    @cached_property
    def _call_form(self) -> tuple[str | None, bool]:
        """The content of a turn that only calls, and whether the arguments must be a JSON string.

        Most templates take empty text and an object, which they write themselves.
        """
        arguments = {"key": "Leith"}
        for content, as_json in product(("", None), (False, True)):
            function = {"name": "f", "arguments": json.dumps(arguments) if as_json else arguments}
            call = {"id": "123456789", "type": "function", "function": function}
            text = self._attempt([_HELLO, {"role": "assistant", "content": content, "tool_calls": [call]}])
            if json.dumps(arguments) in text if as_json else "Leith" in text and repr(arguments) not in text:
                return content, as_json
        return "", False

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """The names under which the template reads a turn's reasoning."""
        return [key for key in REASONING if MARK in self._attempt([_HELLO, turn("assistant", "Hello") | {key: MARK}])]

    def with_reasoning_renamed(self, message: Message) -> Message:
        """Return the turn with its reasoning under a name that the template reads, if it reads any."""
        held = [key for key in REASONING if isinstance(message.get(key), str) and message[key]]
        if not held or not self._reasoning_keys or {*held} & {*self._reasoning_keys}:
            return message
        return {self._reasoning_keys[0] if key == held[0] else key: value for key, value in message.items()}

    def adapted(self, messages: list[Message]) -> list[Message]:
        """With the arguments of tool calls in the form that this template takes, whichever they came in."""

        def adapt(function: dict[str, Any]) -> dict[str, Any]:
            arguments = function.get("arguments")
            if isinstance(arguments, str):
                arguments = parsed_arguments(arguments)
            if not isinstance(arguments, dict):
                return function
            return function | {
                "arguments": json.dumps(arguments, ensure_ascii=False) if self._call_form[1] else arguments
            }

        return [map_calls(with_tool_calls(message), adapt) for message in messages]

    def after_reply(self) -> str:
        """What follows a last reply."""
        if not self.tokenizer.chat_template:
            return ""
        text = self.render([_HELLO, PROBE], {})
        if MARK not in text:
            raise InputError("the chat template does not show the assistant's reply")
        return text.rpartition(MARK)[2]

    def after_earlier_reply(self) -> str:
        """What follows a reply that the user answers."""
        return self._attempt([_HELLO, PROBE, _HELLO]).rpartition(MARK)[2]

    @cached_property
    def header(self) -> str:
        """The generation prompt after a question."""
        with suppress(InputError):
            asking = self.render([_HELLO], {}, asking=True)
            return asking[shared_length(self.render([_HELLO], {}), asking) :]
        return ""

    def markup(self) -> str:
        """What surrounds the turns of a plain conversation, without what only its last reply gets."""
        openings = [turn("user", " "), turn("assistant", " ")], [turn("system", " ")]
        return "".join(self._attempt([*opening, turn("user", MARK)]).partition(MARK)[0] for opening in openings)

    def tool_markup(self) -> list[str]:
        """What looks like a token around a call and its result, but for tags that come in pairs, which may be text."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        result = {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": " "}
        with suppress(InputError):
            text = self.render(self.adapted([_HELLO, turn("assistant", "") | {"tool_calls": [call]}, result]), {})
            found = dict.fromkeys(LIKE_A_TOKEN.findall(text))
            tags = [re.sub(r"\A</?|[=>].*", "", each) for each in found]
            return [each for each, tag in zip(found, tags, strict=True) if f"</{tag}>" not in found]
        return []

    def takes_as_true(self, options: Options) -> list[str]:
        """The options that are meant to be false, such as "no", and act as true."""

        def text(name: str, value: Any) -> str:
            return self.render([_HELLO], options | {name: value}, asking=True)

        denials = [
            name for name, x in options.items() if name != "tools" and x is not False and str(x).lower() in _DENIALS
        ]
        return [name for name in denials if text(name, False) != text(name, options[name]) == text(name, True)]

    def omits(self, messages: list[Message], options: Options) -> list[str]:
        """What the template leaves out without complaint. Each piece gets a numbered mark, to be looked for."""
        pieces: list[str] = []

        def marked(text: Any, what: str) -> Any:
            if not isinstance(text, str) or not text.strip():
                return text
            pieces.append(what)
            return f"{text}{MARK}{len(pieces) - 1}{MARK}"

        def named(function: Any, what: str) -> Any:
            if not isinstance(function, dict) or "name" not in function:
                return function
            return function | {"name": marked(function["name"], what)}

        def message(each: Message, last: bool) -> Message:
            role, thinking = each["role"], "reasoning" if last else "an earlier turn's reasoning"
            thought, tag, said = (
                each["content"].rpartition("</think>") if role == "assistant" else ("", "", each["content"])
            )
            thought = marked(thought, thinking) if thought.replace("<think>", "").strip() else thought
            reply = "a reply's text" if "tool_calls" not in each else "the text beside a call"
            said = marked(said, reply if role == "assistant" else f"a {role} turn")
            each = each | {key: marked(each[key], thinking) for key in REASONING if key in each}
            return map_calls(each | {"content": thought + tag + said}, lambda function: named(function, "tool calls"))

        tools = [
            tool | {"function": named(tool["function"], "tools")}
            if isinstance(tool, dict) and "function" in tool
            else named(tool, "tools")
            for tool in options.get("tools") or ()
        ]
        conversation = [message(each, each is messages[-1]) for each in messages]
        text = self.render(conversation, options | ({"tools": tools} if tools else {}))
        shown = set(map(int, re.findall(rf"(?:{MARK}|\\ufdd1)(\d+)(?:{MARK}|\\ufdd1)", text)))
        source = _words(str(self.tokenizer.chat_template))
        unknown = [f"the option {name}" for name in options if name != "tools" and name not in source]
        return [*dict.fromkeys(what for number, what in enumerate(pieces) if number not in shown), *unknown]


def _in_parts(messages: list[Message]) -> list[Message]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


@lru_cache(maxsize=8)
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


@lru_cache(maxsize=8)
def _undated(template: str) -> str:
    """A template that prints today's date would change the data overnight, and the run could not be continued."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(datetime(2025, 1, 1).strftime(match[2])), template)


def add_tokens(tokenizer: Any, spellings: list[str]) -> list[int]:
    """Those that mark the template's turns are special, so that no text in the data can pass for one."""
    from transformers import AddedToken

    def spells(ids: list[int], text: str) -> bool:
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False) in (text, text.removeprefix(" "))

    template = Template(tokenizer)
    markup = template.markup() + "".join(template.tool_markup()) if spellings and tokenizer.chat_template else ""
    ids = []
    for spelling in spellings:
        if not spelling or spellings.count(spelling) > 1:
            raise InputError(f"model.add_tokens holds {f'{spelling!r} twice' if spelling else 'an empty string'}")
        if len(known := tokenizer.encode(spelling, add_special_tokens=False)) != 1 or not spells(known, spelling):
            tokenizer.add_tokens([AddedToken(spelling, special=spelling in markup, normalized=False)])
            known = [tokenizer.convert_tokens_to_ids(spelling)]
        if not spells(known, spelling):
            raise InputError(f"model.add_tokens: this tokenizer would decode a token {spelling!r} as other text")
        ids += known
    return ids
