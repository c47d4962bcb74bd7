import math
from dataclasses import replace

import pytest
import torch

from minirl import MinirlError
from minirl.config.settings import Config, ModelSettings, OptimizerSettings, TrainSettings
from minirl.data.batch import Batch, Example
from minirl.runtime import Runtime
from minirl.train.learner import Learner
from minirl.train.optimizer import Optimizer, ParameterGroup, schedule
from tests.toys import random_batch


def make_learner(weight, tokens=1000, precision="fp32", **settings):
    """Return a learner that trains one weight, and has no model."""
    settings = OptimizerSettings(**{"name": "torch.optim.SGD", "lr": 1.0, "max_grad_norm": None} | settings)
    config = Config(recipe="", model=ModelSettings(name=""), data=None, train=TrainSettings(micro_batch_tokens=tokens))
    learner = Learner(Runtime("cpu", precision), replace(config, optimizer=settings))
    learner.optimizer = Optimizer(settings, [ParameterGroup({"w": weight}, settings.lr)], config.seed)
    return learner


@pytest.mark.parametrize("tokens", [1, 1000])
@pytest.mark.parametrize(("per", "expected"), [("token", 1.3), ("completion", 2.5), ("row", 2.5)])
def test_the_mean_is_over_the_whole_step(tokens, per, expected):
    weight, each = torch.nn.Parameter(torch.ones(1)), torch.tensor([4.0, 1.0])
    batch = Batch([Example([0], [[0]]), Example([0], [[0] * 9])])

    def loss(part):
        losses = each[part.index] * weight
        return (losses[:, None].expand(-1, 9) if per == "token" else losses), {"absent": losses[:0]}

    metrics = make_learner(weight, tokens).step(batch, loss, per=per)
    assert metrics == pytest.approx({"loss": expected, "grad_norm": expected})
    assert weight.item() == pytest.approx(1 - expected)


def test_the_norm_is_reported_before_clipping():
    weight = torch.nn.Parameter(torch.zeros(2))
    learner = make_learner(weight, max_grad_norm=1.0)
    metrics = learner.step(random_batch(0, [1]), lambda part: (weight[None] @ torch.tensor([3.0, 4.0]), {}), per="row")
    assert metrics["grad_norm"] == pytest.approx(5)
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


def test_an_infinite_gradient_changes_nothing_and_repeats_end_the_run(capsys):
    weight, batch = torch.nn.Parameter(torch.ones(1)), random_batch(0, [1])
    learner = make_learner(weight, name="adamw", lr=0.1)

    def step(scale):
        return learner.step(batch, lambda part: (weight * scale, {}), per="row")

    step(1)
    before = [x.clone() for x in (weight, *learner.optimizer.inner.state[weight].values())]
    assert step(math.inf)["skipped"] == 1
    torch.testing.assert_close([weight, *learner.optimizer.inner.state[weight].values()], before, rtol=0, atol=0)
    assert "update is skipped" in capsys.readouterr().err
    assert "skipped" not in step(1)
    step(math.nan), step(math.nan)
    with pytest.raises(MinirlError, match="not finite 3 times") as failure:
        step(math.inf)
    assert failure.value.status == 1


def test_a_gradient_that_is_infinite_at_any_scale_leaves_the_scale_as_it_was():
    weight, batch = torch.nn.Parameter(torch.zeros(1)), random_batch(0, [1])
    learner = make_learner(weight, precision="fp16-mixed")
    assert learner.step(batch, lambda part: (weight.sqrt(), {}), per="row")["skipped"] == 1
    assert learner.step(batch, lambda part: (weight * 1, {}), per="row")["loss_scale"] == 2**16


def test_a_loss_of_the_wrong_shape_is_refused():
    weight = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(MinirlError, match=r"per row must have shape \(4,\), not \(\)"):
        make_learner(weight).step(random_batch(), lambda part: (weight.mean(), {}), per="row")


@pytest.mark.parametrize("seed", range(20))
def test_any_split_holds_each_completion_once_within_the_budget(seed):
    batch = random_batch(seed, [1, 5, 2, 8, 1]).rows([3, 0, 4, 1])
    tokens, whole_rows, padded = 5 * seed + 1, seed % 2 == 0, seed % 4 < 2
    parts = batch.split(tokens, whole_rows=whole_rows, padded=padded)

    def contents(part):
        sequences = [(e.prompt, c) for e in part.examples for c in e.completions]
        return list(zip(part.index.tolist(), sequences, strict=True))

    assert sorted(item for part in parts for item in contents(part)) == sorted(contents(batch))
    assert all(p.tokens(padded=padded) <= tokens or len(p if whole_rows else p.index) == 1 for p in parts)
    assert not whole_rows or sum(map(len, parts)) == len(batch)
    learner = make_learner(torch.nn.Parameter(torch.ones(1)), tokens)
    assert learner.score(batch, lambda part: part.index).tolist() == batch.index.tolist()


def test_short_rows_fill_the_room_that_long_ones_leave():
    batch = Batch([Example([1] * size, [[2]]) for size in (6, 5, 3, 2)])
    assert [part.index.tolist() for part in batch.split(10, whole_rows=True, padded=False)] == [[0, 3], [1, 2]]


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit"])
def test_bf16_weights_keep_small_updates(name):
    weight = torch.nn.Parameter(torch.full((64, 64), 0.02, dtype=torch.bfloat16))
    start, optimizer = weight.float().mean().item(), make_learner(weight, name=name, lr=1e-6).optimizer
    for optimizer.num_updates in range(1000):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.dtype == torch.bfloat16
    assert start - weight.float().mean().item() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(kind, expected):
    settings = OptimizerSettings(schedule=kind, warmup_steps=2)
    assert [schedule(settings, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("ratio", "steps", "warmup"), [(0.07, 100, 7), (0.1, 25, 3), (0.01, 5, 1), (1, 4, 4)])
def test_a_warm_up_ratio_is_that_share_of_the_steps_rounded_up(ratio, steps, warmup):
    both = (
        OptimizerSettings(schedule="cosine", warmup_ratio=ratio),
        OptimizerSettings(schedule="cosine", warmup_steps=warmup),
    )
    assert all(schedule(both[0], step, steps) == schedule(both[1], step, steps) for step in range(1, steps + 1))
    with pytest.raises(ValueError, match="leave the other at 0"):
        OptimizerSettings(warmup_ratio=ratio, warmup_steps=warmup)


def test_bf16_gradients_keep_small_micro_batches():
    weight = torch.nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16))
    batch, shares = Batch([Example([0], [[0]])] * 401), torch.tensor([1000.0] + [1.0] * 400)
    metrics = make_learner(weight, 1).step(batch, lambda part: (shares[part.index] * weight.sum(), {}), per="row")
    assert metrics["grad_norm"] == pytest.approx(64 * 1400 / 401, rel=0.01)
