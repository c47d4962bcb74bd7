"""What the endpoint answers and refuses, as the `openai` package sees it."""

import json
import random
import socket
import urllib.error
import urllib.request

import openai
import pytest

from minirl.endpoint.server import MAX_REQUEST_BYTES
from tests.endpoint.agents import ADD, CALL, Client, assistant, user


@pytest.fixture
def using(played):
    """`using(function, script)` gives what `function(client)` returns, and the trajectory."""

    def using(function, script=("Hi",), **options):
        outcome = {}

        def agent(base_url, api_key):
            try:
                outcome["result"] = function(Client(base_url, api_key, max_retries=0))
            except BaseException as error:
                outcome["error"] = error

        trajectory = played(agent, script, **options)
        if "error" in outcome:
            raise outcome["error"]
        return outcome["result"], trajectory

    return using


def test_a_reply_has_its_calls_its_reasoning_and_its_usage(using):
    script = [f"<think>\nSum.\n</think>\n\nWait.\n{CALL}"]
    reply, trajectory = using(lambda client: client.create([user("Add")], tools=[ADD]), script)
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("Sum.", "Wait.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1, "b": 2})
    assert choice.finish_reason == "tool_calls"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(trajectory.prompt), trajectory.length)
    assert json.dumps(ADD) in trajectory.decode(trajectory.prompt)


@pytest.mark.parametrize(
    ("said", "options", "content", "finish_reason"),
    [
        ("One. Two", {"stop": "."}, "One", "stop"),
        ("One, two", {"stop": ["x", ", t"]}, "One", "stop"),
        ("abcdef", {"max_tokens": 3}, "abc", "length"),
        ("abcdef", {"max_completion_tokens": 2}, "ab", "length"),
        ("<think>Hm</think> So", {}, "So", "stop"),
        (CALL, {}, CALL, "stop"),
        (CALL, {"tools": [ADD], "tool_choice": "none"}, CALL, "stop"),
        ("<tool_call>{oops</tool_call>", {"tools": [ADD]}, "<tool_call>{oops</tool_call>", "stop"),
        (CALL, {"tools": [ADD], "max_tokens": 5}, CALL[:15], "length"),
        ("Hi", {"n": 1, "logprobs": False, "user": "me", "temperature": 0, "frequency_penalty": 0.0}, "Hi", "stop"),
    ],
)
def test_a_reply_ends_as_it_is_asked_to(using, said, options, content, finish_reason):
    reply, trajectory = using(lambda client: client.create([user("Go")], **options), [said])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (content, finish_reason)
    assert not reply.choices[0].message.tool_calls
    assert not trajectory.cut


@pytest.mark.parametrize(
    ("choice", "said"),
    [("required", 'add", "arguments": {}}\n</tool_call>'), (ADD, ', "arguments": {}}\n</tool_call>')],
)
def test_a_demanded_call_is_begun_for_the_model_and_that_is_not_trained(using, choice, said):
    reply, trajectory = using(lambda client: client.create([user("Go")], tools=[ADD], tool_choice=choice), [said])
    assert reply.choices[0].message.tool_calls[0].function.name == "add"
    assert trajectory.decode(trajectory.tokens) == f"{said}<|im_end|>"


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda message: message,
        lambda message: message.model_dump(),
        lambda message: {
            "role": "assistant",
            "content": [{"type": "text", "text": "Wait.\n"}],
            "tool_calls": [{"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":2}'}}],
        },
    ],
)
def test_a_reply_that_comes_back_in_any_form_keeps_its_own_tokens(using, rewrite):
    said = f"<think>\nSum.\n</think>\n\nWait.\n{CALL}"

    def talk(client):
        message = client.create([user("Add")], tools=[ADD]).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3<|im_end|></tool_response>"}
        return client.create([user("Add"), rewrite(message), result, user("And?")], tools=[ADD])

    reply, trajectory = using(talk, [said, "Three"])
    assert not trajectory.forks
    first, second = trajectory.contexts
    observation = "\n<|im_start|>user\n<tool_response>\n3<|im_end|></tool_response>\n</tool_response><|im_end|>\n"
    rest = "<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n"
    assert trajectory.decode(second[len(first) :]) == f"{said}<|im_end|>{observation}{rest}"
    spelt = [trajectory.decode([id]) for id in second[len(first) :]]
    assert (spelt.count("<|im_end|>"), spelt.count("</tool_response>")) == (3, 1)
    assert reply.usage.prompt_tokens_details.cached_tokens == len(first) + trajectory.sampled.index(False)


def test_a_stop_that_the_client_puts_back_is_no_fork(using):
    def talk(client):
        code = client.ask([user("Code")], stop="</code>")
        client.ask([user("Code"), assistant(f"{code}</code>"), user("Ran")])

    assert not using(talk, ["x = 1</code>", "Fine"])[1].forks


