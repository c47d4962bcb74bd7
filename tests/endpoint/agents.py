"""Agents for the tests, written as a user would. Run as a program, it is an agent in a subprocess."""

import asyncio
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}
CALL = '<tool_call>\n{"name": "add", "arguments": {"b":2,  "a": 1}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Client:
    def __init__(self, base_url, api_key, **options):
        # Without the certificates, which take longer to load than a tiny model does to answer.
        http = openai.DefaultHttpxClient(verify=False)
        self.openai = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http, **options)

    def create(self, messages, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def ask(self, messages, **options):
        return self.create(messages, **options).choices[0].message.content


def score(*texts):
    return sum(map(ord, "".join(texts))) % 7 / 7


def tangled(base_url, api_key, question):
    """It extends, branches, trims and summarises, in parallel and at uneven times."""
    client = Client(base_url, api_key)

    def late(messages):
        time.sleep(random.SystemRandom().random() / 50)
        return client.ask(messages)

    history = [user(question)]
    history.append(assistant(client.ask(history)))
    requests = [
        [*history, user("Why?")],
        [*history, user("How?")],
        [{"role": "system", "content": "Sum up."}, *history],
    ]
    with ThreadPoolExecutor() as pool:
        why, how, summary = pool.map(late, requests)
    last = client.ask([user(question), assistant(f"In short, {summary}"), user("So?")])
    return {"first": score(why, how), "second": score(last)}


async def asynchronous(base_url, api_key, question):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        replies = await asyncio.gather(
            *(client.chat.completions.create(model="any", messages=[user(question + end)]) for end in "!?")
        )
    return score(*(reply.choices[0].message.content for reply in replies))


def in_a_subprocess(base_url, api_key, question):
    environment = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    done = subprocess.run([sys.executable, __file__, question], env=environment, capture_output=True, check=True)
    return float(done.stdout)


if __name__ == "__main__":
    reply = openai.OpenAI().chat.completions.create(model="any", messages=[user(sys.argv[1])])
    print(score(reply.choices[0].message.content))
