"""From files and overrides to a job, and what is said when they are wrong."""

import re
import subprocess
import sys

import pytest
import yaml

from minirl import InputError, config
from minirl.config.typos import refuse_typos
from minirl.files import shipped_configs
from minirl.recipe import Uses

BASE = "recipe: ppo\nmodel:\n  name: m\ndata:\n  path: d\nrewards:\n  r:\n    function: exact_answer\n"


@pytest.fixture
def load(tmp_path):
    """`load(*overrides, text=...)` gives the job of a file with that text."""

    def load(*overrides, text=BASE, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return config.load(tmp_path / "mine.yaml", overrides)

    return load


def test_three_keys_are_enough_and_the_rate_suits_the_recipe():
    def rate(recipe, *overrides):
        tree = {"recipe": recipe, "model": {"name": "m"}, "data": {"path": "d"}}
        return config.load(tree, overrides).config.optimizer.lr

    assert rate("dpo") == 1e-6
    assert rate("sft") == 2e-5
    assert rate("dpo", "model.lora.rank=8") == 1e-5
    assert rate("dpo", "model.lora.rank=8", "optimizer.lr=3e-6") == 3e-6


def test_the_run_is_named_after_its_config(load):
    assert load().config.output_dir == "runs/mine"
    assert config.load("ppo/sentiment").config.output_dir != config.load("dpo/sentiment").config.output_dir


@pytest.mark.parametrize("text", ["no", "007", "12:30", "1e3", "${x}", "???", "none", "a=b", "2024-01-02", "\\${y}"])
def test_text_stays_text_in_files_overrides_and_the_saved_config(load, text):
    assert load(f"rollout.stop={text}").config.rollout.stop == [text]
    job = load(text=BASE + f"rollout:\n  stop:\n    - {text}\n")
    assert job.config.rollout.stop == [text]
    assert load(text=yaml.safe_dump(job.tree())).config == job.config


def test_overrides_take_the_type_of_their_key(load):
    job = load(
        "train.steps=1e3",
        "data.shuffle=No",
        "data.prompt_template=[INST] {q}",
        'rollout.stop=["\\n", "."]',
        "wandb.name=007",
        "optimizer.max_grad_norm=null",
        "optimizer.args={betas: [0.9, 0.95], amsgrad: true}",
        "ppo.critic={mode: separate}",
        "rewards.r.weight=.5",
    )
    assert job.value("train.steps") == 1000
    assert job.value("data.shuffle") is False
    assert job.value("data.prompt_template") == "[INST] {q}"
    assert job.value("rollout.stop") == ["\n", "."]
    assert job.value("wandb.name") == "007"
    assert job.value("optimizer.max_grad_norm") is None
    assert job.value("optimizer.args") == {"betas": [0.9, 0.95], "amsgrad": True}
    assert job.value("ppo.critic.mode") == "separate"
    assert job.value("rewards.r.weight") == 0.5


def test_keys_refer_to_each_other_and_to_the_environment(load, monkeypatch):
    monkeypatch.setenv("PLACE", "out")
    assert load("output_dir=${oc.env:PLACE}/${model.name}-${seed}", "seed=3").config.output_dir == "out/m-3"


def test_an_override_replaces_a_mix_of_losses_and_can_remove_a_section():
    tree = {"recipe": "dpo", "model.name": "m", "data.path": "d", "dpo": {"loss": {"ipo": 1, "sft": 1}}}
    assert config.load(tree, ["dpo.loss={hinge: 2}"]).settings.loss == {"hinge": 2.0}
    assert config.load(tree, ["recipe=kto", "dpo=null"]).name == "kto"
    assert tree["dpo"] == {"loss": {"ipo": 1, "sft": 1}}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (BASE, "utf-8-sig"),
        (BASE, "utf-16"),
        (BASE + "# caf\xe9\n", "cp1252"),
        (BASE.replace("\n", "  \r\n\r\n"), "utf-8"),
        (BASE.replace(" ", "\xa0"), "utf-8"),
        (BASE.replace("model:\n  name", "model.name"), "utf-8"),
        (BASE.replace("ppo", "PPO"), "utf-8"),
        ("---\n" + BASE + "train:\nppo:\n", "utf-8"),
    ],
)
def test_a_file_as_people_save_it_is_the_same_config(load, text, encoding):
    assert load(text=text, encoding=encoding).config == load().config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "optimiser is not a setting. Did you mean optimizer"),
        ("ppo.kl_coeff=1", "Did you mean ppo.kl_coef"),
        ("train.learning_rate=1", "Did you mean optimizer.lr"),
        ("rewards.r.wieght=1", "Did you mean rewards.r.weight"),
        ("optimizer.lr=nan", "optimizer.lr must be a number"),
        ("optimizer.lr=0,001", "optimizer.lr must be a number"),
        ("optimizer.lr=-1", "optimizer.lr must be at least 0, not -1"),
        ("seed=99999999999", "seed must be below 4294967296,"),
        ("optimizer.lr=", "optimizer.lr must be a number, not empty"),
        ("optimizer.lr", "an override looks like"),
        ("train.steps=1.5", "train.steps must be a whole number"),
        ("train.steps=true", "train.steps must be a whole number"),
        ("train.micro_batch_tokens=big", "a whole number or auto"),
        ("train=3", "train is a section"),
        ("model.precision=fp16", "auto or fp32 or bf16-mixed or bf16"),
        ("model.name=???", "model.name: give it a value"),
        ("model.name=\u201cgpt2\u201d", "curly quotes"),
        ("output_dir=${nope}", "output_dir: .*nope"),
        ("output_dir=${", "output_dir"),
        ("data.columns={prompt:question}", "a space after the colon"),
        ("model.lora.r=8", "Did you mean model.lora.rank"),
        ("recipe=orpo", "recipe=dpo dpo.loss=orpo"),
        ("recipe=kl_coef", "It is 'kl_coef'$"),
        ("recipe=rlhf", "recipe must be one of"),
        ("recipe=missing.py", "there is no file missing.py"),
        ("recipe=dpo", "rewards does not apply to the dpo recipe"),
        ("dpo.beta=1", "dpo does not apply to the ppo recipe"),
        ("rewards=null", "rewards: ppo needs one"),
        ("rewards.r.model=m", "either `model` or `function`"),
        ("rollout.temperature=0", "above 0"),
        ("rollout.stop=[a, b", "the override of rollout.stop"),
        ("ppo.critic.name=m", "needs ppo.critic.mode=separate"),
        ("ppo.minibatches=99", "above train.batch_size"),
        ("model.quantize=nf4", "needs model.lora.rank"),
        ("optimizer.in_backward=true", "max_grad_norm=null"),
        ("eval.patience=2", "needs eval.best"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(InputError, match=message):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "model:\n  name: other\n", "line 9: model is given twice"),
        (BASE + "model.name: other\n", "model.name is given twice"),
        (BASE + "train:\n\tsteps: 1\n", "line 10: indent with spaces"),
        (BASE + "train:\n  steps:1\n", "train is a section"),
        (BASE + "seed: !!python/object/apply:os.getpid []\n", "line 9"),
        (BASE + "x: &a [*a]\n", "mine.yaml"),
        (BASE.replace("  name: m\n", ""), "model.name is required"),
        ("", "must hold keys and values"),
    ],
)
def test_a_bad_file_is_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text=text)