def test_a_stream_adds_up_to_the_same_reply(using):
    def talk(client):
        asked = {"model": "any", "messages": [user("Add")], "tools": [ADD], "stream_options": {"include_usage": True}}
        with client.openai.chat.completions.stream(**asked) as stream:
            return stream.get_final_completion(), client.create([user("Add")], tools=[ADD])

    (streamed, whole), _ = using(talk, [f"<think>Sum.</think>Wait.{CALL}\n{CALL}"])

    def essence(reply):
        message = reply.choices[0].message
        calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
        return message.content, message.reasoning_content, calls, reply.choices[0].finish_reason, reply.usage

    assert essence(streamed) == essence(whole)
    assert len({call.id for call in whole.choices[0].message.tool_calls}) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"presence_penalty": 0.5},
        {"logit_bias": {"1": 2}},
        {"reasoning_effort": "low"},
        {"made_up": 1},
        {"chat_template_kwargs": {"enable_thinkng": False}},
        {"max_tokens": 0},
        {"max_tokens": "3"},
        {"stop": ["x"] * 17},
        {"tools": [{"type": "web_search"}]},
        {"tool_choice": "required"},
        {"tool_choice": ADD},
        {"messages": []},
        {"messages": [{"role": "narrator", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]},
        {"messages": [user("Hi"), {"role": "assistant", "tool_calls": [{"function": 3}]}]},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(using, fields):
    def talk(client):
        for stream in False, True:
            with pytest.raises(openai.BadRequestError) as refused:
                client.create([user("Hi")], extra_body=fields, stream=stream)
            assert [refused.value.param] == list(fields)
            assert refused.value.param in refused.value.body["message"]
        return client.ask([user("Hi")])

    answer, trajectory = using(talk)
    assert (answer, trajectory.counts["refused_requests"], trajectory.counts["turns"]) == ("Hi", 2, 1)


def post(client, body, path="chat/completions", key=None):
    headers = {"Authorization": f"Bearer {key or client.openai.api_key}"}
    request = urllib.request.Request(f"{client.openai.base_url}{path}", body, headers)
    try:
        with urllib.request.urlopen(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        assert set(json.load(error)["error"]) == {"message", "type", "param", "code"}
        return error.code


def test_bad_bodies_keys_and_paths_get_openais_errors(using):
    good = json.dumps({"messages": [user("Hi")]}).encode()

    def talk(client):
        assert client.openai.base_url.host == "127.0.0.1"
        assert [model.id for model in client.openai.models.list()] == ["policy"]
        bodies = b"", b"[]", b"\xff", b"[" * 10**5, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'
        assert {post(client, body) for body in bodies} == {400}
        assert post(client, good, "responses") == 404
        assert post(client, good, key="sk-other") == 401
        assert post(client, good + b" " * MAX_REQUEST_BYTES) == 413
        return post(client, good)

    assert using(talk)[0] == 200


def test_no_request_however_odd_ends_the_run(using):
    draw = random.Random(0)
    odd = [None, 0, -1, 1.5, "", "x", [], [0], [{}], {}, {"type": "function"}, {"function": {"name": 3}}, True, [[]]]
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "name": "add", "content": "3"}
    messages = [user("Hi"), assistant("Hi") | {"tool_calls": [call], "reasoning_content": "Hm"}, result]
    good = {
        "messages": messages,
        "tools": [ADD],
        "tool_choice": ADD,
        "stop": ["x"],
        "chat_template_kwargs": {"messages": None},
    }

    def spoilt(value):
        if not isinstance(value, dict | list) or draw.random() < 0.15:
            return draw.choice(odd)
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = spoilt(value[key])
        return changed

    def talk(client):
        bodies = [spoilt(good) for _ in range(50)]
        del good["chat_template_kwargs"]
        bodies += [spoilt(good) for _ in range(400)]
        return {post(client, json.dumps(body).encode()) for body in bodies}

    assert using(talk, rollout__max_turns=1000)[0] == {200, 400}


def test_a_key_works_only_during_its_own_episode(trainer_with):
    keys = []

    def agent(base_url, api_key):
        for earlier in keys:
            with pytest.raises(openai.AuthenticationError):
                Client(base_url, earlier).ask([user("Hi")])
        keys.append(api_key)
        return len(Client(base_url, api_key).ask([user("Hi")]))

    assert trainer_with(agent, rollout__parallel_calls=False).step()["episodes/failed"] == 0
    assert len(set(keys)) == 6


def test_a_proxy_of_the_users_is_not_given_the_requests(using, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as proxy:  # it does not listen, so it refuses whatever is sent to it
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert using(lambda client: client.ask([user("Hi")]))[0] == "Hi"


def test_a_developer_turn_is_shown_as_a_system_turn(using):
    _, trajectory = using(lambda client: client.ask([{"role": "developer", "content": "In French"}, user("Hi")]))
    assert trajectory.decode(trajectory.prompt).startswith("<|im_start|>system\nIn French")
