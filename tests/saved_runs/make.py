"""Saves tiny runs in the current format, with the steps that followed them. Run it once for each new format:

.venv/bin/python -m tests.saved_runs.make
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import minirl
from minirl.runs.record import FORMAT
from tests import toys
from tests.data.chat import assistant, system, user
from tests.toy_tokenizers import TEMPLATES
from tests.vision import tiny

USERS_CODE = """
import openai


def solve(base_url, api_key, question):
    http = openai.DefaultHttpxClient(verify=False)
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http)

    def ask(*turns):
        messages = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(turns)]
        return client.chat.completions.create(model="any", messages=messages).choices[0].message.content

    extended = ask(question, ask(question), "Why?")
    forked = ask(f"In short, {extended}")
    return sum(map(ord, forked)) % 7 / 7


class Echo:
    def reset(self):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return "More", sum(map(ord, text)) % 7 / 7, self.turns == 2
"""
_IMAGES = ["model.name=idefics3", "data.path=pictures.jsonl", "data.max_length=256"]
RUNS = {recipe: (recipe, []) for recipe in toys.RECIPES} | {
    "ppo-separate": ("ppo", ["ppo.critic.mode=separate", "ppo.kl_target=0.1", "ppo.kl_horizon=8", "ppo.epochs=2"]),
    "ppo-lora": ("ppo", ["ppo.critic.mode=separate", "model.lora.rank=2", "data.as_chat=true"]),
    "reward-lora": ("reward", ["model.lora.rank=2", "data.as_chat=true"]),
    "new-tokens": ("sft", ["model.lora.rank=2", "model.add_tokens=[Review]"]),
    "several-sources": ("dpo", ["data.path=[pairs.jsonl, {path: chats.jsonl, weight: 1.5}]", "data.system=Hello"]),
    "agent": ("ppo", ["rollout.agent=agent.py:solve", "rewards=null", "data.path=tasks.jsonl", "data.max_length=256"]),
    "environment": ("grpo", ["rollout.environment=agent.py:Echo", "data.as_chat=true", "rollout.max_new_tokens=48"]),
    "images": ("dpo", [*_IMAGES, "model.lora.rank=2", "model.train_vision=projector"]),
    "sampled-images": ("grpo", _IMAGES),
    "experts": ("sft", ["model.name=qwen3_moe", "model.lora.rank=2", "model.activation_offloading=true"]),
    "sharded": ("ppo", ["model.shard=true", "ppo.critic.mode=separate"]),
}
_CHATS, _CALLS = (
    ["data.path=chats.jsonl", "data.max_length=96", "data.overlong=truncate"],
    ["data.path=calls.jsonl", "data.max_length=256"],
)
# What format 1 read or trained otherwise than later ones do. format-1-mended.tar.xz has these as 9a5e07d saved them.
MENDED = {
    "truncated-chat": ("dpo", _CHATS),
    "truncated-prompts": ("grpo", _CHATS),
    "string-arguments": ("sft", _CALLS),
    "inline-results": ("sft", [*_CALLS, "data.chat_template=inline.jinja"]),
    "lora-on-base": ("sft", ["model.name=base", "model.lora.rank=2", "data.as_chat=true", "data.chat_template=model"]),
    "qwen3.5": ("sft", ["model.name=qwen3_5"]),
    "qwen3.5-lora": ("dpo", ["model.name=qwen3_5", "model.lora.rank=2"]),
    "gemma3-lora": ("sft", ["model.name=gemma3", "model.lora.rank=2"]),
}
_SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
_SMALL |= {"tie_word_embeddings": True}


def make_world():
    toys.make_world(Path())
    toys.save_model("model", **_SMALL, num_hidden_layers=1)
    toys.save_base_model("base", **_SMALL, num_hidden_layers=1)
    for family in "qwen3_5", "gemma3":
        toys.save_model(family, family, **_SMALL)
    Path("inline.jinja").write_text(TEMPLATES["inline"])
    chats, calls = [], []
    for n, pair in enumerate(toys.pairs(12)):
        earlier = [user(f"Turn {n}"), assistant("Noted")] * (n % 4)
        reply = {side: [assistant(pair[side] * 4)] for side in ("chosen", "rejected")}
        chats.append({"prompt": [system("Be kind"), *earlier, user(pair["prompt"])], **reply})
        arguments = [f'{{"port": "Leith {n}"}}', {"due": None, "id": n}, {"id": n}][n % 3]
        call = assistant("", tool_calls=[{"type": "function", "function": {"name": "find", "arguments": arguments}}])
        calls.append({"messages": [user(pair["prompt"]), call, {"role": "tool", "content": "7"}, assistant("Seven")]})
    toys.write_rows("chats.jsonl", chats)
    toys.write_rows("calls.jsonl", calls)

    toys.save_model("qwen3_moe", "qwen3_moe", **_SMALL)
    Path("agent.py").write_text(USERS_CODE)
    toys.write_rows("tasks.jsonl", [{"question": pair["prompt"]} for pair in toys.pairs(12)])
    tiny.save(Path("idefics3"), "idefics3")
    for n in range(3):
        tiny.picture(n).save(f"{n}.png")
    toys.write_rows("pictures.jsonl", [pair | {"image": f"{n % 3}.png"} for n, pair in enumerate(toys.pairs(12))])


def begin(name):
    recipe, overrides = (RUNS | MENDED)[name]
    minirl.run(toys.config(Path(), recipe, name), [*overrides, "optimizer.lr=0.01", "data.eval_fraction=0.2"])


def begin_in_two_processes(name):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    root = str(Path(__file__).parents[2])
    subprocess.run([*launcher, "-m", __spec__.name, name], check=True, env=os.environ | {"PYTHONPATH": root})


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive = Path(__file__).resolve().with_name(f"format-{FORMAT}.tar.xz")
    toys.without_report().start()
    # Saved paths are absolute. These must hold wherever the archive is unpacked.
    mock.patch("minirl.config.job.portable", lambda value, rule: value).start()
    mock.patch("minirl.models.source.ModelSource.location", property(lambda source: source.name)).start()
    if "RANK" in os.environ:
        begin(sys.argv[1])
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_world()
        expected = {}
        for name in RUNS | MENDED:
            (begin_in_two_processes if name == "sharded" else begin)(name)
            shutil.copytree(name, "further")
            steps = toys.lines(minirl.run("further/config.yaml", ["train.steps=4", "model.shard=false"]))
            expected[name] = [{k: v for k, v in line.items() if "accuracies" not in k} for line in steps]
            shutil.rmtree("further")
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        with tarfile.open(archive, "x:xz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
