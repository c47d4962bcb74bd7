"""What reaches wandb and TensorBoard, read back from the files that they write."""

import json
import shutil
import time
from unittest import mock

import pytest

from minirl import InputError
from tests import toys


def wandb_records(folder):
    """Return the records of the offline run in `folder`."""
    from wandb.proto.wandb_internal_pb2 import Record

    # The file has a 7-byte header, and so has each record: a checksum, a length and a type.
    (path,) = folder.glob("offline-run-*/*.wandb")
    data = path.read_bytes()
    assert len(data) < 32768  # a longer file splits its records into blocks
    records = []
    start = 7
    while start < len(data):
        size = int.from_bytes(data[start + 4 : start + 6], "little")
        records.append(Record.FromString(data[start + 7 : start + 7 + size]))
        start += 7 + size
    return records


def logged_values(record):
    return {item.key or item.nested_key[0]: item.value_json for item in record.history.item}


def test_an_offline_run_keeps_its_id_and_our_steps_across_a_resume(train, tmp_path, monkeypatch):
    import wandb

    for name in "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    common = "wandb.mode=offline", "checkpoint.every=2", "eval.samples=1"
    folder = train("sft", *common, "train.steps=3").output_dir
    shutil.rmtree(folder / "checkpoints/step-000003")  # saved at 2, logged to 3
    shutil.move(folder / "wandb", tmp_path / "first")
    train("sft", *common, "train.steps=4")
    wandb.teardown()
    assert [line["step"] for line in toys.lines(folder)] == [1, 2, 3, 4]

    ids = set()
    for home, steps in (tmp_path / "first", [1, 2, 3]), (folder / "wandb", [3, 4]):
        records = wandb_records(home)
        (run,) = [record.run for record in records if record.HasField("run")]
        ids.add(run.run_id)
        assert "optimizer" in {item.key for item in run.config.update}
        assert any(record.metric.step_metric == "step" for record in records)
        rows = [logged_values(record) for record in records]
        assert [json.loads(row["step"]) for row in rows if "loss" in row] == steps
        assert any("samples" in row for row in rows)
    assert len(ids) == 1


def test_training_goes_on_when_wandb_fails(train, monkeypatch, capsys):
    def fail(**options):
        raise ConnectionError("no route")

    monkeypatch.setattr("wandb.init", fail)
    assert train("sft", "wandb.mode=offline").step == 2
    assert capsys.readouterr().err.count("wandb failed (no route)") == 1


@pytest.fixture
def accelerate_state():
    """accelerate's global state, emptied for the test, since TRL's trainers leave theirs behind."""
    from accelerate import PartialState

    with mock.patch.dict(PartialState._shared_state, clear=True):
        yield PartialState._shared_state


def test_tensorboard_has_each_step_once_after_a_resume_that_repeats_some(train, accelerate_state):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    common = "trackers=[tensorboard]", "data.eval_fraction=0.2", "checkpoint.every=2"
    run = train("sft", *common, "train.steps=3").output_dir
    shutil.rmtree(run / "checkpoints/step-000003")
    time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second in their names
    train("sft", *common, "train.steps=4")

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for name, lines in ("loss", toys.lines(run)), ("eval/loss", toys.lines(run, evaluations=True)):
        expected = [(line["step"], pytest.approx(line[name])) for line in lines]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
    assert accelerate_state == {}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tensorbored", "is none of .*tensorboard"),
        ("aim", "pip install aim"),
    ],
)
def test_a_tracker_that_cannot_be_used_is_refused_before_training(train, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        train("sft", f"trackers=[{name}]")
    assert not (tmp_path / "run").exists()
