"""Nothing shared holds a secret, no record grants trust, no work is lost, and a project can be moved."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import minirl
from tests import toys

JUDGE = """
def make(**args):
    open("args.txt", "w").write(repr(args))
    return lambda completions: list(map(len, completions))
"""
OWN_RECIPE = """
import dataclasses
from minirl.recipes.sft import ROWS, Recipe

@dataclasses.dataclass(frozen=True)
class Settings:
    service: str = ""
    password: str = ""
"""


def holders(secret, *folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path.name for path in files if secret.encode() in path.read_bytes()}


@pytest.mark.with_report
@pytest.mark.parametrize("own_recipe", [False, True])
def test_a_secret_from_the_environment_is_never_saved_and_may_change(run, command, monkeypatch, own_recipe):
    Path("judge.py").write_text(JUDGE)
    Path("mine.py").write_text(OWN_RECIPE)
    args = (
        "rewards.low.function=judge.py:make",
        "rewards.low.args.a=${oc.env:KEY}",
        "rewards.low.args.b=x${rewards.low.args.a}",
    )
    recipe, *settings = ("sft", "recipe=mine.py", "mine.service=${oc.env:KEY}") if own_recipe else ("grpo", *args)
    monkeypatch.setenv("KEY", "hush1")
    with toys.without_report():  # the last run's would replace these
        run(recipe, *settings, "trackers=[tensorboard]")
        monkeypatch.setenv("KEY", "hush2")
        assert run(recipe, *settings, "train.steps=3").step == 3
    monkeypatch.setenv("KEY", "hush3")
    assert minirl.run("runs/a", ["train.steps=4"]).step == 4
    assert own_recipe or Path("args.txt").read_text() == repr({"a": "hush3", "b": "xhush3"})
    monkeypatch.delenv("KEY")
    assert (
        command("export", "runs/a", "out")[0]
        == command("generate", "runs/a", "--prompts", "pairs.jsonl", "--max-new-tokens=2")[0]
        == 0
    )
    assert holders("hush", "runs", "out") == set()
    assert "${oc.env:KEY}" in Path("runs/a/config.yaml").read_text()


@pytest.mark.with_report
def test_a_secret_in_the_config_stays_in_the_runs_own_records(run, capsys):
    Path("mine.py").write_text(OWN_RECIPE)
    settings = "recipe=mine.py", "mine.service=https://me:hush@example.org", "trackers=[tensorboard]"
    with toys.without_report():  # the next run's would replace it
        run("sft", *settings, "mine.password=hush1")
    run("sft", *settings, "mine.password=hush2", "train.steps=3")
    assert holders("hush", "runs") == {"config.yaml", "run.json", "state.json"}
    assert "hush" not in "".join(capsys.readouterr())


@pytest.mark.with_report
def test_a_password_of_digits_is_not_shared(run):
    Path("judge.py").write_text(JUDGE)
    run("grpo", "rewards.low={function: judge.py:make, args: {password: 918273645}}", "trackers=[tensorboard]")
    assert holders("918273645", "runs") == {"config.yaml", "run.json", "state.json"}


def test_a_setting_that_is_only_named_like_a_secret_may_not_change(run):
    Path("judge.py").write_text(JUDGE)
    run("grpo", "rewards.low={function: judge.py:make, args: {answer_key: a}}")
    with pytest.raises(minirl.InputError, match=r"args\.answer_key"):
        run("grpo", "rewards.low={function: judge.py:make, args: {answer_key: b}}")


def test_the_start_of_an_attempt_that_took_no_step_is_not_published(run):
    Path("failing.py").write_text(
        "def low_ids(completions, trainer_state):\n    return [1 / trainer_state.global_step] * len(completions)\n"
    )
    best = "data.eval_fraction=0.3", "eval.best=reward", "rewards.low.function=failing.py:low_ids"
    with pytest.raises(minirl.MinirlError, match="ZeroDivisionError"):
        run("ppo", *best, "model.name=teacher")
    Path("failing.py").write_text("def low_ids(completions):\n    return [1] * len(completions)\n")
    run("ppo", *best)
    assert Path("runs/a/policy/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()


def test_trust_does_not_come_from_a_record(run, command, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    run("sft", "data.eval_fraction=0.3", "model.trust_remote_code=true")
    code = "open('ran', 'w').close()\nraise SystemError('it ran')\n"
    Path("model/theirs.py").write_text(code)
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    Path("model/config.json").write_text(json.dumps(config))
    for words in ("eval", "runs/a"), ("eval", "runs/a/config.yaml"), ("run", "sft.yaml", "data.eval_fraction=0.3"):
        status, said = command(*words)
        assert status == 2 and "--trust-remote-code" in said and not Path("ran").exists()
    command("eval", "runs/a", "--trust-remote-code")
    assert Path("ran").exists()


def test_generate_runs_no_code_of_a_record_unasked(run, command):
    noting = "open('ran', 'a').write('{}')\n"
    Path("judge.py").write_text(noting.format("reward ") + JUDGE)
    Path("mine.py").write_text(noting.format("recipe ") + "from minirl.recipes.distill import *\n")
    Path("env.py").write_text(noting.format("environment ") + "class Env:\n    def reset(self): pass\n")
    settings = (
        "rewards.low={function: judge.py:make, args: {a: 1}}",
        "rollout.environment=env.py:Env",
        "data.as_chat=true",
    )
    run("distill", "recipe=mine.py", "distill=null", "mine.teacher=teacher", *settings)

    def ran(*words):
        Path("ran").write_text("")
        for name in "judge.py", "mine.py", "env.py":  # so that they would be imported anew
            Path(name).write_text(Path(name).read_text() + "\n")
        status, said = command("generate", "runs/a", "--prompts", "pairs.jsonl", *words)
        assert status == 0
        return sorted(Path("ran").read_text().split()), '"reward":' in said

    assert ran() == ([], False)
    assert ran("rewards.mine.function=rewards.py:low_ids") == ([], True)
    assert ran("--rewards") == (["environment", "reward"], True)


def test_a_finished_run_knows_a_set_by_its_rows(run, capsys):
    def is_finished(name, rows):
        run("sft", f"eval.sets.more.path={toys.write_rows(name, rows)}")
        return "Already finished" in capsys.readouterr().out

    rows = toys.pairs(14)[10:]
    assert not is_finished("one.jsonl", rows)
    assert is_finished("renamed.jsonl", rows)
    assert not is_finished("renamed.jsonl", rows[1:])


def test_a_checkpoint_is_saved_when_enough_time_has_passed(run):
    settings = "train.steps=3", "checkpoint.keep=9"
    assert len(toys.saved(run("sft", *settings).output_dir)) == 1
    assert len(toys.saved(run("sft", *settings, "checkpoint.minutes=1e-9", out="b").output_dir)) == 3


def test_a_published_model_is_kept_and_its_adapter_stays_on_it(run, command):
    run("sft", out="runs/sft")
    first, lora = (
        toys.contents(Path("runs/sft/policy")),
        ("model.name=runs/sft/policy", "model.lora.rank=2", "data.eval_fraction=0.3"),
    )
    run("dpo", *lora)

    def samples(model, *words):
        status, said = command("generate", model, "--prompts", "pairs.jsonl", "--max-new-tokens=8", *words)
        return [line for line in said.splitlines() if line.startswith("{")] if status == 0 else said

    expected, table = samples("runs/a"), minirl.evaluate("runs/a")
    run("sft", "train.steps=9", out="runs/sft")
    assert list(toys.contents(Path("runs/sft/policy-earlier-1")).values()) == list(first.values())
    assert samples("runs/a") == samples("runs/a/policy", "--no-chat") == expected
    assert minirl.evaluate("runs/a") == table
    assert command("export", "runs/a", "out")[0] == 0
    assert run("dpo", *lora, "train.steps=3").step == 3

    expected = samples("runs/a")
    shutil.move("runs/sft/policy-earlier-1", "elsewhere")
    assert "--base" in samples("runs/a") and "has changed" in samples("runs/a/policy-earlier-1")
    assert samples("runs/a", "--base=elsewhere") == expected
    assert command("export", "runs/a", "again", "--base=elsewhere")[0] == 0
    assert command("export", "runs/a", "wrong", "--base=model")[0] == 2
    with pytest.raises(minirl.InputError, match="has changed since the adapter"):
        run("sft", "model.name=runs/a/policy-earlier-1", out="b")


@pytest.mark.parametrize("how", [pytest.param(shutil.move, marks=pytest.mark.release), shutil.copytree])
def test_a_project_can_be_moved_or_copied(run, project, command, monkeypatch, how):
    settings = "model.lora.rank=2", "data.eval_fraction=0.3", "rewards.low.function=rewards.py:low_ids"
    run("distill", *settings)
    run(
        "sft",
        "data.eval_fraction=0.3",
        out="runs/inputs",
        data=toys.pairs(),
        model=toys.make_model(),
        tokenizer=toys.make_tokenizer(),
    )
    monkeypatch.chdir(project.parent)
    how(project, "moved")
    if project.exists():  # the copy must not read the original's files
        (project / "pairs.jsonl").write_text("")
        (project / "rewards.py").write_text("raise SystemError")
    shutil.move("moved/runs/inputs", "alone")
    for name in "moved/runs/a", "moved/runs/a/checkpoints/step-000002", "alone":
        assert command("eval", name)[0] == 0
        assert command("generate", name, "Hi", "--max-new-tokens=2")[0] == 0
        assert command("export", name, f"out{len(name)}")[0] == 0
    assert command("generate", "moved/runs/a/policy", "Hi", "--max-new-tokens=2")[0] == 0
    assert "Already finished" in command("run", "moved/runs/a")[1]
    assert minirl.run("alone", ["train.steps=3"]).step == minirl.run("moved/runs/a", ["train.steps=3"]).step == 3


def test_missing_files_are_listed_at_once(run, command):
    run("distill", "data.eval_fraction=0.3", "rewards.low.function=rewards.py:low_ids")
    Path("aside").mkdir()
    for name in "teacher", "rewards.py", "pairs.jsonl":
        shutil.move(name, "aside")
    for name in "eval", "run":
        status, said = command(name, "runs/a")
        assert status == 2 and all(key in said for key in ("distill.teacher", "rewards.low.function", "data.path"))
    found = (
        "distill.teacher=aside/teacher",
        "rewards.low.function=aside/rewards.py:low_ids",
        "data.path=aside/pairs.jsonl",
    )
    assert command("eval", "runs/a", *found)[0] == command("run", "runs/a", *found)[0] == 0


def test_a_key_that_the_config_does_not_set_keeps_its_value(run):
    settings = "dpo.beta=0.3", "optimizer.warmup_steps=2", "checkpoint.every=1", "checkpoint.keep=9"
    run("dpo", *settings)
    toys.assert_same_run(run("dpo", "train.steps=4"), run("dpo", *settings, "train.steps=4", out="b"))
    assert len(toys.saved(Path("runs/a"))) == 4
    with pytest.raises(minirl.InputError, match=r"dpo\.beta: 0\.3 -> 0\.1\n.*branch"):
        run("dpo", "dpo.beta=0.1")


BRANCH = "resume=runs/a/checkpoints/step-000002", "train.steps=4"


def test_a_branch_keeps_the_optimizer_the_critic_and_the_reference(run):
    separate = "ppo.critic.mode=separate", "optimizer.lr=0.01"
    run("ppo", *separate)
    whole = toys.lines(run("ppo", *separate, "train.steps=4", out="whole"))
    branch = run("ppo", *separate, *BRANCH, "optimizer.lr=5e-4", out="branch")
    third, fourth = toys.lines(branch)[2:]
    assert third == whole[2] | {"lr": 5e-4} and fourth["loss"] != whole[3]["loss"]
    state = torch.load("branch/checkpoints/step-000004/optimizer/state.pt")["state"]
    assert {float(each["step"]) for each in state.values()} == {4}
    record = json.loads(Path("branch/run.json").read_text())
    assert record["branched_from"].endswith("step-000002") and record["branch_changes"] == {
        "optimizer.lr": [0.01, 5e-4]
    }
    assert run("ppo", *separate, *BRANCH, "optimizer.lr=5e-4", "train.steps=5", out="branch").step == 5

    changed = "ppo.kl_coef=0.5", "rollout.temperature=1.2", "rollout.max_new_tokens=9", "optimizer.schedule=linear"
    assert run("ppo", *separate, *BRANCH, *changed, out="other").metrics["kl_coef"] == 0.5
    for override in "seed=1", "model.lora.rank=2", "ppo.critic.mode=shared":
        with pytest.raises(minirl.InputError, match=override.partition("=")[0]):
            run("ppo", *separate, *BRANCH, override, out="refused")


def test_a_branch_with_another_batch_size_trains_each_row_once_in_an_epoch(run):
    Path("seen.py").write_text(
        "def reward(prompts):\n    open('seen', 'a').write(''.join(f'{each}\\n' for each in prompts))\n"
        "    return list(map(len, prompts))\n"
    )
    settings = "rewards.low.function=seen.py:reward", "train.batch_size=2"
    run("ppo", *settings)
    smaller = BRANCH[0], "train.batch_size=4"
    run("ppo", *settings, *smaller, "train.steps=3", out="b")
    assert run("ppo", *settings, *smaller, "train.steps=null", "train.epochs=2", out="b").step == 2 + 2 + 3
    seen, prompts = Path("seen").read_text().splitlines(), sorted(row["prompt"] for row in toys.pairs())
    assert sorted(seen[:10]) == sorted(seen[10:]) == prompts


def test_a_branch_publishes_an_earlier_best_that_its_origin_has_since_lost(run):
    best = "data.eval_fraction=0.3", "eval.best=loss", "eval.goal=max", "eval.every=1"
    run("sft", *best)
    run("sft", *best, *BRANCH, out="b")
    shutil.rmtree("runs/a")
    assert run("sft", *best, "train.steps=5", out="b").step == 5
    assert Path("b/policy/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()


@pytest.mark.parametrize("words", [["eval"], ["generate", "Hi"], ["export", "out"]], ids=lambda words: words[0])
def test_a_run_can_be_read_while_it_prunes(run, command, words):
    run("sft", "data.eval_fraction=0.3")
    record = json.loads(Path("runs/a/run.json").read_text())
    Path("runs/a/run.json").write_text(json.dumps(record | {"published": None}))
    load = transformers.AutoConfig.from_pretrained

    def pruning(*args, **options):
        shutil.rmtree("runs/a/checkpoints/step-000002", ignore_errors=True)
        return load(*args, **options)

    with mock.patch.object(transformers.AutoConfig, "from_pretrained", pruning):
        status, said = command(words[0], "runs/a", *words[1:])
    assert status == 0 and "using step-000002" in said


@pytest.mark.release
def test_a_run_can_be_read_while_another_process_trains_it(run, command):
    settings = "data.eval_fraction=0.3", "checkpoint.every=1", "checkpoint.keep=1"
    run("sft", *settings)
    words = [sys.executable, "-m", "minirl", "run", "sft.yaml", *settings, "train.steps=1000000"]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as training:
        try:
            while len(toys.lines("runs/a")) < 5:
                assert training.poll() is None
            for n in range(3):
                for given in ["eval", "runs/a"], ["generate", "runs/a", "Hi"], ["export", "runs/a", f"out{n}"]:
                    status, said = command(*given)
                    assert status == 0, said
        finally:
            training.kill()


@pytest.mark.with_report
def test_long_words_are_no_paths(run, command):
    with toys.without_report():
        run("sft", "data.eval_fraction=0.3", "data.as_chat=true", "data.max_length=auto")
    assert command("eval", "runs/a", "data.system=" + " the" * 75)[0] == 0
    assert {command(name, "x" * 300)[0] for name in ("eval", "generate", "report")} == {2}


ENVIRONMENTS = """
resets = 0

class Failing:
    def reset(self):
        global resets
        if (resets := resets + 1) > 13:
            raise OSError(9**9999)

    def step(self, text):
        return "", len(text), True

class Huge:
    def reset(self):
        pass

    def step(self, text):
        return {"result": 9**9999}, len(text), True

class Quoting(Huge):
    def step(self, text):
        if len(text) % 2:
            raise ValueError("the log says: There is no current event loop in thread 'a'")
        return "There is no current event loop in thread 'a'", 1, False
"""


def play(run, name, *overrides):
    Path("envs.py").write_text(ENVIRONMENTS)
    return run("grpo", "data.as_chat=true", f"rollout.environment=envs.py:{name}", "rollout.stop=[a, e]", *overrides)


def test_an_environment_that_keeps_failing_stops_the_run(run):
    with pytest.raises(minirl.MinirlError, match="failed in every episode of the last 10 rollouts"):
        play(run, "Failing", "train.steps=20")


@pytest.mark.parametrize("name", ["Huge", "Quoting"])
def test_what_an_environment_says_neither_crashes_the_run_nor_changes_its_threads(run, capsys, name):
    assert play(run, name).metrics["episodes/errors"] > 0
    assert "main thread" not in capsys.readouterr().err
