"""From a client's requests to the model's tokens, and back.

A client sends its whole conversation each time, as text. Tokenising that again would not give the
tokens that were sampled, and many templates rewrite a turn once another follows it. So a request
that extends an earlier reply gets that reply's own tokens, and only its new messages are tokenised.
Any other request is rendered anew. The turns of a dialogue thus form trees.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minirl import files
from minirl.chat import messages
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Message, calls_of, parsed_arguments
from minirl.chat.template import Options
from minirl.chat.tool_calls import MalformedCall
from minirl.endpoint.protocol import OnText, Refusal, Reply, Request
from minirl.engine.generator import Generator, Sample
from minirl.engine.sampling import SamplingParams
from minirl.errors import InputError
from minirl.images import image_tokens, pictures_of

OVERLONG = "context_length_exceeded"  # OpenAI's code, by which agents know to trim their history
_REMEMBERED_WITH_IMAGES = 16
_CALL_MARKS = ("<", "[", "{", "to=")  # in each syntax, a call begins with one of these


@dataclass(eq=False)
class Turn:
    """A request, and then its reply."""

    parent: "Turn | None"  # the turn whose tokens it goes on from
    added: list[int]  # what the model sees after those, or else the whole prompt
    forced: int  # how many of the last of these are the start of the reply, under `tool_choice`
    key: str  # a hash of all in the request that its reply depends on
    sample: Sample = field(init=False)
    reply: Message = field(init=False)
    is_malformed: bool = False  # it began a call that cannot be read
    is_extended: bool = False

    def path(self) -> list["Turn"]:
        """Return the turns from the root up to this one."""
        turns = [self]
        while turns[-1].parent is not None:
            turns.append(turns[-1].parent)
        return turns[::-1]

    def context(self) -> list[int]:
        """Return all tokens before the sampled ones."""
        tokens = []
        for turn in self.path()[:-1]:
            tokens += turn.added + turn.sample.tokens
        return tokens + self.added


@dataclass
class ServedModel:
    """What all dialogues share: the generator, and the caches that it keeps between turns."""

    generator: Generator
    chat: ChatFormat
    end_ids: list[int]  # the tokens that end a turn and are no part of its text
    max_length: int
    most_caches: Callable[[], int]  # how many sequences the generator keeps at once
    _idle: dict[Turn, "Dialogue"] = field(default_factory=dict)  # with a cache, the oldest first
    _sampling: int = 0

    async def sample(
        self, turn: Turn, owner: "Dialogue", params: SamplingParams, draws: np.ndarray, on_tokens: Any
    ) -> None:
        cached = None
        if turn.parent is not None and turn.parent in self._idle:
            del self._idle[turn.parent]
            cached = turn.parent.sample
        self._sampling += 1
        try:
            self._make_room()
            turn.sample = await self.generator.generate(
                turn.context(), params, draws, cached, keep=True, on_tokens=on_tokens
            )
            self._idle[turn] = owner
        finally:
            self._sampling -= 1
            self._make_room()

    def _make_room(self) -> None:
        """Give up idle caches, so that no request waits for a client that may never come back.

        The dialogue that has most loses one: its oldest single exchange, or else its oldest.
        """
        while self._idle and len(self._idle) + self._sampling > self.most_caches():
            ((owner, _),) = Counter(self._idle.values()).most_common(1)
            own = [turn for turn, dialogue in self._idle.items() if dialogue is owner]
            single = [turn for turn in own if turn.parent is None]
            self._release((single or own)[0])

    def release(self, owner: "Dialogue") -> None:
        """Free all of a dialogue's caches."""
        for turn in [turn for turn, dialogue in self._idle.items() if dialogue is owner]:
            self._release(turn)

    def _release(self, turn: Turn) -> None:
        del self._idle[turn]
        self.generator.release(turn.sample)


