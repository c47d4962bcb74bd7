"""`minirl serve`, as a program of its own."""

import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minirl.chat.format import ChatFormat
from minirl.cli import main
from minirl.endpoint.dialogue import Dialogue, ServedModel
from minirl.endpoint.protocol import Chunks, Request
from minirl.engine.sampling import SamplingParams
from tests.endpoint.agents import ADD, CALL, Client, assistant, user
from tests.scripted import ScriptedGenerator


@pytest.fixture(scope="module")
def client(qwen):
    command = [sys.executable, "-m", "minirl", "serve", str(qwen), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield Client(server.stdout.readline().strip(), "any", max_retries=0)
        finally:
            server.terminate()
        assert server.wait(20) == 0


@pytest.mark.slow
def test_a_requests_own_sampling_settings_apply(client, qwen):
    tokenizer = AutoTokenizer.from_pretrained(qwen)
    ids = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, return_dict=False)
    greedy = AutoModelForCausalLM.from_pretrained(qwen).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)
    settings = [{"temperature": 0}, {"top_p": 1e-9}, {"extra_body": {"top_k": 1}}, {"seed": 1}, {"seed": 1}, {}, {}]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda options: client.ask([user("Hi")], max_tokens=8, **options), settings))
    assert replies[:3] == [tokenizer.decode(greedy[0, len(ids) :])] * 3
    assert replies[3] == replies[4]
    assert len(set(replies)) == 4


@pytest.mark.slow
def test_a_stream_comes_in_pieces_and_one_that_is_left_frees_its_place(client):
    options = {"max_tokens": 60, "seed": 3}
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.create([user("Hi")], stream=True, **options)]
    assert len(pieces) > 4
    for _ in range(40):  # more than it decodes at once
        with client.create([user("Hi")], stream=True, temperature=0) as stream:
            next(iter(stream))
    assert "".join(pieces) == client.ask([user("Hi")], **options)


@pytest.mark.slow
def test_many_conversations_go_on_from_their_own_tokens(client):
    first = [client.create([user(f"Hi {n}")], max_tokens=4) for n in range(70)]  # more than it keeps caches of
    for n in 0, 69:
        history = [user(f"Hi {n}"), assistant(first[n].choices[0].message.content), user("So?")]
        assert (
            client.create(history, max_tokens=1).usage.prompt_tokens_details.cached_tokens
            == first[n].usage.total_tokens
        )


@pytest.mark.slow
@pytest.mark.parametrize("header", [{"Host": "example.test"}, {"Origin": "https://example.test"}, {"Origin": "null"}])
def test_without_a_key_a_web_page_is_not_served(client, header):
    with pytest.raises(openai.PermissionDeniedError):
        client.ask([user("Hi")], extra_headers=header)


def test_a_host_other_than_loopback_needs_a_key(tmp_path, capsys):
    assert main(["serve", str(tmp_path / "no model"), "--host", "example.test"]) == 2
    assert "needs --api-key" in capsys.readouterr().err


class TokenByToken(ScriptedGenerator):
    async def generate(self, *args, on_tokens, **options):
        sample = await super().generate(*args, **options)
        for end in range(1, len(sample.tokens) + 1):
            on_tokens(sample.tokens[:end])
            await asyncio.sleep(0)
        return sample


def test_whatever_the_model_writes_a_stream_adds_up_to_its_reply(qwen):
    chat = ChatFormat(AutoTokenizer.from_pretrained(qwen))
    parts = ["a", " b", "\n", "é€", "<think>", "</think>", CALL, "<tool_call>", "EN", "END", "<", "{", " "]
    draw = random.Random(0)

    async def stream(said, request):
        generator = TokenByToken([said], end="<|im_end|>")
        dialogue = Dialogue(ServedModel(generator, chat, chat.end_ids, 2000, lambda: 1), {})
        chunks = Chunks(request)
        sent = []
        params = SamplingParams(1, tokenizer=chat.tokenizer)
        with generator.session():
            turn = dialogue.begin(request)
            reply = await dialogue.answer(turn, request, params, np.zeros(999), lambda m: sent.extend(chunks.up_to(m)))
        return reply, len(sent), [chunk["choices"][0]["delta"] for chunk in sent + chunks.last(reply)]

    early = 0
    for _ in range(300):
        said = draw.choice(["", "", "<think>", "<thinking>Hm</thinking>"]) + "".join(
            draw.choices(parts, k=draw.randint(0, 7))
        )
        request = Request(messages=[user("Hi")], tools=[ADD] * draw.randint(0, 1), stop="END")
        reply, count, deltas = asyncio.run(stream(said, request))
        early += count
        for key in "content", "reasoning_content":
            assert "".join(delta.get(key, "") for delta in deltas) == reply.message.get(key, ""), said
    assert early > 300
