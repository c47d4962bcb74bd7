import math
import sqlite3

import pytest

from minirl.models.network import Network
from tests import toys
from tests.toys import assert_same_run, lines


def test_the_cache_is_hit_only_by_the_same_weights_tokens_and_precision(train, tmp_path, fresh_cache, capsys):
    model = toys.save_model(tmp_path / "model")
    names = (f"run{n}" for n in range(99))

    def scored(*overrides):
        run = train("dpo", f"model.name={model}", "train.steps=3", *overrides, out=next(names))
        assert lines(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)
        return "reference: scored" in capsys.readouterr().err

    assert scored()
    assert not scored("optimizer.lr=1e-4", "dpo.beta=0.5", "dpo.ld_alpha=0.5", "train.batch_size=3")
    assert scored("model.precision=bf16")
    assert scored("data.as_chat=true")
    toys.save_model(model, seed=1)
    assert scored()
    adapter = train("sft", f"model.name={model}", "model.lora.rank=2").output_dir / "policy"
    assert scored(f"model.name={adapter}", "model.lora.rank=2")


def test_a_few_pairs_are_overfitted_with_one_model_in_memory(train, toy, monkeypatch):
    monkeypatch.setattr(Network, "copy_model", None)
    run = train("dpo", "data.limit=4", f"data.eval_path={toy}/pairs.jsonl", "data.eval_limit=4", "train.steps=8")
    assert run.metrics["loss"] < 0.6
    assert run.metrics["eval/loss"] < 0.6


@pytest.mark.parametrize("loss", ["simpo", "orpo", "cpo"])
def test_reference_free_losses_score_nothing(train, fresh_cache, loss):
    assert train("dpo", f"dpo.loss={loss}").step == 2
    assert not (fresh_cache / "reference").exists()


@pytest.mark.parametrize("damage", ["overwritten", "cut", "entry"])
def test_a_damaged_cache_is_scored_again(train, fresh_cache, capsys, damage):
    first = train("dpo", out="first")
    (path,) = (fresh_cache / "reference").iterdir()
    if damage == "entry":
        with sqlite3.connect(path) as db:
            db.execute("UPDATE logps SET value = CAST(substr(value, 1, length(value) - 1) || 'x' AS BLOB)")
        db.close()
    else:
        path.write_bytes(b"x" * 5000 if damage == "overwritten" else path.read_bytes()[:5000])
    assert_same_run(first, train("dpo"))
    assert "damaged" in capsys.readouterr().err
