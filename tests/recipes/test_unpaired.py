"""KTO and BCO."""

import math

import pytest
import torch
import transformers

from minirl import InputError
from minirl.recipe import Batch, Run
from tests import toys
from tests.toys import lines, own_logprobs


@pytest.fixture
def labelled(tmp_path):
    def write(labels):
        rows = [{"prompt": r["prompt"], "completion": r["chosen"]} for r in toys.pairs(len(labels))]
        rows = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
        return f"data.path={toys.write_rows(tmp_path / 'labelled.jsonl', rows)}"

    return write


@pytest.fixture
def also(monkeypatch):
    """A list that gets each run, with the function by which it names further rows to the reference."""
    seen = []
    reference = Run.reference

    def noting(run, policy, *, also=None):
        seen.append((run, also))
        return reference(run, policy, also=also)

    monkeypatch.setattr(Run, "reference", noting)
    return seen


def test_kto_rotates_completions_and_never_gives_a_prompt_its_own(train, also):
    train("kto", "train.steps=1")
    run, mismatched = also[0]
    rows = run.data.take(range(8))  # four prompts, each twice
    for picked, donors in ([0, 2, 4], [4, 0, 2]), ([0, 1, 2, 3], [3, 3, 1, 1]), ([0], [2]), ([4, 5], [0, 0]):
        mixed = mismatched(Batch([rows[n] for n in picked])).examples
        expected = [(rows[n].prompt, rows[donor].completions) for n, donor in zip(picked, donors, strict=True)]
        assert [(e.prompt, e.completions) for e in mixed] == expected


def test_a_kto_step_with_a_baseline_above_0(train, toy, also, labelled):
    data, labels = labelled([1, 1, 0, 1]), torch.tensor([True, True, False, True])
    run = train("kto", data, "data.shuffle=false", "train.steps=4", "checkpoint.every=1", "kto.undesirable_weight=3")
    recipes_run, mismatched = also[0]
    batch = Batch(recipes_run.data.take(range(4)))
    folders = run.output_dir / "checkpoints/step-000003/policy", toy / "model"
    policy, reference = map(transformers.AutoModelForCausalLM.from_pretrained, folders)
    gain, other = ((own_logprobs(policy, b) - own_logprobs(reference, b)).sum(1) for b in (batch, mismatched(batch)))
    kl = other.mean().item()
    loss = torch.where(labels, 1 - (0.1 * (gain - kl)).sigmoid(), 3 * (1 - (0.1 * (kl - gain)).sigmoid())).mean()
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(policy.parameters()))]).norm()
    assert kl > 0.1
    assert [run.metrics[name] for name in ("kl", "loss", "grad_norm")] == pytest.approx(
        [kl, loss.item(), norm.item()], rel=1e-4
    )


def test_kto_trains_a_last_batch_of_one_row_and_refuses_a_batch_size_of_one(train, labelled):
    assert [line["kl"] >= 0 for line in lines(train("kto", labelled([1, 0, 1, 0, 1])))] == [True, True]
    with pytest.raises(InputError, match="at least 2"):
        train("kto", "train.batch_size=1")
    assert train("kto", "train.batch_size=1", "kto.loss=apo_zero_unpaired", out="apo").step == 2


@pytest.mark.parametrize("recipe", ["kto", "bco"])
def test_an_absent_class_is_left_out(train, labelled, recipe):
    first, second = lines(train(recipe, labelled([1] * 4 + [0] * 4), "data.shuffle=false"))
    assert math.isfinite(first["loss"] + second["loss"])
    assert {"rewards/chosen", "rewards/rejected", "rewards/margins"} & set(first) == {"rewards/chosen"}
    assert {"logps/chosen", "logps/rejected", "rewards/margins"} & set(second) == {"logps/rejected"}


def test_kto_advises_on_unbalanced_classes(train, labelled, capsys):
    train("kto", labelled([1, 0, 0, 0]))
    assert "set kto.desirable_weight between 3 and 4" in capsys.readouterr().err
    train("kto", labelled([1, 0, 0, 0]), "kto.desirable_weight=3.5", out="balanced")
    assert "warning" not in capsys.readouterr().err


def test_bcos_baseline_is_the_mean_of_earlier_steps_whatever_is_evaluated(train, toy):
    common = f"data.eval_path={toy}/pairs.jsonl", "eval.every=1", "train.batch_size=8", "optimizer.lr=0.01"
    train("bco", *common)
    steps = lines(train("bco", *common, "train.steps=5"))
    sizes, means = [8, 8, 4, 8], [line["rewards/mean"] for line in steps]
    expected = [sum(n * mean for n, mean in zip(sizes[:k], means, strict=False)) / sum(sizes[:k]) for k in range(1, 5)]
    assert [line["baseline"] for line in steps] == pytest.approx([0, *expected])
    assert abs(expected[-1]) > 0.01


@pytest.fixture
def matching(tmp_path, labelled):
    """The overrides for BCO with distribution matching."""
    encoder = toys.save_model(tmp_path / "encoder", "bert", kind="AutoModel", pad_token_id=0)
    return f"bco.embedding_model={encoder}", labelled([1, 0, 0, 1, 1, 0, 1, 0])


def test_distribution_matching_weighs_undesirable_rows_by_their_odds(train, matching, before_each_step):
    """The policy does not move, so each row's loss is log 2 times its weight. Half are undesirable."""
    chances = iter([0.8, 0.1, 0.99])

    def give_every_prompt_one_chance(recipe):
        chance = next(chances)
        recipe.run.state["prompt_classifier"] = [0.0] * 32 + [math.log(chance / (1 - chance))]

    before_each_step("bco", give_every_prompt_one_chance)
    run = train("bco", *matching, "data.shuffle=false", "optimizer.lr=0", "train.steps=3")
    expected = [math.log(2) * (1 + weight) / 2 for weight in (4, 0.5, 10)]
    assert [line["loss"] for line in lines(run)] == pytest.approx(expected)


def test_distribution_matching_resumes_exactly(train, matching):
    train("bco", *matching, "train.steps=1")
    straight = train("bco", *matching, out="straight")
    toys.assert_same_run(train("bco", *matching), straight)
    assert lines(straight)[0]["loss"] != pytest.approx(math.log(2), abs=1e-4)
