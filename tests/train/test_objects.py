"""Rows, models and functions that are passed as Python objects, as from a notebook."""

import asyncio
import json
import shutil
from pathlib import Path

import datasets
import nbformat
import numpy as np
import peft
import pytest
import torch
from nbclient import NotebookClient
from transformers import AutoModelForCausalLM, AutoTokenizer

import minirl
from minirl import InputError
from minirl.cli import main
from tests import toys
from tests.train.cases import for_release

NOTEBOOK = Path(__file__).parents[2] / "docs" / "notebook.ipynb"


def bare(toy, recipe, out):
    """A config that names no model, data or reward."""
    config = toys.config(toy, recipe, out)
    del config["model"]["name"], config["data"]["path"]
    config.pop("rewards", None)
    return config


@pytest.mark.parametrize(("as_rows", "lora"), [(list, 0), (datasets.Dataset.from_list, 2)])
def test_objects_train_and_resume_as_files_do(train, toy, tmp_path, as_rows, lora):
    held_out = toys.pairs(14)[10:]
    (path := tmp_path / "held_out.json").write_text(json.dumps(held_out))
    whole = train("grpo", "train.steps=3", f"model.lora.rank={lora}", f"data.eval_path={path}", out="files")
    model = AutoModelForCausalLM.from_pretrained(toy / "model")
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for steps in 1, 3:  # each time with new objects, as after a restart of the kernel
        low = lambda completion_ids: [sum(id < 128 for id in ids) / len(ids) for ids in completion_ids]  # noqa: E731
        changes = {"train.steps": steps, "model.lora.rank": lora, "rewards.low.function": low}
        objects = {"data": as_rows(toys.pairs()), "eval_data": as_rows(held_out), "model": model}
        run = minirl.run(bare(toy, "grpo", tmp_path / "run"), changes, **objects).output_dir
    toys.assert_same_run(whole.output_dir, run)
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert len(list((run / "inputs").iterdir())) == 3
    assert minirl.evaluate(run)[0]["after"] == minirl.evaluate(whole.output_dir)[0]["after"]


def test_changed_objects_are_refused_and_leave_nothing_behind(toy, tmp_path):
    config, model = bare(toy, "sft", tmp_path / "run"), AutoModelForCausalLM.from_pretrained(toy / "model")
    run = minirl.run(config, data=toys.pairs(), model=model).output_dir
    kept = sorted((run / "inputs").iterdir())
    with pytest.raises(InputError, match=r"data\.path: not what it was"):
        minirl.run(config, data=toys.pairs(9), model=model)
    model.lm_head.weight.data += 1
    with pytest.raises(InputError, match=r"model\.name: not what it was"):
        minirl.run(config, data=toys.pairs(), model=model)
    assert sorted((run / "inputs").iterdir()) == kept
    assert minirl.run(run, ["train.steps=3"]).step == 3  # the folder alone is enough


def test_a_tokenizer_may_be_given_beside_a_named_model(toy, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(toy / "model")
    tokenizer.chat_template = "{# mine #}" + tokenizer.chat_template
    run = minirl.run(toys.config(toy, "sft", tmp_path / "run"), tokenizer=tokenizer).output_dir
    assert AutoTokenizer.from_pretrained(run / "policy").chat_template == tokenizer.chat_template


def test_a_value_in_a_mapping_of_overrides_is_not_parsed(toy, tmp_path):
    config = toys.config(toy, "sft", tmp_path / "run")
    assert minirl.config.load(config, {"data.system": "null"}).config.data.system == "null"
    assert minirl.config.load(config, ["data.system=null"]).config.data.system is None


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"data": ["a text"]}, r"data\[0\] must be a dict"),
        ({"data": [{"text": "a", "n": np.int64(1)}, {"text": "b", "n": object()}]}, r"data\[1\] cannot be saved"),
        ({"data": []}, "has no rows"),
        ({"eval_data": datasets.DatasetDict()}, "Choose a split"),
        ({"model": torch.nn.Linear(1, 1)}, "must be a transformers model"),
        ({"model": peft.get_peft_model(toys.make_model(), peft.LoraConfig())}, "merge_and_unload"),
        ({"model": toys.make_model()}, "pass its tokenizer"),
        ({"tokenizer": 3}, "must be a transformers tokenizer"),
    ],
)
def test_refusals(toy, tmp_path, objects, message):
    with pytest.raises(InputError, match=message):
        minirl.run(toys.config(toy, "sft", tmp_path / "runs" / "run"), **objects)
    assert not (tmp_path / "runs").exists()


def test_another_process_is_told_to_pass_the_function_again(toy, tmp_path, capsys):
    changes = {"rewards.low": lambda completions: list(map(len, completions)), "data.eval_fraction": 0.2}
    run = minirl.run(toys.config(toy, "grpo", tmp_path / "run"), changes).output_dir
    # A reference to an object names its process, so this is the record as another would have left it.
    record = run / "run.json"
    record.write_text(record.read_text().replace("<python>:", "<python>:another-"))
    shutil.rmtree(run / "checkpoints")
    assert main(["eval", str(run)]) == 2
    assert "rewards.low.function was the Python object <lambda>, in another process" in capsys.readouterr().err


def test_an_async_reward_inside_a_running_event_loop(toy, tmp_path):
    async def seven(completions):
        await asyncio.sleep(0)
        return [7] * len(completions)

    async def cell():
        return minirl.run(toys.config(toy, "grpo", tmp_path / "run"), {"rewards.low": seven})

    assert asyncio.run(cell()).metrics["reward"] == 7


def execute(notebook, folder):
    """In a real kernel of this Python. Returns all that the cells printed."""
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": folder}}, timeout=900).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [1, *for_release(2)])
def test_a_run_in_a_kernel_resumes_exactly(train, toy, tmp_path, kernels):
    cell = """
import asyncio, minirl, transformers
asyncio.get_running_loop()
async def low(completion_ids):
    return [sum(id < 128 for id in ids) / len(ids) for ids in completion_ids]
model = transformers.AutoModelForCausalLM.from_pretrained({model!r})
minirl.run({config}, {{"train.steps": {steps}, "rewards.low": low}}, data={rows}, model=model)
"""
    given = {"model": str(toy / "model"), "config": bare(toy, "grpo", "run"), "rows": toys.pairs()}
    first, second = (nbformat.v4.new_code_cell(cell.format(**given, steps=steps)) for steps in (1, 3))
    for cells in [[first, second]] if kernels == 1 else [[first], [second]]:
        printed = execute(nbformat.v4.new_notebook(cells=cells), tmp_path)
    assert "has changed" not in printed
    assert "resuming from" in printed
    toys.assert_same_run(tmp_path / "run", train("grpo", "train.steps=3", out="files").output_dir)


@pytest.mark.real_model
@pytest.mark.slow
def test_the_shipped_notebook_runs_and_its_model_gets_better(tmp_path):
    assert "resuming from" in execute(nbformat.read(NOTEBOOK, 4), tmp_path)
    table = json.loads((tmp_path / "runs" / "notebook" / "evaluation.json").read_text())
    assert (table[0]["metric"], table[0]["verdict"]) == ("reward", "better")


def test_a_fault_in_given_rows_names_the_argument_and_no_file(toy, tmp_path):
    with pytest.raises(InputError, match="the rows given as data") as caught:
        minirl.run(toys.config(toy, "dpo", tmp_path / "run"), data=[{"prompt": "a"}])
    assert "inputs" not in str(caught.value)
