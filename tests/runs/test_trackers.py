import json
import shutil
import time

import pytest

from minirl import InputError
from tests.toys import lines


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # A 7-byte file header, then records that each have a checksum, a length and a type. These files fill no block.
    data, place = path.read_bytes(), 7
    assert len(data) < 32768
    while place < len(data):
        size = int.from_bytes(data[place + 4 : place + 6], "little")
        yield Record.FromString(data[place + 7 : place + 7 + size])
        place += 7 + size


def test_an_offline_run_keeps_its_id_and_our_steps_across_a_resume(train, tmp_path, monkeypatch):
    import wandb

    for name in "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    common = "wandb.mode=offline", "checkpoint.every=4", "eval.samples=2"
    folder = train("sft", *common, "train.steps=6").output_dir
    shutil.rmtree(folder / "checkpoints/step-000006")  # saved at 4, logged to 6
    shutil.move(folder / "wandb", tmp_path / "first")
    train("sft", *common, "train.steps=7")
    wandb.teardown()
    assert [line["step"] for line in lines(folder)] == [1, 2, 3, 4, 5, 6, 7]
    ids, steps = set(), []
    for home in tmp_path / "first", folder / "wandb":
        found = list(records(next(home.glob("offline-run-*/*.wandb"))))
        (run,) = [record.run for record in found if record.HasField("run")]
        ids.add(run.run_id)
        assert "optimizer" in {item.key for item in run.config.update}
        assert any(record.metric.step_metric == "step" for record in found)
        rows = [{item.key or item.nested_key[0]: item.value_json for item in r.history.item} for r in found]
        steps.append([json.loads(row["step"]) for row in rows if "loss" in row])
        assert any("samples" in row for row in rows)
    assert len(ids) == 1
    assert steps == [[1, 2, 3, 4, 5, 6], [5, 6, 7]]


def test_training_goes_on_when_wandb_fails(train, monkeypatch, capsys):
    def fail(**options):
        raise ConnectionError("no route")

    monkeypatch.setattr("wandb.init", fail)
    assert train("sft", "wandb.mode=offline").step == 2
    assert capsys.readouterr().err.count("wandb failed (no route)") == 1


def test_tensorboard_has_each_step_once_after_a_resume_that_repeats_some(train):
    from accelerate import PartialState
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = "trackers=[tensorboard]", "data.eval_fraction=0.2", "checkpoint.every=2"
    run = train("sft", *logged, "train.steps=3").output_dir
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    time.sleep(1)  # TensorBoard orders its files by the second in their names
    train("sft", *logged, "train.steps=4")
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for name, logged_lines in ("loss", lines(run)), ("eval/loss", lines(run, evaluations=True)):
        assert [(each.step, each.value) for each in events.Scalars(name)] == [
            (line["step"], pytest.approx(line[name])) for line in logged_lines
        ]
    assert PartialState._shared_state == {}


@pytest.mark.parametrize(("name", "message"), [("tensorbored", "is none of .*tensorboard"), ("aim", "pip install aim")])
def test_a_tracker_that_cannot_be_used_is_refused_before_training(train, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        train("sft", f"trackers=[{name}]")
    assert not (tmp_path / "run").exists()
