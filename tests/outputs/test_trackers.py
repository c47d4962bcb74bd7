import json
import shutil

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