def test_a_mistyped_shipped_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean ppo/sentiment"):
        config.load("ppo/sentimant")
    with pytest.raises(InputError, match="Did you mean dpo/sentiment"):
        config.load("dpo")


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_are_valid(name):
    assert config.load(name).name == name.partition("/")[0]


SOURCES = "data.path=[a.jsonl, {path: b.json, weight: 2, system: 'no ${x}', columns: {prompt: q}}]"


def test_several_sources_survive_overrides_and_saving(load):
    job = load(SOURCES, "data.path.1.weight=0.5", "data.system=all", "data.chat_template_kwargs.enable_thinking=false")
    found = [(entry.path, entry.weight, own.system, own.columns) for entry, own in job.config.data.sources()]
    assert found == [("a.jsonl", 1, "all", {}), ("b.json", 0.5, "no ${x}", {"prompt": "q"})]
    assert job.config.data.chat_template_kwargs == {"enable_thinking": False}
    assert load(text=yaml.safe_dump(job.tree())).config == job.config
    assert load(SOURCES, "data.path=[ab].jsonl").config.data.path == "[ab].jsonl"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[]", "data.path is an empty list"),
        ("[{weight: 2}]", "data.path.path is required"),
        ("[{path: a, weight: 0}]", "weight must be above 0"),
        ("[{path: a, weight: much}]", "weight must be a number"),
        ("[{path: a, wieght: 2}]", "Did you mean data.path.weight"),
        ("[{path: a, overlong: cut}]", "overlong must be auto or truncate or"),
        ("[{path: a, encoding: nope}]", "no text encoding named nope"),
    ],
)
def test_a_bad_source_is_refused_by_its_key(load, value, message):
    with pytest.raises(InputError, match=message):
        load(f"data.path={value}").config.data.sources()


