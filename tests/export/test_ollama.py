"""Exports in a real Ollama on loopback: the prompt's tokens, and the greedy reply."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minirl
from minirl.cli import main
from scripts import template_sweep
from tests import toys
from tests.toy_tokenizers import make_tokenizer

PROGRAM = shutil.which("ollama", path=f"{sys.prefix}/ollama/bin{os.pathsep}{os.environ['PATH']}")
pytestmark = [pytest.mark.ollama, pytest.mark.skipif(not PROGRAM, reason="scripts/install-ollama has not been run")]

SYSTEM = {"role": "system", "content": 'Be brief, and say "so".'}
TURNS = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "It's 42, isn't it?"},
    {"role": "user", "content": "Yes. Now name the capital of France (in one sentence)."},
]
AWKWARD = 'Say """{{ .Prompt }}"""\\ \u00a0é\n'  # a system prompt that a Modelfile has to escape
CHATS = TURNS[2:], TURNS, [SYSTEM, *TURNS], [*TURNS[:2], *TURNS]


class Ollama:
    """The client of a server with a folder and a port of its own."""

    def __init__(self, folder):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_HOST": self.host}
        # Its older engine splits text in its own way for tokenizers like SmolLM2's, whatever the
        # Modelfile says.
        self.environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NEW_ENGINE": "1"}

    def command(self, *words):
        return subprocess.run([PROGRAM, *words], env=self.environment, capture_output=True, text=True, check=False)

    def create(self, run, folder):
        assert main(["export", str(run), str(folder)]) == 0
        made = self.command("create", "model", "-f", folder / "Modelfile")
        assert made.returncode == 0, made.stderr

    def ask(self, route, **body):
        body |= {"model": "model", "stream": False, "options": {"temperature": 0, "num_predict": 16, "num_thread": 1}}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.host}/api/{route}", json.dumps(body).encode(), 300) as answer:
            return json.load(answer)

    def rendered(self, chat, **body):
        return self.ask("chat", messages=chat, _debug_render_only=True, **body)["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    ollama = Ollama(folder)
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([PROGRAM, "serve"], env=ollama.environment, stdout=log, stderr=log)
    try:
        while ollama.command("list").returncode:
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.2)
        yield ollama
    finally:
        server.terminate()
        server.wait()


@pytest.mark.real_model
def test_a_trained_model_gets_the_same_tokens_and_gives_the_same_reply(ollama, train, tmp_path):
    overrides = ["model.lora.rank=4", "optimizer.lr=1e-4", "data.as_chat=true"]
    run = train("sft", "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", *overrides)
    out = tmp_path / "out"
    ollama.create(run.output_dir, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert "You are a helpful AI assistant" in ollama.rendered(TURNS)
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=16)[0, len(ids) :]
        answer = ollama.ask("chat", messages=chat)
        assert ollama.rendered(chat) == tokenizer.decode(ids)
        assert answer["prompt_eval_count"] == len(ids)
        assert answer["message"]["content"] == tokenizer.decode(reply, skip_special_tokens=True) != ""
        assert answer["done_reason"] == ("stop" if reply[-1] == tokenizer.eos_token_id else "length")
        # Only this route tells the ids. Its prompt is the whole chat, inside one more user turn.
        wrapped = [{"role": "user", "content": tokenizer.decode(ids)}]
        ids = tokenizer.apply_chat_template(wrapped, add_generation_prompt=True, return_dict=False)
        assert ollama.ask("generate", prompt=wrapped[0]["content"])["context"][: len(ids)] == ids


@pytest.mark.parametrize(
    ("template", "system"),
    [("chatml", None), ("llama3", AWKWARD), ("thinking", AWKWARD), ("inline", None)],
)
@pytest.mark.slow
def test_each_family_of_template_is_rendered_alike(ollama, toy, tmp_path, template, system):
    tokenizer = make_tokenizer(bos=template != "chatml", template=template)
    base = toys.save_model(tmp_path / "base", tokenizer=tokenizer)
    options = {"enable_thinking": False}
    data = {"as_chat": True, "system": system, "max_length": 256, "chat_template_kwargs": options}
    run = minirl.run(toys.config(toy, "sft", tmp_path / "run"), {"model.name": base, "data": data}).output_dir
    ollama.create(run, tmp_path / "out")
    for chat in CHATS:
        opening = [{"role": "system", "content": system}] if system and chat[0] != SYSTEM else []
        expected = tokenizer.apply_chat_template(opening + chat, tokenize=False, add_generation_prompt=True, **options)
        assert ollama.rendered(chat) == expected


def test_a_model_of_plain_text_gets_its_prompt_as_it_is_and_the_runs_stops(ollama, train, tmp_path):
    stops = [".", "\n\n", 'a "b"']
    run = train("grpo", f"rollout.stop={json.dumps(stops)}", "rollout.stop_token_ids=[]")
    ollama.create(run.output_dir, tmp_path / "out")
    assert ollama.rendered(TURNS[:1]) == TURNS[0]["content"]
    lines = [line.split(maxsplit=1) for line in ollama.ask("show")["parameters"].splitlines()]
    assert [json.loads(value) for name, value in lines if name == "stop"][-3:] == stops


@pytest.mark.parametrize(("template", "system"), [("qwen2_5", None), ("qwen3", "Be brief.")])
@pytest.mark.slow
def test_tools_calls_and_results_are_rendered_alike(ollama, toy, tmp_path, template, system):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (template_sweep.installed() / f"{template}.jinja").read_text()
    base = toys.save_model(tmp_path / "base", tokenizer=tokenizer, max_position_embeddings=4096)
    data = {"as_chat": True, "system": system, "max_length": 256}
    run = minirl.run(toys.config(toy, "sft", tmp_path / "run"), {"model.name": base, "data": data}).output_dir
    ollama.create(run, tmp_path / "out")

    properties = {"city": {"type": "string", "description": "Where."}, "unit": {"type": "string", "enum": ["m", "ft"]}}
    parameters = {"type": "object", "properties": properties, "required": ["unit", "city"]}
    functions = [{"name": name, "description": "Measures.", "parameters": parameters} for name in ("tide", "wind")]
    tools = [{"type": "function", "function": function} for function in functions]
    calls = [{"function": {"name": name, "arguments": {"city": "Leith", "unit": "m"}}} for name in ("tide", "wind")]
    results = [{"role": "tool", "content": text} for text in ("3", "4")]
    one = [TURNS[0], {"role": "assistant", "content": "", "tool_calls": calls[:1]}, results[0]]
    two = [SYSTEM, TURNS[0], {"role": "assistant", "content": "Wait.", "tool_calls": calls}, *results]
    for chat in TURNS[:1], one, two, [*two, *TURNS[1:]], [*one, TURNS[2]]:
        opening = [{"role": "system", "content": system}] if system and chat[0] != SYSTEM else []
        expected = tokenizer.apply_chat_template(opening + chat, tools, tokenize=False, add_generation_prompt=True)
        assert ollama.rendered(chat, tools=tools) == expected