class Dialogue:
    """The requests of one episode, or of all the clients of `minirl serve`."""

    def __init__(self, model: ServedModel, options: Options, remembered: int | None = None) -> None:
        """`options` are the template's.

        With a number of replies that are `remembered`, only so many can be extended, and of equal
        ones only the latest, so that memory is bounded.
        """
        self._model = model
        self._chat = model.chat
        self._options = options
        self._remembered = remembered
        self._replies: dict[str, list[Turn]] = {}  # by the hash of the conversation that each ends
        self._with_images: list[str] = []  # some of those hashes

    # From a request to tokens

    def begin(self, request: Request) -> Turn:
        """Return the turn that a request asks for, or raise a `Refusal`."""
        model = self._model
        options = self._template_options(request)
        if "developer" not in str(self._chat.tokenizer.chat_template):  # which is OpenAI's newer name
            request.messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in request.messages
            ]
        characters = len(json.dumps([request.messages, options], ensure_ascii=False, default=str))
        if characters > model.max_length * self._chat.longest_token:  # which is not worth tokenising
            raise _overlong(model.max_length)
        try:
            opening = self._forced_opening(request, options)
        except InputError as error:
            raise Refusal(f"`tools`: {str(error).removeprefix('rollout: ')}", "tools") from error

        extension = self._extension(request.messages, options)
        parent, added = extension or (None, self._prompt(request.messages, options))
        limits = [request.max_tokens, request.max_completion_tokens, request.stops, request.tool_choice]
        key = _key(request.messages, options | {"": limits})  # no option has that name
        turn = Turn(parent, added + opening, forced=len(opening), key=key)
        if len(turn.context()) >= model.max_length:
            raise _overlong(model.max_length)
        return turn

    def _template_options(self, request: Request) -> Options:
        asked = dict(request.chat_template_kwargs)
        if request.reasoning_effort is not None:
            asked["reasoning_effort"] = request.reasoning_effort
        for name in asked:
            if name not in str(self._chat.tokenizer.chat_template):
                param = "chat_template_kwargs" if name in request.chat_template_kwargs else name
                raise Refusal(f"`{param}`: the chat template does not read {name:.100}", param, "unsupported_parameter")
        return self._options | asked | {"tools": request.tools or None}

    def _forced_opening(self, request: Request, options: Options) -> list[int]:
        """Return the start of the call that `tool_choice` demands. It refuses tools that cannot work."""
        if not request.tools:
            return []
        self._chat.tool_stop_ids(self._options)
        if request.tool_choice in ("auto", "none"):
            return []
        return self._chat.call_opening(request.chosen_tool, options)

    def _extension(self, conversation: list[Message], options: Options) -> tuple[Turn, list[int]] | None:
        """Return the earlier turn that a conversation goes on from, and the tokens after it."""
        new_messages = latest_messages(conversation)
        earlier = conversation[: len(conversation) - len(new_messages)]
        turns = self._replies.get(_key(earlier, options))
        if not new_messages or not turns:
            return None
        # Equal requests can get equal replies, each of which may be extended in its own way.
        parent = min(turns, key=lambda turn: (turn.is_extended, turn.sample.tokens))
        try:
            return parent, self._chat.observation(
                parent.sample.tokens[-1], self._end_ids(options), new_messages, options
            )
        except InputError:  # the template may still be able to render the whole
            return None

    def _prompt(self, conversation: list[Message], options: Options) -> list[int]:
        chat = self._chat
        escaped = []
        for message in conversation:
            if message["role"] == "tool":
                message = message | {"content": chat.escape_observation(message["content"])}
            escaped.append(message)
        try:
            lost = [what for what in chat.omits(escaped, options) if what.endswith(" turn")]
            if lost:
                raise InputError(f"the chat template leaves out {lost[0]} in that place")
            return chat.prompt(escaped, **options)
        except (InputError, TypeError) as error:  # the latter for an option with a name that is taken
            raise Refusal(f"`messages`: {error}", "messages") from error

    def _end_ids(self, options: Options) -> list[int]:
        call_ends = self._chat.tool_stop_ids(self._options) if options["tools"] else []
        return self._model.end_ids + call_ends

    # From tokens to a reply

    def room(self, turn: Turn) -> int:
        """Return how many tokens the model's context has left for a turn."""
        return self._model.max_length - len(turn.context())

    async def answer(
        self, turn: Turn, request: Request, params: SamplingParams, draws: np.ndarray, on_text: OnText | None = None
    ) -> Reply:
        """Sample a turn, of at most as many tokens as there are `draws`."""
        options = self._template_options(request)
        end_ids = self._end_ids(options)
        stops = [*params.stop, *request.stops]
        params = replace(params, stop=stops, stop_token_ids=[*params.stop_token_ids, *end_ids])
        reader = _Reader(self._chat, turn, request, end_ids, stops)
        draws = draws[: request.token_limit]

        on_tokens = None if on_text is None else reader.streaming_to(on_text)
        await self._model.sample(turn, self, params, draws, on_tokens)
        uncut = reader.message(turn.sample)
        turn.reply = reader.before_stop(uncut)
        if turn.parent is not None:
            turn.parent.is_extended = True
        # Some clients put the stop that ended a reply back into their history.
        for key in dict.fromkeys(_key([*request.messages, reply], options) for reply in (turn.reply, uncut)):
            self._remember(key, turn)

        prompt = len(turn.context())
        return Reply(turn.reply, not turn.sample.stopped, prompt, prompt - len(turn.added), len(turn.sample.tokens))

    def _remember(self, key: str, turn: Turn) -> None:
        turns = self._replies.pop(key, [])
        if self._remembered is None:
            self._replies[key] = [*turns, turn]
            return
        self._replies[key] = [turn]
        if len(self._replies) > self._remembered:
            del self._replies[next(iter(self._replies))]
        if image_tokens(turn.context()):  # which hold their files' bytes
            self._with_images.append(key)
            if len(self._with_images) > _REMEMBERED_WITH_IMAGES:
                self._replies.pop(self._with_images.pop(0), None)


