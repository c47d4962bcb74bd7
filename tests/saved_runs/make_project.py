"""Saves a project whose runs leave their settings to the defaults, as a release makes them, with the steps that follow.

PYTHONPATH=RELEASE .venv/bin/python tests/saved_runs/make_project.py NEW_FOLDER

The records hold that folder's absolute path, so wherever the archive is unpacked, the project has moved.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import transformers

import minirl
from minirl.runs import checkpoints
from tests import toys
from tests.data.chat import assistant, system, user
from tests.saved_runs.make import anonymous
from tests.toy_tokenizers import TEMPLATES

CODE = """
class Echo:
    def reset(self, **row):
        self.turns = 0
        return " Say more."

    def step(self, text):
        self.turns += 1
        return "Again", len(text) % 3 / 2, self.turns == 2


def make(strict, code, version, api_key):
    salt = len(repr([strict, code, version]))
    return lambda completion_ids: [sum(ids) % salt for ids in completion_ids]
"""
SHARED = "model: {name: model}\ntrain: {steps: 2, batch_size: 2}\noptimizer: {lr: 0.01}\neval: {samples: 0}\n"
CONFIGS = {
    "distill": "recipe: distill\ndata: {path: pairs.jsonl, eval_fraction: 0.2}\ndistill: {teacher: teacher}",
    "episodes": """recipe: grpo
data: {path: pairs.jsonl, as_chat: true, eval_fraction: 0.2}
grpo: {group_size: 2}
rollout: {environment: tasks.py:Echo, stop: [a, e, i, o]}""",
    "truncated": "recipe: dpo\ndata: {path: long.jsonl, eval_fraction: 0.2}",
    "misread": """recipe: sft
data:
  eval_path: marked.jsonl
  chat_template: no_tools.jinja
  chat_template_kwargs: {enable_thinking: no}
  path:
    - marked.jsonl
    - {path: history.jsonl, columns: {prompt: query, completion: response}}
    - {path: classes.csv, columns: {prompt: text, completion: label_text}}
    - rendered.jsonl""",
    "args": """recipe: ppo
data: {path: pairs.jsonl, eval_fraction: 0.2}
rewards:
  salted:
    function: tasks.py:make
    args: {strict: no, code: '007', version: '1.10', api_key: "${oc.env:SOME_KEY}"}""",
    "inputs": "recipe: sft\ndata: {eval_fraction: 0.2}",
}


def objects(name):
    """What the run is given besides its config."""
    if name != "inputs":
        return {}
    return {"data": toys.pairs(), "model": transformers.AutoModelForCausalLM.from_pretrained("model")}


def make_files():
    small = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"tie_word_embeddings": True, "num_hidden_layers": 1}
    toys.save_model("model", **small)
    toys.save_model("teacher", seed=1, **small)
    Path("tasks.py").write_text(CODE)
    toys.write_rows("pairs.jsonl", toys.pairs())
    long = [
        pair | {"prompt": [system("Be kind"), user("7" * 40 * n), assistant("Noted"), user(pair["prompt"])]}
        for n, pair in enumerate(toys.pairs())
    ]
    toys.write_rows("long.jsonl", [row | {"chosen": row["chosen"] + "8" * 30 * n} for n, row in enumerate(long)])
    call = assistant("", tool_calls=[{"type": "function", "function": {"name": "find", "arguments": {}}}])
    chats = [[user("One"), assistant("Wrong", loss=False), user("Two"), assistant("Right")], [user("Three"), call]]
    toys.write_rows("marked.jsonl", [{"messages": messages} for messages in chats])
    toys.write_rows("history.jsonl", [{"query": "Four", "response": " Five", "history": [["Six", "Seven"]]}])
    Path("classes.csv").write_text("text,label,label_text\nFine,1, good\nDull,0, bad\n")
    toys.write_rows("rendered.jsonl", [{"text": "<|im_start|>user\nEight<|im_end|>\n<|im_start|>assistant\nNine"}])
    template = TEMPLATES["chatml"].replace("m.tool_calls", "m.nothing")
    Path("no_tools.jinja").write_text("{% if enable_thinking %}Think.{% endif %}" + template)


def main():
    archive = Path(__file__).resolve().with_name(f"project-{checkpoints.FORMAT}.tar.xz")
    toys.without_report().start()
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ["SOME_KEY"] = "first"
    make_files()
    expected = {}
    for name, text in CONFIGS.items():
        Path(f"{name}.yaml").write_text(f"{SHARED}{text}\n")
        minirl.run(f"{name}.yaml", **objects(name))
        further = minirl.run(f"{name}.yaml", ["train.steps=4", "output_dir=further"], **objects(name))
        expected[name] = [{k: v for k, v in line.items() if "accuracies" not in k} for line in toys.lines(further)]
        shutil.rmtree("further")
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(archive, "x:xz") as tar:
        for path in sorted(Path().iterdir()):
            tar.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
