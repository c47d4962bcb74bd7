"""A tokenizer's chat template, and what experiments show about it.

A template is an arbitrary Jinja program, so its source is never parsed. To learn which forms of a
message it takes, where it puts a reply and what it leaves out, it is given a short conversation
with marks in it, and the marks are looked for in the text.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from minirl import images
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

Options = dict[str, Any]  # a template's variables, among them `tools`

MARK = "\ufdd1"  # a Unicode noncharacter, which is set aside for a program's internal use
MARK_PATTERN = rf"(?:{MARK}|\\ufdd1)"  # a template that writes JSON may escape the mark
PROBE = turn("assistant", MARK)  # stands in for a reply, to show where a template puts one
LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")

_HELLO = turn("user", "Hello")
_CALL_ID = "123456789"  # Mistral's templates want nine letters and digits
_WORD_MARK = "Mark{}Here"  # plain letters, which no template escapes or trims
_OPEN_THOUGHT = re.compile(r"\s*<think>(?!.*</think>)", re.DOTALL)
_WORDS_FOR_FALSE = ("false", "no", "off", "0")


class _CallForm(NamedTuple):
    """The form in which a template takes a turn with tool calls."""

    empty_content: str | None  # the content of a turn that only calls
    json_arguments: bool  # the arguments must be a JSON string, and not an object


class Template:
    """Renders conversations as text. It is a part of `ChatFormat`, which turns that into ids."""

    def __init__(self, tokenizer: Any, load_processor: Callable[[], Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.load_processor = load_processor

    @cached_property
    def processor(self) -> Any:
        """The model's `vision.processor.Processor`, which is loaded when the first image comes."""
        if self.load_processor is None:
            raise InputError(f"there is an image, and {self.tokenizer.name_or_path} reads text alone")
        return self.load_processor()

    # Rendering

    def render(self, messages: list[Message], options: Options, *, asking: bool = False) -> str:
        """Return the text of a conversation.

        If `asking`, the text ends where the model is to go on: after the generation prompt, or
        inside a last turn that is a prefill. Each image is spelt out as all of its tokens.
        """
        shown = images.pictures_of(messages)
        processor = self.processor if shown else None
        text = self._render(messages, options, asking)
        return processor.expanded(text, shown) if processor else text

    def _render(self, messages: list[Message], options: Options, asking: bool) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                "this is a conversation, but the model has no chat template. "
                "Set data.chat_template to a Jinja file, or to a model whose template to use"
            )
        if asking and is_prefill(messages) and _OPEN_THOUGHT.match(messages[-1]["content"]):
            # Templates take a thought that has no end for the answer, and put an empty one first.
            prompt = self._apply(self._formed(messages[:-1]), options, asking=True)
            return re.sub(r"<think>\s*(</think>\s*)?\Z", "", prompt) + messages[-1]["content"]
        return self._apply(self._formed(messages), options, asking)

    def _apply(self, messages: list[Message], options: Options, asking: bool = False) -> str:
        flag = "continue_final_message" if is_prefill(messages) else "add_generation_prompt"
        try:
            source = _with_fixed_date(self.tokenizer.get_chat_template(tools=options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **{flag: asking}, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed: {first_line(error)}") from error

    def _try_apply(self, messages: list[Message]) -> str:
        """Return the text of the messages as they are, or "" if the template refuses them."""
        try:
            return self._apply(messages, {})
        except InputError:
            return ""

    def _try_render(self, messages: list[Message]) -> str:
        """Return the text of a made-up conversation, or "" if the template refuses it."""
        return self._try_apply(_in_parts(messages) if self._takes_parts else messages)

    # The forms of a message that the template takes

    def adapted(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their calls' arguments in the form that the template takes."""
        return [map_calls(with_tool_calls(message), self._adapt_call) for message in messages]

    def with_reasoning_renamed(self, message: Message) -> Message:
        """Return the turn with its reasoning under a key that the template reads, if it has one."""
        held = [key for key in REASONING if isinstance(message.get(key), str) and message[key]]
        if not held:
            return message
        read = self._reasoning_keys
        if not read or any(key in read for key in held):
            return message
        return {read[0] if key == held[0] else key: value for key, value in message.items()}

    def _adapt_call(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            arguments = parsed_arguments(arguments)
        if not isinstance(arguments, dict):
            return function
        if self._call_form.json_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _formed(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their content in the form that the template reads."""
        if self._takes_parts:
            return _in_parts(messages)
        formed = []
        for message in messages:
            if images.has_images(message):
                (message,) = _in_parts([message])
            if "tool_calls" in message and not message["content"]:
                message = message | {"content": self._call_form.empty_content}
            formed.append(message)
        return formed

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts, as in some templates of image-text models."""
        probe = [turn("user", MARK), PROBE]
        return self._try_apply(_in_parts(probe)).count(MARK) > self._try_apply(probe).count(MARK)

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template shows a call. Most take empty text and an object."""
        arguments = {"key": "Leith"}
        as_json = json.dumps(arguments)
        for content in ("", None):
            text = self._try_render([_HELLO, _calling_turn(content, arguments)])
            if "Leith" in text and repr(arguments) not in text:  # Python's spelling is an accident
                return _CallForm(content, json_arguments=False)
            if as_json in self._try_render([_HELLO, _calling_turn(content, as_json)]):
                return _CallForm(content, json_arguments=True)
        return _CallForm("", json_arguments=False)

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """The keys under which the template reads a turn's reasoning."""
        reply = turn("assistant", "Hello")
        return [key for key in REASONING if MARK in self._try_render([_HELLO, reply | {key: MARK}])]

    # The text that the template writes around turns

    @cached_property
    def header(self) -> str:
        """The generation prompt after a question."""
        try:
            with_header = self.render([_HELLO], {}, asking=True)
            without = self.render([_HELLO], {})
        except InputError:
            return ""
        return with_header[shared_length(without, with_header) :]

    def after_reply(self) -> str:
        """Return the text that follows a last reply."""
        if not self.tokenizer.chat_template:
            return ""
        text = self.render([_HELLO, PROBE], {})
        if MARK not in text:
            raise InputError("the chat template does not show the assistant's reply")
        return text.rpartition(MARK)[2]

    def after_earlier_reply(self) -> str:
        """Return the text that follows a reply which the user answers."""
        return self._try_render([_HELLO, PROBE, _HELLO]).rpartition(MARK)[2]

    def between_turns(
        self, roles: Sequence[str], options: Options, opening: Sequence[Message] = ()
    ) -> list[str] | None:
        """Return the texts before, between and after the contents of turns with these roles.

        The `opening` turns are part of the first text, and the generation prompt of the last. The
        result is None if the template refuses these roles, or moves a turn.
        """
        marks = [_WORD_MARK.format(number) for number in range(len(roles))]
        turns = [turn(role, mark) for role, mark in zip(roles, marks, strict=True)]
        try:
            text = self.render([*opening, *turns], options, asking=True)
        except InputError:
            return None
        any_mark = _WORD_MARK.format(r"\d+")
        return re.split(any_mark, text) if re.findall(any_mark, text) == marks else None

    def markup(self, *, calls: bool) -> str:
        """Return the text around the turns of a conversation, but not what only a last reply gets.

        With `calls`, the markup of a tool call and its result follows.
        """
        markup = ""
        for opening in ([turn("user", " "), turn("assistant", " ")], [turn("system", " ")]):
            markup += self._try_render([*opening, turn("user", MARK)]).partition(MARK)[0]
        if calls:
            markup += "".join(self._call_markup())
        return markup

    def _call_markup(self) -> list[str]:
        """Return what looks like a token around a call and its result.

        Tags that come in pairs are left out, since a model may have learned them as text.
        """
        result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": " "}
        try:
            text = self.render(self.adapted([_HELLO, _calling_turn("", {}), result]), {})
        except InputError:
            return []
        spellings = dict.fromkeys(LIKE_A_TOKEN.findall(text))
        unpaired = []
        for spelling in spellings:
            name = re.sub(r"\A</?|[=>].*", "", spelling)
            if f"</{name}>" not in spellings:
                unpaired.append(spelling)
        return unpaired

    # Mistakes that a template does not complain of

    def options_taken_as_true(self, options: Options) -> list[str]:
        """Return the options that are meant to be false, such as "no", and act as true."""

        def text_with(name: str, value: Any) -> str:
            return self.render([_HELLO], options | {name: value}, asking=True)

        names = []
        for name, value in options.items():
            if name == "tools" or value is False or str(value).lower() not in _WORDS_FOR_FALSE:
                continue
            if text_with(name, False) != text_with(name, value) == text_with(name, True):
                names.append(name)
        return names

    def omits(self, messages: list[Message], options: Options) -> list[str]:
        """Return a description of each kind of thing that the template silently leaves out."""
        marker = _Marker()
        tools = [marker.tool(tool) for tool in options.get("tools") or ()]
        if tools:
            options = options | {"tools": tools}
        marked = [marker.message(message, last=message is messages[-1]) for message in messages]
        omitted = marker.missing_from(self.render(marked, options))

        words = _words(str(self.tokenizer.chat_template))
        unread = [name for name in options if name != "tools" and name not in words]
        return omitted + [f"the option {name}" for name in unread]


class _Marker:
    """Gives each piece of a conversation a numbered mark, to be looked for in the rendered text."""

    def __init__(self) -> None:
        self._descriptions: list[str] = []  # of the pieces, by number

    def tool(self, tool: Any) -> Any:
        if isinstance(tool, dict) and "function" in tool:
            return tool | {"function": self._function(tool["function"], "tools")}
        return self._function(tool, "tools")

    def message(self, message: Message, *, last: bool) -> Message:
        reasoning = "reasoning" if last else "an earlier turn's reasoning"
        if message["role"] == "assistant":
            thought, tag, text = message["content"].rpartition("</think>")
            if thought.replace("<think>", "").strip():
                thought = self._text(thought, reasoning)
            what = "the text beside a call" if "tool_calls" in message else "a reply's text"
            content = thought + tag + self._text(text, what)
        else:
            content = self._text(message["content"], f"a {message['role']} turn")

        marked = message | {"content": content}
        for key in REASONING:
            if key in message:
                marked[key] = self._text(message[key], reasoning)
        return map_calls(marked, lambda function: self._function(function, "tool calls"))

    def missing_from(self, text: str) -> list[str]:
        """Return the descriptions of the pieces whose marks are not in `text`, each once."""
        numbers = re.findall(rf"{MARK_PATTERN}(\d+){MARK_PATTERN}", text)
        shown = {int(number) for number in numbers}
        missing = [what for number, what in enumerate(self._descriptions) if number not in shown]
        return list(dict.fromkeys(missing))

    def _function(self, function: Any, what: str) -> Any:
        if not isinstance(function, dict) or "name" not in function:
            return function
        return function | {"name": self._text(function["name"], what)}

    def _text(self, text: Any, what: str) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        number = len(self._descriptions)
        self._descriptions.append(what)
        return f"{text}{MARK}{number}{MARK}"


def add_tokens(tokenizer: Any, spellings: list[str]) -> list[int]:
    """Give the tokenizer a token for each spelling that is not one yet, and return all their ids.

    Those that mark the template's turns are special, so that no text in the data can pass for one.
    Call this before making the tokenizer's `ChatFormat`.
    """
    from transformers import AddedToken

    def is_token_for(ids: list[int], spelling: str) -> bool:
        if len(ids) != 1:
            return False
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text in (spelling, spelling.removeprefix(" "))

    markup = ""
    if spellings and tokenizer.chat_template:
        markup = Template(tokenizer).markup(calls=True)

    token_ids = []
    for spelling in spellings:
        if not spelling:
            raise InputError("model.add_tokens holds an empty string")
        if spellings.count(spelling) > 1:
            raise InputError(f"model.add_tokens holds {spelling!r} twice")
        ids = tokenizer.encode(spelling, add_special_tokens=False)
        if not is_token_for(ids, spelling):
            token = AddedToken(spelling, special=spelling in markup, normalized=False)
            tokenizer.add_tokens([token])
            ids = [tokenizer.convert_tokens_to_ids(spelling)]
        if not is_token_for(ids, spelling):
            problem = f"this tokenizer would decode a token {spelling!r} as other text"
            raise InputError(f"model.add_tokens: {problem}")
        token_ids += ids
    return token_ids


def _calling_turn(content: str | None, arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _in_parts(messages: list[Message]) -> list[Message]:
    formed = []
    for message in messages:
        others = {key: value for key, value in message.items() if key != "images"}
        formed.append(others | {"content": images.in_parts(message)})
    return formed


@lru_cache(maxsize=8)
def _words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))


@lru_cache(maxsize=8)
def _with_fixed_date(source: str) -> str:
    """Return a template's source with a fixed date in the place of today's.

    Today's date would change the data overnight, and the run could not be continued.
    """
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(datetime(2025, 1, 1).strftime(match[2])), source)
