"""Follows each page of the manual from top to bottom, with tiny models in the place of those from the hub."""

import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml

from minirl import cli
from minirl.config import load
from scripts import template_sweep
from tests import toys
from tests.toy_tokenizers import make_tokenizer
from tests.vision import tiny

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
STATEMENT = re.compile(r"[^\n]*<<'EOF'\n.*?\nEOF\n|(?:[^\n]*\\\n)*[^\n]+\n", re.DOTALL)
# These install, measure or serve. Other tests run Ollama, torchrun and the scripts.
NOT_RUN = ("source ", "pip ", "ollama ", "lm_eval ", "scripts/", "python scripts/", "python -m ", ".venv/bin/python ")
SHORT = ["train.steps=2", "train.batch_size=2", "data.limit=12"]

BASE = {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "data": {"path": "chats.jsonl", "eval_fraction": 0.2}}
ONLINE = BASE | {
    "recipe": "grpo",
    "data": BASE["data"] | {"path": "problems.jsonl", "as_chat": True},
    "rollout": {"max_new_tokens": 8},
    "grpo": {"group_size": 2},
    "rewards": {"low": {"function": "rewards.py:low_ids"}},
}
# What a page takes its reader to have already: the config that its fragments go into, and commands given before.
CONFIGS = {
    "agents.md": ONLINE,
    "episodes.md": ONLINE | {"model": {"name": "calls-tools"}},
    "evaluation.md": ONLINE | {"data": BASE["data"] | {"path": "rows.jsonl"}},
    "export.md": ONLINE | {"data": BASE["data"] | {"path": "rows.jsonl"}},
    "recipes.md": {key: ONLINE[key] for key in ("model", "data", "rollout")},
    "rewards.md": ONLINE,
    "configs.md": {},
}
BEFORE = {
    "data.md": ["minirl cp dpo/sentiment dpo.yaml"],
    "evaluation.md": [f"minirl run mine.yaml output_dir=runs/{name}" for name in ("mine", "low-lr", "high-lr")],
    "export.md": ["minirl run mine.yaml"],
    "models.md": ["minirl run mine.yaml model.lora.rank=2"],
    "watching.md": ["minirl run ppo/sentiment", "minirl run grpo/sentiment"],
}
# The files that a page's Python blocks are, in turn.
MODULES = {"agents.md": ["my_agent.py"], "episodes.md": ["my_env.py", "my_tools.py"], "rewards.md": ["my_rewards.py"]}
NEEDS_A_SERVER = "owner/name", "revision:", "http://"  # such settings are only loaded


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    long = {"max_position_embeddings": 2048}
    toys.save_model(folder / "distilbert/distilgpt2", "gpt2", **long)
    toys.save_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", **long)
    toys.save_model(folder / "HuggingFaceTB/SmolLM2-360M-Instruct", seed=1, **long)
    calling = make_tokenizer()
    calling.chat_template = (template_sweep.installed() / "qwen3.jinja").read_text()
    toys.save_model(folder / "calls-tools", tokenizer=calling, **long)
    toys.save_base_model(folder / "HuggingFaceTB/SmolLM2-135M", **long)
    tiny.save(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    classifier = folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    toys.save_model(classifier, kind="AutoModelForSequenceClassification", **labels, **long)
    for name in "docs", "configs":
        (folder / name).symlink_to(ROOT / name)
    shutil.copy(ROOT / "docs/judge.py", folder)
    (folder / "rewards.py").write_text(toys.REWARDS)
    problems = [{"question": f"{n} + 1?", "context": "Sums.", "answer": str(n + 1), "secret": n} for n in range(10)]
    toys.write_rows(folder / "problems.jsonl", [row | {"prompt": row["question"]} for row in problems])
    toys.write_rows(folder / "pairs.jsonl", toys.pairs())
    toys.write_rows(folder / "rows.jsonl", [{"prompt": row["prompt"]} for row in toys.pairs()])
    toys.write_rows(folder / "test.jsonl", [{"prompt": row["question"]} for row in problems])
    chats = [[{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "4"}] for row in problems]
    toys.write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    (folder / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(f"No. {n},yes,no\n" for n in range(10)))
    (folder / "wiki.txt").write_text("\n\n".join(row["prompt"] for row in toys.pairs()))
    return folder


def give(command):
    if command.startswith(NOT_RUN):
        for script in re.findall(r"scripts/\S+", command):
            assert (ROOT / script).exists(), command
        return
    if not command.startswith(("minirl ", "torchrun ")):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-ec", command], check=True, env=os.environ | {"PATH": path})
        return
    words = shlex.split(command.replace("\\\n", " "), comments=True)
    words = words[words.index("minirl") + 1 :]  # what torchrun would start, as one process
    if words[0] in ("run", "tune", "check"):
        words += SHORT
    if words[0] == "generate":
        words.append("--max-new-tokens=8")
    assert cli.main(words) == 0, command


def try_settings(text, base):
    tree = yaml.safe_load(text)
    tree = base | {key: base.get(key, {}) | part if isinstance(part, dict) else part for key, part in tree.items()}
    if "prompt_template" in text:  # the fragment shows two alternatives
        del tree["data"]["columns"]["prompt"]
        tree["data"]["path"] = "problems.jsonl"
    if any(sign in text for sign in NEEDS_A_SERVER):
        load(tree, [])
    else:
        Path("fragment.yaml").write_text(yaml.safe_dump(tree))
        give("minirl run fragment.yaml")
        shutil.rmtree("runs/fragment")


@pytest.mark.with_report
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if re.search("```(bash|yaml|python)", text)])
def test_a_page_works_as_written(name, clone, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(clone, tmp_path / "clone", symlinks=True))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    blocks, base = BLOCK.findall(PAGES[name]), CONFIGS.get(name, BASE | {"recipe": "sft"})
    Path("mine.yaml").write_text(yaml.safe_dump(base))
    for command in BEFORE.get(name, []):
        give(command)
    if name in MODULES:
        for module, code in zip(MODULES[name], [code for kind, code in blocks if kind == "python"], strict=True):
            Path(module).write_text(code)
    given = {"peft": peft, "transformers": transformers, "inputs": {"input_ids": torch.tensor([[1, 2]])}}
    for kind, text in blocks:
        if kind == "bash":
            for command in STATEMENT.findall(text):
                give(command)
        elif kind == "yaml":
            try_settings(text, base)
        elif kind == "python":
            Path("block.py").write_text("from minirl.recipe import *\n" * (name == "custom-recipes.md") + text)
            given = runpy.run_path("block.py", given)
        else:
            assert kind == "text"


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_lead_somewhere(name):
    folder = ROOT if name == "README.md" else ROOT / "docs"
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[name])):
        assert (folder / path).exists(), path
        assert not anchor or anchor in anchors(PAGES[Path(path or name).name]), f"{path}#{anchor}"
