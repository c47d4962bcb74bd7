from itertools import pairwise

import pytest

from minirl import InputError
from minirl.train import learner
from tests import toys

FP16 = "model.precision=fp16-mixed"


def test_the_scale_grows_and_falls_and_a_resume_keeps_its_place(train, monkeypatch):
    monkeypatch.setattr(learner, "GROWTH_INTERVAL", 2)
    straight = train("sft", FP16, "train.steps=12", out="straight")
    scales = [line["loss_scale"] for line in toys.lines(straight)]
    changes = [after / before for before, after in pairwise(scales)]
    assert max(changes) == 2
    assert min(changes) < 1
    assert not any("skipped" in line for line in toys.lines(straight))
    train("sft", FP16, "train.steps=3")  # between two doublings
    toys.assert_same_run(train("sft", FP16, "train.steps=12"), straight)


def test_the_scale_changes_no_update(train):
    scaled, exact = (toys.lines(train("sft", p, out=p))[0] for p in (FP16, "model.precision=fp32"))
    assert scaled["loss_scale"] > 1000
    assert scaled["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.01)


def test_updates_that_cannot_be_taken_back_are_refused(train):
    with pytest.raises(InputError, match="cannot take back an update that overflowed"):
        train("sft", FP16, "optimizer.in_backward=true", "optimizer.max_grad_norm=null")
