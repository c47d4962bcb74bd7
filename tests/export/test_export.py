"""What an export holds, that its checks can fail, and its upload."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import constants
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import minirl
from minirl.cli import export as command
from minirl.cli import main
from tests import toys
from tests.mock_hub import MockHub


def export(run, folder, *flags):
    return main(["export", str(run), str(folder), *flags])


def mean_gap(shown):
    return float(re.search(r"a mean of (\S+) ", shown)[1])


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize(("name", "dtype"), command.DTYPES.items())
def test_the_weights_have_the_dtype_and_the_gap_is_reported(train, tmp_path, capsys, name, dtype, lora):
    run = train("sft", f"model.lora.rank={lora}", "optimizer.lr=1e-2").output_dir
    assert export(run, tmp_path / "out", "--dtype", name) == 0
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype
    shown = capsys.readouterr().out
    assert (mean_gap(shown) < 2e-6) == (name == "fp32")
    assert "the same tokens for 3 conversations" in shown


def test_converters_find_their_files_and_keys_and_the_card_has_the_licence(train, tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
    base = toys.save_model(tmp_path / "base", rope_parameters=rope)
    (base / "tokenizer.model").write_bytes(b"pieces")
    (base / "LICENSE").write_text("terms")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: own-terms\n---\n")
    run = train("dpo", f"model.name={base}", "model.lora.rank=2", "data.eval_fraction=0.3").output_dir
    out = tmp_path / "out"
    assert export(run, out) == 0
    assert [(out / name).read_bytes() for name in ("tokenizer.model", "LICENSE")] == [b"pieces", b"terms"]
    config, tokenizer = (json.loads((out / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["torch_dtype"]) == (500, 2, "float32")
    assert tokenizer["chat_template"] == AutoTokenizer.from_pretrained(base).chat_template
    card = (out / "README.md").read_text()
    assert all(each in card for each in ("license: other\n", "`own-terms`", "| eval | accuracy | 3 |", "dpo.beta: "))


def test_a_rewards_arguments_stay_out_of_the_card(train, tmp_path):
    (tmp_path / "judge.py").write_text("def make(key):\n    return lambda completions: list(map(len, completions))\n")
    run = train("grpo", f"rewards.judge.function={tmp_path}/judge.py:make", "rewards.judge.args.key=s3cret").output_dir
    card = (run / "policy" / "README.md").read_text()
    assert "rewards.judge.function: judge.py:make" in card
    assert "s3cret" not in card


def lose_the_adapters(folder, toy):
    shutil.copy(toy / "model" / "model.safetensors", folder)


def lose_the_template(folder, toy):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")


@pytest.mark.parametrize(("fault", "message"), [(lose_the_adapters, "does not reload"), (lose_the_template, "renders")])
def test_an_export_that_is_not_the_trained_model_is_refused(train, toy, tmp_path, monkeypatch, capsys, fault, message):
    run, write = train("sft", "model.lora.rank=2", "optimizer.lr=3e-2").output_dir, command.write
    monkeypatch.setattr(command, "write", lambda *given: (write(*given), fault(given[3], toy)))
    assert export(run, tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_weights_beyond_fp16_are_refused(train, tmp_path, capsys):
    path = train("sft").output_dir / "policy" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"model.norm.weight": torch.full_like(tensors["model.norm.weight"], 1e6)}, path)
    assert export(path.parents[1], tmp_path / "out", "--dtype", "fp16") == 2
    assert "model.norm.weight has values that are too large" in capsys.readouterr().err


def test_a_template_that_no_modelfile_can_follow_is_warned_of(train, tmp_path, capsys):
    turns = "{% for m in messages %}{{ loop.index }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "t.jinja").write_text(
        turns + "{% if add_generation_prompt %}{{ messages | length + 1 }}assistant: {% endif %}"
    )
    run = train("sft", "data.as_chat=true", f"data.chat_template={tmp_path}/t.jinja").output_dir
    assert export(run, tmp_path / "out") == 0
    assert "the Modelfile's template differs from the model's own" in capsys.readouterr().err


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path / "hub").serving() as hub:
        for name, value in ("ENDPOINT", hub.url), ("HF_HUB_OFFLINE", False), ("HF_HUB_DISABLE_XET", True):
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield hub


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_a_push_sends_every_file_and_is_private_by_default(train, hub, tmp_path, flags):
    run = train("sft").output_dir
    for folder in tmp_path / "first", tmp_path / "again":
        assert export(run, folder, "--push", "me/model", *flags) == 0
        assert hub.private == {"me/model": not flags}
        assert hub.uploads.pop("me/model") == {path.name: path.read_bytes() for path in folder.iterdir()}


def test_nothing_goes_to_a_public_repository_unasked_and_a_failed_push_keeps_the_export(train, hub, tmp_path, capsys):
    run, hub.private["me/open"] = train("sft").output_dir, False
    assert export(run, tmp_path / "open", "--push", "me/open") == 1
    assert "is public" in capsys.readouterr().err
    hub.refusals["/repos/create"] = 401, None
    assert export(run, tmp_path / "out", "--push", "me/model") == 1
    assert f"hf upload me/model {tmp_path / 'out'} --private" in capsys.readouterr().err
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert not hub.uploads
    assert export(run, tmp_path / "none", "--push", "no owner") == export(run, tmp_path / "none", "--public") == 2
    assert not (tmp_path / "none").exists()


def test_a_push_needs_no_right_to_create_and_is_not_shadowed_by_an_old_adapter(train, hub, tmp_path, capsys):
    run = train("sft").output_dir
    hub.private |= {"me/old": True, "me/empty": True}
    hub.uploads["me/old"] = {"adapter_config.json": b"{}"}
    hub.refusals["/repos/create"] = 403, None
    assert export(run, tmp_path / "old", "--push", "me/old") == 1
    assert "holds adapter_config.json" in capsys.readouterr().err
    assert hub.uploads == {"me/old": {"adapter_config.json": b"{}"}}
    assert export(run, tmp_path / "new", "--push", "me/empty") == 0
    assert "model.safetensors" in hub.uploads["me/empty"]


def test_names_stay_text_in_the_card_and_on_the_terminal(train, toy, tmp_path, capsys):
    base = shutil.copytree(toy / "model", tmp_path / "${base}")
    rows = toys.write_rows(tmp_path / "`<img src=x>`\x1b[2J.jsonl", toys.pairs())
    reward = {name: {"function": f"{toy}/rewards.py:low_ids"} for name in ("[a](b)\x1b[2J", "other")}
    tree = toys.config(toy, "grpo", tmp_path / "run") | {"rewards": reward}
    tree["model"] = {"name": str(base).replace("${", "\\${"), "lora": {"rank": 2}}
    tree["data"] = {"path": str(rows), "eval_fraction": 0.3}
    assert export(minirl.run(tree).output_dir, tmp_path / "out") == 0
    card = (tmp_path / "out/README.md").read_text()
    assert "\x1b" not in card + "".join(capsys.readouterr())
    tokens = [child for token in MarkdownIt("commonmark").enable("table").parse(card) for child in token.children or ()]
    assert {token.type for token in tokens} <= {"text", "code_inline", "softbreak"}
    assert any("[a](b)" in token.content for token in tokens)
    assert any("`<img src=x>`" in token.content for token in tokens)
