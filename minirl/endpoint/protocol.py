"""OpenAI's chat completions as they are sent: what a request may ask, and how a reply is written."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from minirl.chat.messages import Message, calls_of, messages_of
from minirl.chat.tool_calls import tool_name
from minirl.errors import InputError
from minirl.text import check_limits

Json = dict[str, Any]
Stop = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=1)]

# These change nothing in a reply.
_IGNORED = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
# These are not implemented, and clients often send them with the value that asks for nothing.
_NEUTRAL: Json = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


class Refusal(Exception):
    """A request that gets an error in OpenAI's form. `param` is the field that is at fault."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Request(BaseModel):
    """The fields of a request that are honoured."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str = ""
    messages: list[Message] = Field(min_length=1)
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: Json = {}
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = 0  # none, unless it is above 0
    seed: int | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops if stop]

    @property
    def chosen_tool(self) -> str | None:
        """The name of the tool that `tool_choice` names, if it names one."""
        return tool_name(self.tool_choice)


class Reply(NamedTuple):
    message: Message  # with its calls' arguments as objects
    is_cut: bool
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that an earlier turn had seen or sampled
    completion_tokens: int


# Gets the reasoning and the content as far as they are settled.
OnText = Callable[[Message], None]
Answer = Callable[[Request, OnText | None], Awaitable[Reply]]


# Requests


def read_request(body: bytes) -> Request:
    """Return a request with its messages in minirl's form, or raise a `Refusal`."""
    try:
        fields = json.loads(body)
        check_limits(fields)
    except (ValueError, RecursionError, InputError) as error:
        raise Refusal(f"The body is not usable JSON: {error}") from error
    if not isinstance(fields, dict):
        raise Refusal("The body must be a JSON object")

    def asks_something(name: str) -> bool:
        return name not in _IGNORED and fields[name] not in (None, _NEUTRAL.get(name))

    try:
        request = Request(**{name: fields[name] for name in filter(asks_something, fields)})
    except ValidationError as error:
        problem = error.errors()[0]
        name = f"{problem['loc'][0]!s:.100}"
        if problem["type"] == "extra_forbidden":
            raise Refusal(f"minirl does not support `{name}`", name, "unsupported_parameter") from error
        raise Refusal(f"`{name}`: {problem['msg']}", name) from error
    _check_tools(request)
    request.messages = _read_messages(request.messages)
    return request


def _check_tools(request: Request) -> None:
    names = [tool_name(tool) for tool in request.tools]
    if not all(names):
        raise Refusal("`tools`: minirl supports only tools of the type `function`, each with a name", "tools")
    if request.tool_choice == "required" and not names:
        raise Refusal("`tool_choice` is `required`, and there are no tools", "tool_choice")
    if isinstance(request.tool_choice, dict) and request.chosen_tool not in names:
        raise Refusal("`tool_choice` must name one of the functions in `tools`", "tool_choice")


def _read_messages(sent: list[Message]) -> list[Message]:
    """Return the messages, with each tool's result under the name of its call, as templates want."""
    for message in sent:
        if message.get("role") == "assistant" and not message.get("content"):
            message["content"] = ""  # a client may send an empty reply back as null
    try:
        messages = messages_of(sent, "`messages`")
        if any(message.get("images") for message in messages):
            from minirl.vision import pictures

            messages = pictures.placed(messages, [], folder=None)  # a client may name no file
        calls = [calls_of(message) for message in messages]
    except InputError as error:
        raise Refusal(str(error), "messages") from error

    names: dict[str, str] = {}  # by a call's id
    for message, functions in zip(messages, calls, strict=True):
        if "tool_calls" in message:
            written = message["tool_calls"]
            if not isinstance(written, list) or not all(map(tool_name, written)):
                raise Refusal("`messages`: each of `tool_calls` must be a function with a name", "messages")
            names |= {str(call.get("id")): each["name"] for call, each in zip(written, functions, strict=True)}
        if message["role"] == "tool":
            message["name"] = names.get(str(message.get("tool_call_id")), str(message.get("name", "unknown")))
    return messages


# Replies


def completion(request: Request, reply: Reply) -> Json:
    """Return the body of a reply that is not streamed."""
    choice = {"index": 0, "message": _message(reply), "logprobs": None, "finish_reason": _finish_reason(reply)}
    return _envelope(request, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


class Chunks:
    """Writes a reply as a stream, in which each chunk has what the ones before it lack."""

    def __init__(self, request: Request) -> None:
        self._envelope = _envelope(request, "chat.completion.chunk")
        self._with_usage = bool(request.stream_options.get("include_usage"))
        self._sent = {"reasoning_content": "", "content": ""}

    def first(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def up_to(self, message: Message) -> list[Json]:
        """Return the chunks that bring the client's texts up to those of `message`."""
        chunks = []
        for key, sent in self._sent.items():
            text = message.get(key) or ""
            if text != sent and text.startswith(sent):
                chunks.append(self._chunk({key: text[len(sent) :]}))
                self._sent[key] = text
        return chunks

    def last(self, reply: Reply) -> list[Json]:
        message = _message(reply)
        chunks = self.up_to(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            chunks.append(self._chunk({"tool_calls": [{"index": index, **call}]}))
        chunks.append(self._chunk({}, _finish_reason(reply)))
        if self._with_usage:
            chunks.append(self._envelope | {"choices": [], "usage": _usage(reply)})
        return chunks

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._envelope | {"choices": [choice]}


def _envelope(request: Request, kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": request.model}


def _message(reply: Reply) -> Json:
    message = dict(reply.message)
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _finish_reason(reply: Reply) -> str:
    if reply.is_cut:
        return "length"
    return "tool_calls" if "tool_calls" in reply.message else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.reused_tokens},
    }
