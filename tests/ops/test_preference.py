import math

import pytest
import torch
from torch import log
from torch.testing import assert_close

from minirl.ops import DPO_LOSSES, dpo_loss


def sigma(x):
    return 1 / (1 + torch.exp(-x))


def papers(chosen, rejected, reference_chosen, reference_rejected, lengths, beta, eps, gamma=0.5, tau=0.05):
    """Every loss as its paper writes it, with no care for overflow."""
    w, v = chosen - reference_chosen, rejected - reference_rejected
    n, m = lengths
    rho = beta * (w - v)
    p = sigma(rho)
    odds_chosen, odds_rejected = (q / (1 - q) for q in ((chosen / n).exp(), (rejected / m).exp()))

    def cross_entropy(logit):
        return -(1 - eps) * log(sigma(logit)) - eps * log(sigma(-logit))

    return {
        "sigmoid": cross_entropy(rho),
        "sigmoid_norm": cross_entropy(beta / n.double() * w - beta / m.double() * v),
        "hinge": (1 - rho).clip(min=0),
        "ipo": (w / n - v / m - 1 / (2 * beta)) ** 2,
        "robust": ((1 - eps) * -log(p) - eps * -log(1 - p)) / (1 - 2 * eps),
        "exo_pair": p * log(p / (1 - eps)) + (1 - p) * log((1 - p) / eps),
        "nca_pair": -log(sigma(beta * w)) - sum(log(sigma(-beta * r)) for r in (w, v)) / 2,
        "bco_pair": -log(sigma(beta * w)) - log(1 - sigma(beta * v)),
        "sppo_hard": (w - (1 - 1 / 2) / beta) ** 2 + (v - (0 - 1 / 2) / beta) ** 2,
        # The paper's two APO losses go below zero. A constant 1 lifts them, and changes no gradient.
        "apo_zero": 1 - sigma(beta * w) + sigma(beta * v),
        "apo_down": 1 + sigma(beta * w) - sigma(beta * w - beta * v),
        "discopop": (1 - sigma(rho / tau)) * log(1 + torch.exp(-rho)) + sigma(rho / tau) * torch.exp(-rho),
        "simpo": cross_entropy(beta * chosen / n - beta * rejected / m - gamma),
        "orpo": -beta * log(sigma(log(odds_chosen / odds_rejected))),
        "cpo": cross_entropy(beta * chosen - beta * rejected),
    }


def pairs(size=50):
    logps = [(-1 - 12 * torch.rand(size, dtype=torch.float64)).requires_grad_() for _ in range(4)]
    return logps, (torch.randint(1, 20, (size,)), torch.randint(1, 20, (size,)))


def same(actual, expected, inputs):
    assert_close(actual, expected)
    pull = torch.randn_like(actual)
    assert_close(torch.autograd.grad(actual, inputs, pull), torch.autograd.grad(expected, inputs, pull))


@pytest.mark.parametrize("name", DPO_LOSSES)
def test_values_and_gradients(name):
    for beta, eps, gamma, tau in [(0.1, 0.001, 0.5, 0.05), (0.5, 0.3, 1.2, 0.4), (0.3, 0.0, 0.0, 0.1)]:
        if name == "exo_pair" and not eps:
            continue
        logps, lengths = pairs()
        options = {"beta": beta, "label_smoothing": eps, "simpo_gamma": gamma, "discopop_tau": tau}
        actual = dpo_loss(*logps, loss=name, lengths=lengths, **options)
        same(actual, papers(*logps, lengths, beta, eps, gamma, tau)[name], logps[:2])


def test_a_mix_is_the_weighted_sum():
    logps, lengths = pairs()
    mix = {"simpo": 0.25, "sigmoid": 1.0, "orpo": 2.0, "ipo": 0.1, "cpo": 0.5}
    each = papers(*logps, lengths, 0.1, 0.0)
    same(dpo_loss(*logps, loss=mix, lengths=lengths), sum(w * each[name] for name, w in mix.items()), logps[:2])


def test_first_step():
    chosen, rejected = torch.tensor([-3.0, -600.4]), torch.tensor([-9.0, -20.0])
    assert dpo_loss(chosen, rejected, chosen, rejected).tolist() == pytest.approx([0.693147] * 2, abs=1e-6)


def test_robust_under_flipped_labels_averages_to_clean_dpo():
    (a, b, ref_a, ref_b), _ = pairs()
    right = dpo_loss(a, b, ref_a, ref_b, loss="robust", label_smoothing=0.2)
    flipped = dpo_loss(b, a, ref_b, ref_a, loss="robust", label_smoothing=0.2)
    assert_close(0.8 * right + 0.2 * flipped, dpo_loss(a, b, ref_a, ref_b))


@pytest.mark.parametrize("name", DPO_LOSSES)
def test_which_losses_need_a_reference_and_use_smoothing(name):
    logps, lengths = pairs()
    options = {"loss": name, "lengths": lengths, "label_smoothing": 0.1}
    losses = dpo_loss(*logps, **options)
    assert (
        torch.equal(losses, dpo_loss(*logps, **options | {"label_smoothing": 0.2})) != DPO_LOSSES[name].takes_smoothing
    )
    if not DPO_LOSSES[name].needs_reference:
        assert torch.equal(dpo_loss(*logps[:2], **options), losses)
    else:
        with pytest.raises(ValueError, match=f"the {name} loss needs the reference"):
            dpo_loss(*logps[:3], **options)


@pytest.mark.parametrize("name", DPO_LOSSES)
def test_finite_in_float32_for_certain_and_for_hopeless_completions(name):
    chosen = torch.tensor([0.0, -5000.0, 0.0, -5000.0], requires_grad=True)
    rejected = torch.tensor([-5000.0, 0.0, 0.0, -5000.0], requires_grad=True)
    reference, lengths = torch.full((4,), -50.0), (torch.full((4,), 3),) * 2
    losses = dpo_loss(chosen, rejected, reference, reference, loss=name, lengths=lengths, label_smoothing=0.1)
    assert torch.stack([losses, *torch.autograd.grad(losses.sum(), (chosen, rejected))]).isfinite().all()


@pytest.mark.parametrize("name", DPO_LOSSES)
def test_no_pairs(name):
    logps, lengths = pairs(0)
    assert dpo_loss(*logps, loss=name, lengths=lengths, label_smoothing=0.1).shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "sigmod"}, "one of sigmoid, .* not 'sigmod'"),
        ({"loss": {"sigmoid": 1.0, "sft": 1.0}}, "not 'sft'"),
        ({"loss": "exo_pair"}, "exo_pair needs label_smoothing above 0"),
        *(({"loss": "robust", "label_smoothing": eps}, "label_smoothing below 0.5") for eps in (0.5, 0.7, math.nan)),
        *(({"loss": name}, "needs `lengths`") for name in ("sigmoid_norm", "ipo", "simpo", "orpo")),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        dpo_loss(*pairs()[0], **options)
