import math

import numpy as np
import pytest

from minirl.train.learner import Learner
from minirl.train.reference import LogprobCache
from tests import toys
from tests.toys import assert_same_run, lines
from tests.train.cases import for_release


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


def test_a_few_pairs_are_overfitted_with_one_model_in_memory(train, assemble, toy):
    assert (list(assemble("dpo").learner.frozen), list(assemble("ppo").learner.frozen)) == ([], ["reference"])
    run = train("dpo", "data.limit=4", f"data.eval_path={toy}/pairs.jsonl", "data.eval_limit=4", "train.steps=8")
    assert run.metrics["loss"] < 0.6
    assert run.metrics["eval/loss"] < 0.6


@pytest.mark.parametrize("loss", ["simpo", "orpo", "cpo"])
def test_reference_free_losses_score_nothing(train, fresh_cache, loss):
    assert train("dpo", f"dpo.loss={loss}").step == 2
    assert not (fresh_cache / "reference").exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("logprobs", "flipped"),
        ("index.npz", "cut"),
        ("manifest.json", "cut"),
        *for_release(("logprobs", "cut"), ("index.npz", "flipped"), ("manifest.json", "flipped")),
    ],
)
def test_a_damaged_cache_is_scored_again(train, fresh_cache, capsys, name, damage):
    first = train("dpo", out="first")
    (path,) = fresh_cache.glob(f"reference/*/*/{name}")
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content[:20] if damage == "cut" else content)
    assert_same_run(first, train("dpo"))
    assert "damaged" in capsys.readouterr().err


def test_the_first_entry_to_be_written_stands_for_every_run(tmp_path):
    one, other = LogprobCache(tmp_path), LogprobCache(tmp_path)
    one.pending |= {2**63 + 1: np.array([1.0, 2.0]), 7: np.array([3.0])}
    other.pending |= {7: np.array([4.0]), 2**63: np.array([5.0, 6.0, 7.0])}
    for cache in one, other, one:
        cache.flush()
    for cache in one, other, LogprobCache(tmp_path):
        assert [cache.get(key).tolist() for key in (7, 2**63, 2**63 + 1)] == [[3], [5, 6, 7], [1, 2]]
        assert cache.get(8) is cache.get(2**64 - 1) is None


def test_scoring_that_is_cut_off_keeps_what_it_has_done(train, fresh_cache, monkeypatch, capsys):
    score, calls = Learner.score, iter([True, False])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "score", lambda *args, **options: score(*args, **options) if next(calls) else 1 / 0)
        train("dpo")
    train("dpo")
    assert "reference: scored 4 rows" in capsys.readouterr().err