def test_a_file_that_was_read_as_a_tree_loads_as_the_file_does(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(BASE + "output_dir: out\noptimizer.args: {number: 7, text: '7'}\n")
    job = config.load(config.read_file(path))
    assert job.config == config.load(path).config
    assert job.config.optimizer.args == {"number": 7, "text": "7"}
    with pytest.raises(InputError, match="cannot read"):
        config.read_file(tmp_path / "missing.yaml")


def test_a_job_that_only_samples_has_no_recipe_and_needs_no_reward():
    tree = {"model.name": "m", "data.path": "d"}
    job = config.load_sampling(tree, ["rollout.top_k=3"])
    assert job.name == "generate"
    assert job.module is None
    assert job.settings is None
    assert job.rows == "prompts"
    assert job.uses == Uses(rewards=False)
    assert job.fixed_settings()["rollout.top_k"] == 3
    assert config.load_sampling(job.tree()).config == job.config
    with pytest.raises(InputError, match="either `model` or `function`"):
        config.load_sampling(tree, ["rewards.r.weight=2"])


def test_a_job_knows_the_users_keys_from_those_of_a_shipped_config(load):
    job = config.load("dpo/sentiment", ["seed=1", "model={revision: v1}"])
    assert {"seed", "model.revision", "model.name"} <= job.given
    assert job.set_by_user("seed")
    assert job.set_by_user("model.revision")
    assert not job.set_by_user("model.name")  # its section was merged, and it was left alone
    assert "wandb.mode" not in job.given
    assert not job.set_by_user("wandb.mode")
    assert load().set_by_user("model.name")


def test_values_that_are_right_only_together_can_be_changed_together(load):
    job = load("optimizer.warmup_steps=5")
    values = {"optimizer.warmup_ratio": 0.1, "optimizer.warmup_steps": 0, "ppo.critic.warmup_steps": 2}
    changed = job.changed(values)
    assert {key: changed.value(key) for key in values} == values
    assert set(values) <= changed.given
    with pytest.raises(InputError, match="leave the other at 0"):
        job.changed({"optimizer.warmup_ratio": 0.1})


def test_the_fixed_settings_are_those_that_decide_the_result(load):
    fixed = load("eval.sets.other.path=e", "optimizer.args.eps=0.1").fixed_settings()
    assert {"seed", "optimizer.args.eps", "rewards.r.weight", "ppo.critic.mode"} <= fixed.keys()
    assert not {"train.steps", "data.path", "eval.sets.other.rows"} & fixed.keys()
    assert "rollout.temperature" not in config.load("dpo/sentiment").fixed_settings()


def test_a_teacher_must_be_one_of_the_frozen_models():
    assert Uses(teacher="mine.teacher", frozen_models={"mine.teacher": "m"}).teacher == "mine.teacher"
    with pytest.raises(InputError, match="no key of frozen_models"):
        Uses(teacher="m", frozen_models={"mine.teacher": "m"})


@pytest.mark.parametrize("name", shipped_configs())
def test_a_typo_gets_at_once_the_message_that_validation_would_give(name):
    refuse_typos(name, [])
    job = config.load(name)
    keys = ["optimizer.weight_decay", "model.lora.rank", *(f"{job.name}.{key}" for key in vars(job.settings))]
    for key in keys:
        refuse_typos(name, [f"{key}=1"])
    for typo in "optimzer.lr", "model.lora.rnak", f"{keys[-1]}x":
        with pytest.raises(InputError) as slow:
            config.load(name, [f"{typo}=1"])
        with pytest.raises(InputError, match=re.escape(str(slow.value))):
            refuse_typos(name, [f"{typo}=1"])


def test_a_typo_is_refused_before_torch_is_imported():
    code = "import sys, minirl.cli; status = minirl.cli.main(['run', 'dpo/sentiment', 'dpo.betta=1']);"
    done = subprocess.run([sys.executable, "-c", f"{code} print(status, 'torch' in sys.modules)"], capture_output=True)
    assert done.stdout.split() == [b"2", b"False"]
