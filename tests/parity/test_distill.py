import pytest
import torch
import transformers
import trl
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from minirl import ops
from tests.parity.oracle import PROMPTS, STOPS, assert_close, assert_same_curves, replaying

BETAS = [0.0, 0.3, 1.0]


@pytest.mark.parametrize(
    "beta", [pytest.param(0.0, marks=pytest.mark.release), 0.3, pytest.param(1.0, marks=pytest.mark.release)]
)
def test_curves(sides, sampled, beta):
    teacher = str(sides.models / "teacher")
    rollout = {"max_new_tokens": 8, "temperature": 0.8, "stop_token_ids": STOPS}
    ours = sides.ours("distill", PROMPTS, {"teacher": teacher, "beta": beta}, rollout=rollout)
    assert len(set(map(len, sampled[0]))) > 1
    parts = {"teacher_model": transformers.AutoModelForCausalLM.from_pretrained(teacher)}
    trainer, options = replaying(trl.DistillationTrainer, sampled), {"temperature": 0.8, "shuffle_dataset": False}
    theirs = sides.theirs("distill", trainer, trl.DistillationConfig, PROMPTS, parts=parts, beta=beta, **options)
    assert_same_curves(ours, theirs, "entropy")


@pytest.mark.parametrize("beta", BETAS)
def test_every_gradient(beta):
    torch.manual_seed(0)
    student = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 8), (50, 8), (50,))]
    teacher = [torch.randn(shape) for shape in ((2, 5, 12), (50, 12), (50,))]
    options = {"bias": student[2], "teacher_bias": teacher[2], "logit_scale": 0.5, "teacher_softcap": 3.0}
    ours = ops.linear_jsd(*student[:2], *teacher[:2], beta=beta, temperature=0.7, chunk_size=7, **options).mean()
    options = {"student_lm_head_bias": student[2], "teacher_lm_head_bias": teacher[2], "student_logit_scale": 0.5}
    options |= {"teacher_final_logit_softcapping": 3.0, "temperature": 0.7}
    theirs = _chunked_divergence_loss(student[0], teacher[0], student[1], teacher[1], torch.ones(2, 5), beta, **options)
    assert_close(*([loss, *torch.autograd.grad(loss, student)] for loss in (ours, theirs[0])))
