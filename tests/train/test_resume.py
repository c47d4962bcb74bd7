"""A run's folder: what continues it, what is refused, and what faults do to it."""

import errno
import json
import os
import pickle
import shutil
from itertools import product
from pathlib import Path

import filelock
import pytest
import torch

import minirl
from minirl import InputError, MinirlError
from minirl.engine.paged_attention import BlockAttention
from minirl.files import digest_file
from minirl.models.policy import Policy
from minirl.recipes.ppo import Recipe as PPO
from tests import toys
from tests.toys import assert_same_curve, assert_same_run, contents, lines, saved
from tests.train.cases import for_release


def test_the_folder_has_the_documented_layout(train):
    folder = train("ppo", "train.steps=3", "checkpoint.every=1", out="deep/er/run").output_dir
    assert saved(folder) == ["step-000002", "step-000003"]
    for place in folder, folder / "checkpoints/step-000003":
        assert (place / "policy/model.safetensors").is_file()
        assert (place / "value/head.safetensors").is_file()
    assert set(json.loads((folder / "samples.jsonl").read_text().splitlines()[0])) >= {"prompt", "completion", "reward"}


def test_changed_maths_is_refused_with_every_difference(train, tmp_path):
    before = contents(train("dpo").output_dir)
    with pytest.raises(InputError, match=r'(?s)train\.batch_size: 4 -> 2.*dpo\.beta: "auto" -> 0\.2'):
        train("dpo", "dpo.beta=0.2", "train.batch_size=2")
    other_rows = toys.write_rows(tmp_path / "other.jsonl", toys.pairs(11))
    for recipe, override, message in [
        ("kto", "seed=0", "recipe: dpo -> kto"),
        ("dpo", f"data.path={other_rows}", "data.path: not what it was"),
        ("dpo", f"model.name={toys.save_model(tmp_path / 'other', seed=1)}", "model.name: not what it was"),
        ("dpo", "train.steps=1", "is at step 2"),
        ("dpo", "resume=never", "holds a run"),
    ]:
        with pytest.raises(InputError, match=message):
            train(recipe, override)
    assert contents(tmp_path / "run") == before


def test_memory_logging_and_where_things_are_may_change(train, toy, tmp_path):
    train("ppo")
    moved = shutil.copytree(toy, tmp_path / "moved")
    resumed = train(
        "ppo",
        *(
            "train.steps=4",
            "train.micro_batch_tokens=20",
            "rollout.batch_size=1",
            "model.activation_checkpointing=true",
        ),
        *("checkpoint.every=3", f"model.name={moved}/model", f"data.path={moved}/pairs.jsonl"),
    )
    assert_same_curve(resumed, train("ppo", "train.steps=4", out="straight"))


