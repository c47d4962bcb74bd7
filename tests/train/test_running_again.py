"""A run that is run again deletes nothing of its user's, and shows no figure beside what it did not come from."""

import json
import os
import stat

import pytest

import minirl
from tests import toys
from tests.toys import contents, lines, saved


def table(run):
    return [record | {"run": None} for record in json.loads((run.output_dir / "evaluation.json").read_text())]


@pytest.mark.parametrize("recipe", ["dpo", "grpo"])
def test_a_finished_run_says_so_and_is_not_touched(train, capsys, recipe):
    first = train(recipe, "data.eval_fraction=0.3")
    (first.output_dir / "policy/notes.txt").write_text("mine")

    def state():
        return {path: (data, path.stat().st_mtime_ns) for path, data in contents(first.output_dir).items()}

    before = state()
    assert train(recipe, "data.eval_fraction=0.3") == first
    assert state() == before
    assert "Already finished, at step 2" in capsys.readouterr().out


@pytest.mark.parametrize(("recipe", "name"), [("sft", "first"), ("grpo", "second")], ids=["edited", "another file"])
def test_other_held_out_rows_are_evaluated_anew(train, tmp_path, recipe, name):
    def go(name, rows, out="run"):
        return train(recipe, f"data.eval_path={toys.write_rows(tmp_path / f'{name}.jsonl', rows)}", out=out)

    first = go("first", toys.pairs(20)[10:14])
    old = lines(first, evaluations=True)
    old_logs = {path.stem: path.read_bytes() for path in first.output_dir.glob("*.jsonl")}
    again, fresh = (go(name, toys.pairs(20)[14:], out) for out in ("run", "fresh"))
    assert lines(again, evaluations=True) == lines(fresh, evaluations=True) != old
    assert table(again) == table(fresh)
    assert (again.output_dir / "policy/README.md").read_text() == (fresh.output_dir / "policy/README.md").read_text()
    assert old_logs.keys() == ({"metrics", "samples"} if recipe == "grpo" else {"metrics"})
    for log, content in old_logs.items():
        assert (again.output_dir / f"{log}-earlier-1.jsonl").read_bytes() == content


def test_held_out_rows_that_are_dropped_leave_no_figure_behind(train, toy):
    train("sft", f"data.eval_path={toy}/pairs.jsonl")
    run = train("sft")
    assert not lines(run, evaluations=True)
    assert not any(name.startswith("eval/") for name in run.metrics)
    assert not (run.output_dir / "evaluation.json").exists()


def test_more_steps_keep_the_users_files(train, capsys):
    folder = train("sft", "checkpoint.keep=1").output_dir
    for name in "policy/model.gguf", "policy/README.md", "checkpoints/step-000002/notes.txt":
        (folder / name).write_text("mine")
    train("sft", "checkpoint.keep=1", "train.steps=3")
    for name in "policy-earlier-1/model.gguf", "policy-earlier-1/README.md", "checkpoints/step-000002/notes.txt":
        assert (folder / name).read_text() == "mine"
    assert "3 steps" in (folder / "policy/README.md").read_text()
    assert (folder / "policy-earlier-1/model.safetensors").exists()
    assert "is not pruned, since it holds your notes.txt" in capsys.readouterr().err
    assert saved(folder) == ["step-000002", "step-000003"]


@pytest.mark.with_report
def test_changed_reward_code_is_said_and_marked_and_a_moved_file_is_no_change(train, tmp_path, capsys):
    def go(steps, source):
        (path := tmp_path / str(steps) / "scores.py").parent.mkdir()
        path.write_text(source)
        run = train("grpo", f"rewards.low.function={path}:low_ids", f"train.steps={steps}")
        return "has changed since step" in capsys.readouterr().err, (run.output_dir / "report.html").read_text()

    go(1, toys.REWARDS)
    assert go(2, toys.REWARDS)[0] is False
    said, report = go(3, toys.REWARDS.replace("128", "64"))
    assert said
    assert "step 2: the code of rewards.low.function changed here" in report


@pytest.mark.parametrize("mask", [0o022, 0o077])
def test_the_umask_decides_who_may_read_the_weights(train, mask):
    before = os.umask(mask)
    try:
        folder = train("ppo", "model.lora.rank=2").output_dir
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents(folder)} == {0o666 & ~mask}


def test_a_function_from_python_is_known_by_its_own_source(toy, tmp_path, capsys):
    def has_changed(steps, function):
        changes = {"rewards.low.function": function, "train.steps": steps}
        minirl.run(toys.config(toy, "grpo", tmp_path / "run"), changes)
        return "the code of rewards.low.function has changed" in capsys.readouterr().err

    def original():
        return lambda completion_ids: [ids[0] % 2 for ids in completion_ids]

    assert not has_changed(1, original())
    assert not has_changed(2, original())
    assert has_changed(3, lambda completion_ids: [ids[0] % 3 for ids in completion_ids])
