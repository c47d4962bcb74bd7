"""Models by their names on a hub, which is a mock on loopback."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from minirl import InputError
from minirl.cli import main
from tests import toys
from tests.mock_hub import MockHub
from tests.toy_tokenizers import TEMPLATES, make_tokenizer

NAME = "model.name=maker/model"


@pytest.fixture
def hub(toy, tmp_path, monkeypatch):
    with MockHub(tmp_path / "hub").serving() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # between its retries
        hub.first = hub.push("maker/model", toy / "model")
        yield hub


def update(hub, folder):
    other = toys.save_model(folder / "other", seed=1, tokenizer=make_tokenizer(template="llama3"))
    return hub.push("maker/model", other)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.release), 2])
@pytest.mark.slow
def test_a_run_keeps_to_its_commit_when_the_repository_moves_on(hub, train, tmp_path, rank, capsys):
    settings = NAME, f"model.lora.rank={rank}", "data.as_chat=true"
    whole = train("dpo", *settings, "train.steps=4", out="whole")
    assert main(["export", str(whole.output_dir), str(tmp_path / "before")]) == 0
    train("dpo", *settings)
    update(hub, tmp_path)
    shutil.rmtree(tmp_path / "hub-cache")  # as on another machine
    run = train("dpo", *settings, "train.steps=4")
    toys.assert_same_run(run, whole)
    assert json.loads((run.output_dir / "run.json").read_text())["pins"]["commits"] == {"maker/model@main": hub.first}
    assert main(["export", str(run.output_dir), str(tmp_path / "after")]) == 0
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("before", "after")))
    assert main(["generate", str(run.output_dir), "Hello", "--max-new-tokens", "2"]) == 0
    assert "has changed" not in capsys.readouterr().err
    assert toys.lines(train("dpo", *settings, out="new"))[1] != toys.lines(whole)[1]


def test_a_borrowed_template_and_a_reward_model_keep_to_theirs(hub, train, tmp_path):
    def judge(seed):
        kind = "AutoModelForSequenceClassification"
        hub.push("maker/judge", toys.save_model(tmp_path / f"judge{seed}", kind=kind, num_labels=1, seed=seed))

    judge(0)
    settings = "data.chat_template=maker/model", "data.as_chat=true", "rewards.judge.model=maker/judge"
    whole = train("ppo", *settings, "train.steps=3", out="whole")
    train("ppo", *settings)
    update(hub, tmp_path)
    judge(1)
    toys.assert_same_run(train("ppo", *settings, "train.steps=3"), whole)


def test_a_revision_picks_a_tag_or_a_commit(hub, train, toy, tmp_path):
    local = toys.lines(train("sft", out="local"))
    hub.push("maker/model", toy / "model", ref="v1")
    update(hub, tmp_path)
    for revision in "v1", hub.first:
        assert toys.lines(train("sft", NAME, f"model.revision={revision}", out=revision)) == local
    with pytest.raises(InputError, match=r"model\.name: not what it was"):
        train("sft", NAME, "model.revision=main", "train.steps=3", out="v1")
    with pytest.raises(InputError, match=r"maker/model at v2 .* no such branch, tag or commit"):
        train("sft", NAME, "model.revision=v2")
    with pytest.raises(InputError, match="revision is for a model on the hub"):
        train("sft", "model.revision=v1")


def test_an_adapter_and_a_critic_on_the_hub_are_as_from_a_folder(hub, train, tmp_path, monkeypatch):
    (tmp_path / "chat.jinja").write_text(TEMPLATES["llama3"])
    common = "model.lora.rank=2", "data.as_chat=true", "ppo.critic.mode=separate"
    first = train("ppo", NAME, *common, f"data.chat_template={tmp_path}/chat.jinja", out="first").output_dir
    for part in "policy", "value":
        hub.push(f"user/{part}", first / part)
    update(hub, tmp_path)  # the adapters name the commit of their base
    folders = train("ppo", *common, f"model.name={first}/policy", f"ppo.critic.name={first}/value", out="folders")
    named = "model.name=user/policy", "ppo.critic.name=user/value"
    toys.assert_same_run(train("ppo", *common, *named, out="named"), folders)
    assert (tmp_path / "named/policy/chat_template.jinja").read_text() == TEMPLATES["llama3"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    toys.assert_same_run(train("ppo", *common, *named, out="offline"), folders)


@pytest.mark.parametrize(
    ("file", "status", "code", "cause"),
    [
        ("/config.json", 403, "GatedRepo", "is gated.*hf auth login"),
        ("/config.json", 429, None, "limiting requests"),
        ("chat_template.jinja", 403, None, "denied access .*hf auth login"),
        ("chat_template.jinja", 500, None, "status 500"),
        ("tokenizer.json", 429, None, "limiting requests"),
        ("model.safetensors", 403, None, "denied access .*hf auth login"),
        ("model.safetensors", 500, None, "status 500"),
    ],
)
def test_a_refusal_by_the_hub_is_given_as_the_cause(hub, train, file, status, code, cause):
    hub.refusals[file] = status, code
    with pytest.raises(InputError, match=f"^model.name: .*{cause}"):
        train("sft", NAME)


def test_an_unknown_name_and_a_model_with_code_are_told_apart(hub, train, toy, tmp_path):
    with pytest.raises(InputError, match=r"no repository of that name\. If it is private, log in"):
        train("sft", "model.name=maker/typo")
    folder = shutil.copytree(toy / "model", tmp_path / "custom")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    hub.push("maker/custom", folder)
    with pytest.raises(InputError, match="brings its own Python code"):
        train("sft", "model.name=maker/custom")
