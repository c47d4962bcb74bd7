import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from minirl.chat.format import ChatFormat
from minirl.cli import main
from tests import toys
from tests.toy_tokenizers import TEMPLATES, make_tokenizer

GREEDY = "--temperature=0", "--max-new-tokens=12"


@pytest.fixture
def config(toy, tmp_path):
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(toys.config(toy, "ppo", tmp_path / "run")))
    return str(tmp_path / "mine.yaml")


def test_the_quick_commands_import_nothing_heavy(tmp_path):
    script = (
        "import sys; from minirl.cli import main, make_parser; make_parser().format_help(); main(['ls']); "
        "main(['cp', 'dpo/sentiment']); sys.exit(bool({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "ppo/sentiment" in done.stdout


def test_a_copied_config_finds_its_bundled_data_and_is_not_overwritten(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["cp", "dpo/sentiment", "new/mine.yaml"]) == 0
    assert main(["check", "new/mine.yaml", f"model.name={toy}/model"]) == 0
    assert "400" in capsys.readouterr().out
    assert main(["cp", "dpo/sentiment", "new/mine.yaml"]) == main(["cp", "dpo/nothing"]) == 2


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("optimizer.rate=1", "optimizer.rate"),
        ("optimizer.name=lion", "optimizer.name"),
        ("optimizer.args={momentum: 1}", "momentum"),
        ("model.name=./nowhere", "model.name: there is no folder"),
        ("model.name={tmp}", "model.name: {tmp} holds no config.json"),
        ("data.path={tmp}/nothing.jsonl", "nothing.jsonl"),
        ("rewards.low.function=nothing.py:f", "rewards.low.function"),
        ("rewards.low.function={toy}/rewards.py:f", "no function or class named f"),
        ("rewards.more.model=./nowhere", "rewards.more.model"),
        ("rollout.stop_token_ids=9999", "rollout.stop_token_ids"),
        ("rollout.max_new_tokens=128", "rollout.max_new_tokens"),
        ("eval.best=eval/reward", "needs held-out data"),
        ("output_dir={tmp}/mine.yaml/run", "output_dir"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(config, toy, tmp_path, capsys, override, named):
    override, named = (text.replace("{tmp}", str(tmp_path)).replace("{toy}", str(toy)) for text in (override, named))
    assert main(["run", config, override]) == 2
    said = capsys.readouterr().err
    assert said.count("error: ") == 1
    assert named in said.splitlines()[-1]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer*"])
def test_a_model_folder_that_lacks_files(config, tmp_path, capsys, lost):
    for path in toys.save_model(tmp_path / "model").glob(lost):
        path.unlink()
    assert main(["run", config, f"model.name={tmp_path}/model"]) == 2
    assert "error: model.name" in capsys.readouterr().err


def test_a_models_own_code_runs_only_when_asked(config, tmp_path, capsys):
    folder = toys.save_model(tmp_path / "model")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    assert main(["run", config, f"model.name={folder}"]) == 2
    assert "model.trust_remote_code=true" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_local_run_opens_no_connection_and_prints_plain_lines(config):
    """In a process of its own, since some libraries reach out as they are imported."""
    script = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("connection:", arguments, file=sys.stderr)
        raise OSError("refused by the test")
sys.addaudithook(refuse)
from minirl.cli import main
sys.exit(main())
"""
    overrides = ["eval.samples=2", "model.lora.rank=2", "optimizer.name=adamw_8bit"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-c", script, "run", config, *overrides]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    out, err = done.stdout, done.stderr
    assert done.returncode == 0, err
    assert "connection:" not in err
    assert out.count("before:") == out.count("after:") == 2
    assert out.splitlines()[-1].endswith(f"run{os.sep}policy")
    assert "step 2/2  loss" in err
    assert "\x1b" not in out + err


def test_generate_shows_a_run_before_and_after(train, toy, capsys):
    run = train("sft", "train.steps=20", "optimizer.lr=2e-2").output_dir
    capsys.readouterr()
    for name in run, run / "checkpoints/step-000020":
        assert main(["generate", str(name), toys.pairs()[0]["prompt"], "[red]\x1b[2J", *GREEDY]) == 0
        shown = capsys.readouterr().out
        assert all(text in shown for text in ("before", "after", toys.pairs()[0]["chosen"].split()[0], "[red]\\x1b"))
    assert main(["generate", str(toy / "model"), "Hello", "--max-new-tokens=3"]) == 0
    shown = capsys.readouterr().out
    assert "before" not in shown
    assert "[cut off]" in shown
    assert main(["generate", str(train("reward", out="judge").output_dir), "Hello"]) == 2
    assert main(["generate", str(run), "Hello", "--max-new-tokens=999"]) == 2


def test_generate_renders_a_prompt_as_the_run_did(train, tmp_path, monkeypatch):
    (tmp_path / "chat.jinja").write_text("{{ mood }};" + TEMPLATES["chatml"])
    chat = ["data.as_chat=true", f"data.chat_template={tmp_path}/chat.jinja", "data.max_length=128"]
    run = train("sft", *chat, "data.system=Be brief", "data.chat_template_kwargs={mood: calm}").output_dir
    asked, prompt = [], ChatFormat.prompt
    monkeypatch.setattr(ChatFormat, "prompt", lambda *args, **kw: asked.append(prompt(*args, **kw)) or asked[-1])
    assert main(["generate", str(run), "Hello", "--max-new-tokens=1"]) == 0
    (text,) = make_tokenizer().batch_decode(asked)
    assert text.startswith("calm;<|im_start|>system\nBe brief<|im_end|>")


def test_the_model_card_names_every_source(train, toy, tmp_path):
    other = toys.write_rows(tmp_path / "other.jsonl", toys.pairs(4))
    run = train("sft", f"data.path=[{toy}/pairs.jsonl, {{path: {other}, weight: 2}}]").output_dir
    assert "- Data: `pairs.jsonl`, `other.jsonl`" in (run / "policy/README.md").read_text()


def test_export_takes_a_run_or_a_checkpoint(train, tmp_path):
    run = train("reward", "model.lora.rank=2").output_dir
    assert main(["export", str(run), str(tmp_path / "a")]) == 0
    assert main(["export", str(run / "checkpoints/step-000002"), str(tmp_path / "b")]) == 0
    assert len({Path(tmp_path, name, "model.safetensors").read_bytes() for name in ("a", "b", "run/reward")}) == 1
    assert main(["export", str(tmp_path), str(tmp_path / "c")]) == 2


@pytest.mark.parametrize("override", ["rewards.low.function=rewards.py", "eval.best=eval/reward", "optimizer.name=x"])
def test_check_refuses_what_a_run_would(config, override):
    assert (main(["check", config]), main(["check", config, override])) == (0, 2)


@pytest.mark.parametrize("command", ["check", "run"])
def test_plain_rows_on_a_chat_model_are_pointed_out(config, capsys, tmp_path, command):
    for as_chat in False, True:
        assert main([command, config, f"data.as_chat={as_chat}", f"output_dir={tmp_path}/{as_chat}"]) == 0
        assert ("data.as_chat=true applies it" in "".join(capsys.readouterr())) != as_chat