def test_a_moved_run_continues_from_its_own_config_in_any_directory(train, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(toy)
    train("ppo", "model.name=model", "data.path=pairs.jsonl", "rewards.low.function=rewards.py:low_ids")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").rename("elsewhere")
    resumed = minirl.run("elsewhere/config.yaml", ["train.steps=4"])
    assert resumed.output_dir == Path("elsewhere")
    assert_same_run(resumed, train("ppo", "train.steps=4", out="straight"))


def test_more_steps_stretch_the_schedule_and_say_so(train, capsys):
    train("sft", "optimizer.schedule=linear")
    run = train("sft", "optimizer.schedule=linear", "train.steps=4")
    assert [line["lr"] for line in lines(run)] == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    assert "runs over 4 steps, not 2" in capsys.readouterr().err


def test_a_checkpoint_branches_into_a_new_folder_only(train):
    straight = train("ppo", "train.steps=4", "checkpoint.every=2")
    resume = f"resume={straight.output_dir}/checkpoints/step-000002"
    train("ppo", resume, "train.steps=3", out="branch")
    assert_same_run(train("ppo", resume, "train.steps=4", out="branch"), straight)
    with pytest.raises(InputError, match="would overwrite"):
        train("ppo", resume, "train.steps=4")
    with pytest.raises(InputError, match="resume must be auto, never or a whole checkpoint"):
        train("ppo", "resume=true", out="new")


def test_a_folder_of_other_things_is_not_overwritten(train, tmp_path):
    (tmp_path / "run/policy").mkdir(parents=True)
    with pytest.raises(InputError, match="would overwrite its policy"):
        train("dpo")
    shutil.rmtree(train("dpo", out="pruned").output_dir / "checkpoints")
    with pytest.raises(InputError, match="has a finished policy/ and no checkpoint"):
        train("dpo", out="pruned")


def test_a_second_process_is_refused(train, tmp_path):
    (tmp_path / "run").mkdir()
    with filelock.FileLock(tmp_path / "run/.lock"), pytest.raises(InputError, match="another process is training"):
        train("dpo")


FILES = "policy/model.safetensors", "optimizer/state.pt", "state.json", "manifest.json"
SOME_DAMAGE = list(zip(FILES, ["flipped", "cut", "gone", "cut"], strict=True))
OTHER_DAMAGE = [case for case in product(FILES, ["cut", "flipped", "gone"]) if case not in SOME_DAMAGE]


@pytest.mark.parametrize(("name", "damage"), [*SOME_DAMAGE, *for_release(*OTHER_DAMAGE)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, capsys, name, damage):
    run = train("sft", "train.steps=3", "checkpoint.every=1")
    expected, path = (
        (lines(run), contents(run.output_dir / "policy")),
        run.output_dir / "checkpoints/step-000003" / name,
    )
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.unlink() if damage == "gone" else path.write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    train("sft", "train.steps=3", "checkpoint.every=1")
    assert "step-000003 is damaged" in capsys.readouterr().err
    assert (lines(run), contents(run.output_dir / "policy")) == expected


def test_with_no_whole_checkpoint_nothing_starts_over(train):
    (train("sft").output_dir / "checkpoints/step-000002/state.json").write_text("")
    with pytest.raises(MinirlError, match="No earlier checkpoint is whole"):
        train("sft")


def test_a_newer_format_is_refused(train):
    (train("sft").output_dir / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        train("sft")


def test_a_full_disk_loses_no_checkpoint(train, tmp_path, monkeypatch):
    train("dpo", "checkpoint.keep=1")

    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(MinirlError, match=r"No space left.*make room"):
        patch.setattr("torch.save", full)
        train("dpo", "checkpoint.keep=1", "train.steps=4")
    assert saved(tmp_path / "run") == ["step-000002"]
    with (tmp_path / "run/metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    assert_same_run(train("dpo", "train.steps=4"), train("dpo", "train.steps=4", out="straight"))


def test_loading_a_checkpoint_runs_no_code_from_it(train, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = train("sft").output_dir / "checkpoints/step-000002"
    torch.save(Marker(), folder / "optimizer/state.pt")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({name: digest_file(folder / name) for name in manifest}))
    with pytest.raises(pickle.UnpicklingError):
        train("sft", "train.steps=3")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("recipe", ["grpo", *for_release("dpo")])
def test_running_out_of_memory_shrinks_the_sizes_and_changes_nothing(train, monkeypatch, capsys, recipe):
    straight, hidden, calls = train(recipe, "train.steps=4", out="straight"), Policy.hidden, []

    def small_device(self, inputs):
        length = inputs["input_ids"].numel()
        rows = length if isinstance(getattr(inputs["minirl_layout"], "layout", None), BlockAttention) else 0
        calls.append(torch.is_grad_enabled())
        # Only after a backward pass has left gradients behind, and in decoding.
        if (calls[-1] and length > 70) or (calls[-1] and sum(calls) == 3) or rows > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return hidden(self, inputs)

    monkeypatch.setattr(Policy, "hidden", small_device)
    train(recipe)
    said = capsys.readouterr().err
    assert "trying again with train.micro_batch_tokens=" in said
    assert ("trying again with rollout.batch_size=" in said) == (recipe == "grpo")
    assert_same_curve(train(recipe, "train.steps=4"), straight)
    assert "out of memory" not in capsys.readouterr().err  # the sizes were saved


def test_a_row_that_cannot_fit_says_what_to_change(train, monkeypatch):
    def no_memory(self, batch):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Policy, "logprobs", no_memory)
    with pytest.raises(MinirlError, match=r"single row\. Lower data\.max_length"):
        train("sft")


def test_the_best_checkpoint_is_kept_and_patience_stops_the_run(train, tmp_path, capsys):
    rows = [row | {"chosen": " good", "prompt": "Another"} for row in toys.pairs(3)]
    common = [f"data.eval_path={toys.write_rows(tmp_path / 'eval.jsonl', rows)}", "optimizer.lr=0.02", "eval.every=2"]
    common += ["eval.best=eval/loss", "eval.patience=3", "checkpoint.keep=1"]
    train("sft", *common, "train.steps=4")
    run = train("sft", *common, "train.steps=200")
    best = min(lines(run, evaluations=True), key=lambda line: line["eval/loss"])["step"]
    assert 0 < best == run.step - 6
    assert saved(run.output_dir) == [f"step-{best:06d}", f"step-{run.step:06d}"]
    assert f"best:   step {best} " in capsys.readouterr().out
    assert train("sft", *common, "train.steps=200").step == run.step
    with pytest.raises(InputError, match=r"eval\.best must be one of eval/loss"):
        train("sft", *common, "eval.best=eval/los", out="typo")


def test_a_failed_evaluation_loses_no_step_and_is_made_up_for(train, toy, tmp_path, monkeypatch):
    common = f"data.eval_path={toy}/pairs.jsonl", "train.steps=4", "eval.every=3", "eval.best=reward"
    straight, evaluate, calls = train("ppo", *common, out="straight"), PPO.evaluate, iter([True, False])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PPO, "evaluate", lambda *args: evaluate(*args) if next(calls) else 1 / 0)
        train("ppo", *common)
    assert saved(tmp_path / "run") == ["start", "step-000003"]
    train("ppo", *common)
    shutil.rmtree(tmp_path / "run/checkpoints/step-000004")
    assert_same_run(train("ppo", *common), straight)
    assert lines(tmp_path / "run", evaluations=True) == lines(straight, evaluations=True)


def test_half_an_update_is_never_saved(train, tmp_path, monkeypatch, at_step):
    at_step(3, lambda: monkeypatch.setattr("minirl.train.optimizer.Optimizer._step_in_float32", None))
    with pytest.raises(TypeError):
        train("sft", "model.precision=bf16", "train.steps=4")
    assert not (tmp_path / "run/checkpoints").exists()


COUNTING = """
import torch
class Counting(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "k": 0})
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    p -= group["lr"] * group["k"] * p.grad
"""


def test_an_optimizers_own_running_values_are_resumed(train, tmp_path):
    (tmp_path / "mine.py").write_text(COUNTING)
    name = f"optimizer.name={tmp_path}/mine.py:Counting"
    train("sft", name, "train.steps=1")
    assert_same_run(train("sft", name), train("sft", name, out="straight"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("more", [[], ["optimizer.in_backward=true", "optimizer.max_grad_norm=null"]])
def test_an_optimizer_that_counts_its_steps_counts_each_update_once(assemble, tmp_path, precision, more):
    (tmp_path / "mine.py").write_text(COUNTING)
    trainer = assemble("sft", f"optimizer.name={tmp_path}/mine.py:Counting", f"model.precision={precision}", *more)
    trainer.step(), trainer.step()
    assert {group["k"] for group in trainer.optimizer.inner.param_groups} == {2}


@pytest.mark.parametrize("recipe", ["reward", "dpo"], ids=["declared", "by default"])
def test_other_files_beside_the_weights_do_not_count_and_margins_do(train, tmp_path, recipe):
    model = toys.save_model(tmp_path / "model")

    def go(margin, steps):
        rows = toys.write_rows(tmp_path / "rows.jsonl", [row | {"margin": margin} for row in toys.pairs()])
        return train(recipe, f"model.name={model}", f"data.path={rows}", f"train.steps={steps}")

    go(1, 1)
    (model / "consolidated.safetensors").write_text("the same weights for another library")
    assert go(1.0, 2).step == 2
    with pytest.raises(InputError, match=r"data\.path"):
        go(2, 3)


@pytest.mark.parametrize("reader", ["recipe", "reward", "nobody"])
def test_a_column_that_is_read_may_not_change(reader, train, tmp_path):
    recipe = "ppo" if reader == "reward" else "sft"
    settings = [f"data.path={tmp_path}/rows.jsonl"]
    if reader == "recipe":  # it does not say in `uses` what it reads
        source = Path(minirl.__file__).with_name("recipes") / "sft.py"
        settings += [f"recipe={shutil.copy(source, tmp_path / 'mine.py')}"]
    toys.write_rows(tmp_path / "rows.jsonl", [row | {"weight": 1} for row in toys.pairs()])
    train(recipe, *settings)
    toys.write_rows(tmp_path / "rows.jsonl", [{"weight": 1} | row for row in toys.pairs()])
    train(recipe, *settings, "train.steps=3")
    toys.write_rows(tmp_path / "rows.jsonl", [row | {"weight": 2} for row in toys.pairs()])
    if reader == "nobody":
        assert train(recipe, *settings, "train.steps=4").step == 4
    else:
        with pytest.raises(InputError, match=r"data\.path: .*not what it was"):
            train(recipe, *settings, "train.steps=4")
