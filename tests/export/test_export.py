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
from minirl.cli import main
from minirl.export import proof
from scripts import template_sweep
from tests import toys
from tests.mock_hub import MockHub


def export(run, folder, *flags):
    return main(["export", str(run), str(folder), *flags])


def train_sft(toy, folder, *overrides):
    with toys.without_report():
        return minirl.run(toys.config(toy, "sft", folder / "run"), overrides).output_dir


@pytest.fixture(scope="module")
def full_run(toy, tmp_path_factory):
    """A run that trained all its weights. No test changes it."""
    return train_sft(toy, tmp_path_factory.mktemp("full"), "optimizer.lr=1e-2")


@pytest.fixture(scope="module")
def lora_run(toy, tmp_path_factory):
    """A run whose adapters matter. No test changes it."""
    return train_sft(toy, tmp_path_factory.mktemp("lora"), "model.lora.rank=2", "optimizer.lr=3e-2")


@pytest.mark.parametrize(
    ("run", "name", "dtype"),
    [
        ("full_run", "fp32", torch.float32),
        ("lora_run", "fp32", torch.float32),
        ("lora_run", "bf16", torch.bfloat16),
        ("full_run", "fp16", torch.float16),
    ],
)
def test_the_weights_have_the_dtype_and_the_gap_is_reported(request, tmp_path, capsys, run, name, dtype):
    out = tmp_path / "out"
    assert export(request.getfixturevalue(run), out, "--dtype", name) == 0
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == dtype
    shown = capsys.readouterr().out
    mean_gap = float(re.search(r"a mean of (\S+) ", shown)[1])
    assert (mean_gap < 2e-6) == (name == "fp32")
    assert "the same tokens for 3 conversations" in shown


def test_converters_find_their_files_and_keys_and_the_card_has_the_licence(train, tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
    base = toys.save_model(tmp_path / "base", rope_parameters=rope)
    (base / "tokenizer.model").write_bytes(b"pieces")
    (base / "LICENSE").write_text("terms")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: own-terms\n---\n")
    run = train("dpo", f"model.name={base}", "model.lora.rank=2", "data.eval_fraction=0.3")
    out = tmp_path / "out"
    assert export(run.output_dir, out) == 0

    assert (out / "tokenizer.model").read_bytes() == b"pieces"
    assert (out / "LICENSE").read_text() == "terms"
    config = json.loads((out / "config.json").read_text())
    assert config["rope_theta"] == 500
    assert config["rope_scaling"]["factor"] == 2
    assert config["torch_dtype"] == "float32"
    tokenizer_config = json.loads((out / "tokenizer_config.json").read_text())
    assert tokenizer_config["chat_template"] == AutoTokenizer.from_pretrained(base).chat_template
    card = (out / "README.md").read_text()
    for text in ("license: other\n", "`own-terms`", "| eval | accuracy | 3 |", "dpo.beta: "):
        assert text in card


def test_a_rewards_arguments_stay_out_of_the_card(train, tmp_path):
    judge = tmp_path / "judge.py"
    judge.write_text("def make(key):\n    return lambda completions: list(map(len, completions))\n")
    run = train("grpo", f"rewards.judge.function={judge}:make", "rewards.judge.args.key=s3cret")
    card = (run.output_dir / "policy" / "README.md").read_text()
    assert "rewards.judge.function: judge.py:make" in card
    assert "s3cret" not in card


def test_names_stay_text_in_the_card_and_on_the_terminal(toy, tmp_path, capsys):
    base = shutil.copytree(toy / "model", tmp_path / "${base}")
    rows = toys.write_rows(tmp_path / "`<img src=x>`\x1b[2J.jsonl", toys.pairs())
    reward = {"function": f"{toy}/rewards.py:low_ids"}
    tree = toys.config(toy, "grpo", tmp_path / "run")
    tree["rewards"] = {"[a](b)\x1b[2J": reward, "other": dict(reward)}
    tree["model"] = {"name": str(base).replace("${", "\\${"), "lora": {"rank": 2}}
    tree["data"] = {"path": str(rows), "eval_fraction": 0.3}
    assert export(minirl.run(tree).output_dir, tmp_path / "out") == 0

    card = (tmp_path / "out/README.md").read_text()
    assert "\x1b" not in card + "".join(capsys.readouterr())
    tokens = []
    for block in MarkdownIt("commonmark").enable("table").parse(card):
        tokens += block.children or []
    assert {token.type for token in tokens} <= {"text", "code_inline", "softbreak"}
    assert any("[a](b)" in token.content for token in tokens)
    assert any("`<img src=x>`" in token.content for token in tokens)


def lose_the_adapters(folder, toy):
    shutil.copy(toy / "model" / "model.safetensors", folder)


def lose_the_template(folder, toy):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lose_the_adapters, "does not reload"), (lose_the_template, "renders")],
)
def test_an_export_that_is_not_the_trained_model_is_refused(
    lora_run, toy, tmp_path, monkeypatch, capsys, damage, message
):
    prove = proof.prove

    def prove_after_damage(source, trained, options, folder, **keywords):
        damage(folder, toy)
        return prove(source, trained, options, folder, **keywords)

    monkeypatch.setattr(proof, "prove", prove_after_damage)
    assert export(lora_run, tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_weights_beyond_fp16_are_refused(full_run, tmp_path, capsys):
    run = shutil.copytree(full_run, tmp_path / "run")
    path = run / "policy" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.norm.weight"].fill_(1e6)
    save_file(tensors, path)
    assert export(run, tmp_path / "out", "--dtype", "fp16") == 2
    assert "model.norm.weight has values that are too large" in capsys.readouterr().err


def test_a_template_that_no_modelfile_can_follow_is_warned_of(train, tmp_path, capsys):
    template = tmp_path / "numbered.jinja"
    template.write_text(
        "{% for m in messages %}{{ loop.index }}{{ m.role }}: {{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}{{ messages | length + 1 }}assistant: {% endif %}"
    )
    run = train("sft", "data.as_chat=true", f"data.chat_template={template}")
    assert export(run.output_dir, tmp_path / "out") == 0
    assert "the Modelfile's template differs from the model's own" in capsys.readouterr().err


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path / "hub").serving() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield hub


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_a_push_sends_every_file_and_is_private_by_default(full_run, hub, tmp_path, flags):
    for folder in (tmp_path / "first", tmp_path / "again"):
        assert export(full_run, folder, "--push", "me/model", *flags) == 0
        assert hub.private == {"me/model": not flags}
        written = {path.name: path.read_bytes() for path in folder.iterdir()}
        assert hub.uploads.pop("me/model") == written