class _Reader:
    """Reads a turn's tokens as a message."""

    def __init__(self, chat: ChatFormat, turn: Turn, request: Request, end_ids: list[int], stops: list[str]) -> None:
        self._chat = chat
        self._turn = turn
        self._request = request
        self._end_ids = end_ids
        self._stops = stops
        self._has_calls = bool(request.tools) and request.tool_choice != "none"

        context = turn.context()
        start = len(context) - turn.forced
        self._prompt = context[:start]
        self._forced = context[start:]
        self._open_thought = chat.opened_thought(self._prompt)

    def message(self, sample: Sample) -> Message:
        """Return the whole turn. A call that is cut off or cannot be read stays text."""
        tokens = self._forced + sample.tokens
        text = self._chat.decode(tokens, self._end_ids)
        plain = messages.with_reasoning_apart(self._open_thought + text)
        if not self._has_calls:
            return plain
        try:
            parsed = self._chat.parse(tokens, text, self._prompt, self._request.tools)
        except MalformedCall:
            parsed = None
            self._turn.is_malformed = sample.stopped
        if parsed is None or (calls_of(parsed) and not sample.stopped):
            return plain | {"content": plain["content"].strip()}

        # The parser knows fewer tags of reasoning than a stream does.
        message = messages.turn("assistant", messages.with_reasoning_apart(parsed["content"])["content"])
        reasoning = messages.reasoning_of(plain) or messages.reasoning_of(parsed).strip()
        if reasoning:
            message["reasoning_content"] = reasoning
        calls = parsed.get("tool_calls", [])
        if not self._request.parallel_tool_calls:
            calls = calls[:1]
        if calls:
            message["tool_calls"] = [{"id": self._call_id(sample, n), **call} for n, call in enumerate(calls)]
        return message

    def _call_id(self, sample: Sample, number: int) -> str:
        """Return nine letters and digits, as Mistral's templates want, which a resume gives again."""
        return files.digest(f"{self._turn.key}{sample.tokens}{number}".encode())[:9]

    def before_stop(self, message: Message) -> Message:
        """Return the message without the stop that ended it, and what its last token has after that."""
        key = "content" if message["content"] or "reasoning_content" not in message else "reasoning_content"
        text = message[key]
        places = [text.find(stop) for stop in self._stops if stop in text]
        return message | {key: text[: min(places, default=None)]}

    def streaming_to(self, on_text: OnText) -> Callable[[list[int]], None]:
        """Return the generator's `on_tokens`. The text is read on the event loop, and not by torch's thread."""
        loop = asyncio.get_running_loop()
        latest: list[list[int]] = []

        def tell() -> None:
            if latest:  # a loop that has fallen behind reads only the newest
                tokens = latest[-1]
                latest.clear()
                on_text(self._settled(tokens))

        def on_tokens(tokens: list[int]) -> None:
            latest.append(tokens)
            loop.call_soon_threadsafe(tell)

        return on_tokens

    def _settled(self, tokens: list[int]) -> Message:
        """Return as much of an unfinished turn as no later token can change."""
        text = self._chat.decode(self._forced + tokens, self._end_ids)
        text = text.rstrip("\ufffd")  # a token may hold only a part of a character
        text = _without_start_of([*self._stops, *messages.THOUGHT_TAGS, *_CALL_MARKS], text)
        message = self.before_stop(messages.with_reasoning_apart(self._open_thought + text))
        content = message["content"]
        if self._has_calls:
            places = [content.find(mark) for mark in _CALL_MARKS if mark in content]
            content = content[: min(places, default=None)].strip()
        return message | {"content": content.rstrip()}


def _without_start_of(marks: list[str], text: str) -> str:
    """Return `text` without the longest ending that begins one of the marks."""
    for length in range(min(len(text), max(map(len, marks))), 0, -1):
        if any(mark.startswith(text[-length:]) for mark in marks):
            return text[:-length]
    return text


def latest_messages(conversation: list[Message]) -> list[Message]:
    """Return the messages after the assistant's last."""
    replies = [place for place, message in enumerate(conversation) if message["role"] == "assistant"]
    return conversation[max(replies, default=-1) + 1 :]


def _key(conversation: list[Message], options: Options) -> str:
    """Return a hash of a conversation that does not depend on how a client has serialised it.

    Clients strip a reply, drop its reasoning, write its calls' arguments again and give them new ids.
    """
    said: list[Any] = [options]
    for message in conversation:
        content = message["content"].strip() if message["role"] == "assistant" else message["content"]
        calls = []
        for call in calls_of(message):
            arguments = call.get("arguments", {})
            parsed = parsed_arguments(arguments) if isinstance(arguments, str) else None
            calls.append([call.get("name"), arguments if parsed is None else parsed])
        said.append([message["role"], content, calls, *map(str, pictures_of([message]))])
    return files.digest(json.dumps(said, sort_keys=True).encode())


def _overlong(max_length: int) -> Refusal:
    message = f"This model's maximum context length is {max_length} tokens, and the messages leave no room in it"
    return Refusal(message, "messages", OVERLONG)
