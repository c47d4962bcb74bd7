"""`minirl generate` on a run that has tools."""

import io

import pytest

import minirl
from minirl.cli import main
from minirl.train.setup import Setup
from scripts import template_sweep
from tests import toys
from tests.rollout import worlds
from tests.scripted import ScriptedGenerator
from tests.toy_tokenizers import make_tokenizer

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 20, "b": 22}}\n</tool_call>'


@pytest.fixture(scope="module")
def run(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (template_sweep.installed() / "qwen2_5.jinja").read_text()
    model = toys.save_model(folder / "model", tokenizer=tokenizer, max_position_embeddings=4096)
    overrides = [f"model.name={model}", "data.as_chat=true", "data.max_length=4096", "train.steps=1"]
    overrides += [f"rollout.tools=[{worlds.__name__}:add]", "rollout.stop_token_ids=[]", "train.batch_size=1"]
    with toys.without_report():
        return str(minirl.run(toys.config(toy, "grpo", folder / "run"), overrides).output_dir)


@pytest.fixture(autouse=True)
def a_model_that_calls_the_tools_that_it_sees(run, monkeypatch):
    def script(context, _):
        if "</tool_response>" in context:
            return "It is " + context.rpartition("<tool_response>")[2].split()[0]
        return CALL if '"description": "Adds."' in context else "No tools"

    monkeypatch.setattr(Setup, "_engine", lambda self, policy: ScriptedGenerator(script, end="<|im_end|>"))
    monkeypatch.setenv("COLUMNS", "400")


@pytest.mark.parametrize("form", [["Sum"], [], ["--prompts", "rows.jsonl"]])
@pytest.mark.parametrize("flag", [[], ["--tools"]])
def test_the_model_sees_the_runs_tools_and_they_are_run_on_request(run, form, flag, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    toys.write_rows("rows.jsonl", [{"prompt": "Sum"}])
    monkeypatch.setattr("sys.stdin", io.StringIO("Sum\n"))
    assert main(["generate", run, *form, *flag, "--max-new-tokens=300"]) == 0
    shown, notes = capsys.readouterr()
    assert "add" in shown
    assert ("It is 42" in shown) == bool(flag) == ("--tools" not in notes)


def test_in_a_chat_the_user_types_a_calls_result(run, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Sum\n7\n"))
    assert main(["generate", run]) == 0
    shown, notes = capsys.readouterr()
    assert shown == f"{CALL}\nIt is 7\n"
    assert "type the result of add" in notes
