"""`linear_jsd` against torch's own KL between whole distributions, in float64."""

import random

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

from minirl.ops import linear_jsd
from minirl.ops.divergence import jsd_from_logps
from minirl.ops.tiles import PatchedWeight

BETAS = [0.0, 0.1, 0.5, 0.9, 1.0]


def logits(hidden, weight, bias=None, scale=1.0, softcap=None):
    raw = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double())) * scale
    return raw if softcap is None else softcap * torch.tanh(raw / softcap)


def plain(student, teacher, beta):
    vocab = min(student.shape[-1], teacher.shape[-1])
    p, q = Categorical(logits=student[..., :vocab]), Categorical(logits=teacher[..., :vocab])
    if beta in (0, 1):
        return kl_divergence(p, q) if beta else kl_divergence(q, p)
    mixture = Categorical(probs=(1 - beta) * p.probs + beta * q.probs)
    return beta * kl_divergence(q, mixture) + (1 - beta) * kl_divergence(p, mixture)


def side(tokens, width, vocab, dtype=torch.float32):
    shapes = (*tokens, width), (vocab, width), (vocab,)
    return [(torch.randn(shape, dtype=torch.float64) * 0.7).to(dtype).requires_grad_() for shape in shapes]


def assert_agree(ours, theirs, inputs):
    upstream = torch.randn(ours.shape)
    found, wanted = ([x.double(), *torch.autograd.grad(x, inputs, upstream.to(x.dtype))] for x in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients_for_any_shapes_and_options(seed):
    draw, beta = random.Random(seed), BETAS[seed % len(BETAS)]
    torch.manual_seed(seed)
    tokens, temperature = draw.choice([(1,), (13,), (3, 5)]), draw.choice([1.0, 0.7, 2.0])
    student, teacher = (side(tokens, draw.randint(1, 12), draw.choice([2, 37, 37, 48])) for _ in range(2))
    scales, caps = draw.choices([1.0, 0.25], k=2), draw.choices([None, 1.5], k=2)
    options = {"bias": student[2], "logit_scale": scales[0], "softcap": caps[0], "teacher_bias": teacher[2]}
    options |= {"teacher_logit_scale": scales[1], "teacher_softcap": caps[1], "chunk_size": draw.choice([None, 1, 7])}
    ours = linear_jsd(*student[:2], *teacher[:2], beta=beta, temperature=temperature, **options)
    sides = [logits(*each, *rest) / temperature for each, *rest in zip((student, teacher), scales, caps, strict=True)]
    assert torch.autograd.grad(ours.sum(), teacher, allow_unused=True, retain_graph=True) == (None,) * 3
    assert_agree(ours, plain(*sides, beta), student)


@pytest.mark.parametrize("beta", BETAS)
def test_the_form_for_whole_logits(beta):
    student, teacher = torch.randn(2, 6, 20, generator=torch.Generator().manual_seed(0))
    student.requires_grad_()
    ours = jsd_from_logps(student.log_softmax(1), teacher.log_softmax(1), beta)
    assert_agree(ours, plain(student.double(), teacher.double(), beta), [student])


@pytest.mark.parametrize("beta", BETAS)
def test_far_logits_banned_tokens_and_a_teacher_in_bf16(beta):
    torch.manual_seed(0)
    (hidden, weight, _), (teacher_hidden, teacher_weight, _) = side((9,), 4, 30), side((9,), 8, 30, torch.bfloat16)
    bias, teacher_bias = torch.full((30,), 40.0), torch.full((30,), -40.0)
    bias[:8] = teacher_bias[:8] = -torch.inf  # a whole block, and a part of the next
    options = {"bias": bias, "teacher_bias": teacher_bias, "beta": beta, "chunk_size": 6}
    ours = linear_jsd(hidden, weight, teacher_hidden, teacher_weight, **options)
    assert ours.dtype == torch.float32
    theirs = plain(logits(hidden, weight[8:]), logits(teacher_hidden, teacher_weight[8:]), beta)
    assert_agree(ours, theirs, [hidden, weight])


def test_rows_that_train_in_a_frozen_head():
    torch.manual_seed(0)
    (hidden, weight, _), teacher, ids = side((9,), 4, 30), side((9,), 6, 30), [3, 4, 29]
    weight, rows = weight.detach(), torch.randn(3, 4, requires_grad=True)
    ours = linear_jsd(hidden, PatchedWeight(weight, ids, torch.tensor(ids), rows), *teacher[:2], chunk_size=4)
    theirs = plain(logits(hidden, weight.index_copy(0, torch.tensor(ids), rows)), logits(*teacher[:2]), 1)
    assert_agree(ours, theirs, [hidden, rows])


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_no_pass_holds_all_logits(beta):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    student, teacher, saved = side((300,), 4, 20_000), side((300,), 8, 20_000), []
    with Largest() as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        linear_jsd(*student[:2], *teacher[:2], beta=beta).sum().backward()
    assert seen.size <= 2**20 < 300 * 20_000 / 5
    assert sum(x.numel() for x in saved) == 300 * 5 + sum(x.numel() for x in (*student[:2], *teacher[:2]))


def test_no_tokens_and_wrong_arguments():
    hidden, weight, _ = side((0,), 4, 30)
    linear_jsd(hidden, weight, hidden, weight).sum().backward()
    assert hidden.grad.shape == (0, 4)
    for options, message in ({"beta": 1.5}, "beta"), ({"temperature": 0}, "temperature"):
        with pytest.raises(ValueError, match=message):
            linear_jsd(hidden, weight, hidden, weight, **options)
    with pytest.raises(ValueError, match="do not match"):
        linear_jsd(hidden, weight, torch.zeros(1, 4), weight)