def test_nothing_goes_to_a_public_repository_unasked(full_run, hub, tmp_path, capsys):
    hub.private["me/open"] = False
    assert export(full_run, tmp_path / "out", "--push", "me/open") == 1
    assert "is public" in capsys.readouterr().err
    assert not hub.uploads


def test_a_failed_push_keeps_the_export(full_run, hub, tmp_path, capsys):
    hub.refusals["/repos/create"] = (401, None)
    assert export(full_run, tmp_path / "out", "--push", "me/model") == 1
    assert f"hf upload me/model {tmp_path / 'out'} --private" in capsys.readouterr().err
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert not hub.uploads


@pytest.mark.parametrize("flags", [["--push", "no owner"], ["--public"]])
def test_wrong_flags_are_refused_before_anything_is_written(full_run, hub, tmp_path, flags):
    assert export(full_run, tmp_path / "out", *flags) == 2
    assert not (tmp_path / "out").exists()


def test_a_push_is_not_shadowed_by_an_old_adapter(full_run, hub, tmp_path, capsys):
    hub.private["me/old"] = True
    hub.uploads["me/old"] = {"adapter_config.json": b"{}"}
    assert export(full_run, tmp_path / "out", "--push", "me/old") == 1
    assert "holds adapter_config.json" in capsys.readouterr().err
    assert hub.uploads == {"me/old": {"adapter_config.json": b"{}"}}


def test_a_push_needs_no_right_to_create(full_run, hub, tmp_path):
    hub.private["me/empty"] = True
    hub.refusals["/repos/create"] = (403, None)
    assert export(full_run, tmp_path / "out", "--push", "me/empty") == 0
    assert "model.safetensors" in hub.uploads["me/empty"]


def test_a_chained_runs_card_names_the_first_model_and_the_runs_between(train, toy):
    first = train("sft", out="first").output_dir
    second = train("dpo", f"model.name={first}/policy", out="second").output_dir
    card = (train("kto", f"model.name={second}/policy").output_dir / "policy/README.md").read_text()
    earlier = "".join(f"- Earlier run: `{recipe}` on `pairs.jsonl`\n" for recipe in ("sft", "dpo"))
    assert "# model: policy model trained with kto" in card
    assert "- Base: `model`" in card
    assert earlier in card
    assert str(toy) not in card


def test_an_export_parses_its_own_tool_calls(train, tmp_path):
    template = template_sweep.installed() / "qwen2_5.jinja"
    run = train("sft", "data.as_chat=true", f"data.chat_template={template}", "data.max_length=256")
    assert export(run.output_dir, tmp_path / "out") == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    prompt = tokenizer.apply_chat_template(
        chat[:1], tools=template_sweep.TOOLS, add_generation_prompt=True, return_dict=False
    )
    whole = tokenizer.apply_chat_template(chat, tools=template_sweep.TOOLS, return_dict=False)
    assert tokenizer.parse_response(whole[len(prompt) : -1], prefix=prompt) == {
        "role": "assistant",
        "tool_calls": [call],
    }
