import math

import pytest
import torch
from torch.testing import assert_close

from minirl.ops import bco_loss, grpo_loss, kto_loss, masked_mean, ppo_policy_loss, ppo_value_loss, reward_loss


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()


def sigma(x):
    return 1 / (1 + torch.exp(-x))


def same(actual, expected, *inputs):
    assert_close(actual, expected)
    pull = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(y, inputs, pull, retain_graph=True) for y in (actual, expected)))


def surrogate(logps, old_logps, advantages, low, high):
    ratio = logps.exp() / old_logps.exp()
    return torch.minimum(ratio * advantages, ratio.clip(low, high) * advantages)


class TestKto:
    @pytest.mark.parametrize("as_tensor", [False, True])
    @pytest.mark.parametrize(
        ("loss", "kl", "z0"), [("kto", 1.5, 1.5), ("kto", -1.5, 0.0), ("apo_zero_unpaired", 1.5, 0.0)]
    )
    def test_values_and_gradients(self, loss, kl, z0, as_tensor):
        logps, reference, labels = leaf(40, scale=5), leaf(40, scale=5), torch.randint(2, (40,))
        r = logps - reference
        value = labels * 1.3 * sigma(0.3 * (r - z0)) + (1 - labels) * 0.7 * sigma(0.3 * (z0 - r))
        options = {"beta": 0.3, "desirable_weight": 1.3, "undesirable_weight": 0.7, "loss": loss}
        actual = kto_loss(logps, reference, labels, kl=torch.tensor(kl) if as_tensor else kl, **options)
        same(actual, labels * 1.3 + (1 - labels) * 0.7 - value, logps)

    def test_first_step(self):
        logps = torch.tensor([-3.0, -600.0])
        assert kto_loss(logps, logps, torch.tensor([True, False])).tolist() == [0.5, 0.5]

    def test_no_gradient_through_the_baseline(self):
        kl = torch.tensor(1.0, requires_grad=True)
        assert not kto_loss(torch.zeros(2), torch.zeros(2), torch.ones(2), kl=kl).requires_grad

    def test_unknown_loss(self):
        with pytest.raises(ValueError, match="kto or apo_zero_unpaired, not 'hinge'"):
            kto_loss(torch.zeros(2), torch.zeros(2), torch.ones(2), loss="hinge")


class TestBco:
    @pytest.mark.parametrize("as_tensor", [False, True])
    def test_values_and_gradients(self, as_tensor):
        logps, reference, labels = leaf(40, scale=5), leaf(40, scale=5), torch.randint(2, (40,))
        baseline, weights = (torch.tensor(0.25), 4 * torch.rand(40)) if as_tensor else (0.25, 4.0)
        p = sigma(0.3 * (logps - reference) - 0.25)
        actual = bco_loss(logps, reference, labels, baseline=baseline, beta=0.3, undesirable_weights=weights)
        same(actual, -labels * p.log() - (1 - labels) * weights * (1 - p).log(), logps)

    def test_first_step(self):
        logps = torch.tensor([-3.0, -600.0])
        assert bco_loss(logps, logps, torch.tensor([True, False])).tolist() == pytest.approx([math.log(2)] * 2)

    def test_no_gradient_through_the_baseline(self):
        baseline = torch.tensor(1.0, requires_grad=True)
        assert not bco_loss(torch.zeros(2), torch.zeros(2), torch.ones(2), baseline=baseline).requires_grad


@pytest.mark.parametrize(
    ("function", "losses", "grads"),
    [(kto_loss, [0, 1, 1, 0], [0, 0, 0, 0]), (bco_loss, [0, 1000, 1000, 0], [0, -0.1, 0.1, 0])],
)
def test_unpaired_losses_far_from_the_reference(function, losses, grads):
    logps = torch.tensor([1e4, -1e4, 1e4, -1e4], requires_grad=True)
    actual = function(logps, torch.zeros(4), torch.tensor([True, True, False, False]))
    actual.sum().backward()
    assert actual.tolist() == pytest.approx(losses)
    assert logps.grad.tolist() == pytest.approx(grads)


class TestReward:
    @pytest.mark.parametrize("options", [{}, {"margin": 0.5}, {"margin": torch.arange(9) / 4, "centering": 0.01}])
    def test_values_and_gradients(self, options):
        chosen, rejected = leaf(9, scale=3), leaf(9, scale=3)
        wins = chosen.exp() / (chosen.exp() + (rejected + options.get("margin", 0)).exp())
        expected = -wins.log() + options.get("centering", 0) * (chosen + rejected) ** 2
        same(reward_loss(chosen, rejected, **options), expected, chosen, rejected)

    def test_large_scores(self):
        assert reward_loss(torch.tensor([500.0, -500.0]), torch.zeros(2)).tolist() == [0, 500]


class TestPpoPolicy:
    @pytest.mark.parametrize(
        ("options", "low", "high"), [({}, 0.8, 1.2), ({"clip": 0.1}, 0.9, 1.1), ({"clip_high": 0.28}, 0.8, 1.28)]
    )
    def test_values_gradients_and_clip_flags(self, options, low, high):
        logps, old, advantages = leaf(8, 30, scale=0.2), leaf(8, 30, scale=0.2), leaf(8, 30)
        actual, clipped = ppo_policy_loss(logps, old, advantages, **options)
        same(actual, -surrogate(logps, old, advantages, low, high), logps)
        ratio = (logps - old).exp()
        assert torch.equal(clipped, ((advantages > 0) & (ratio > high)) | ((advantages < 0) & (ratio < low)))

    @pytest.mark.parametrize("clip", [0.2, 0.0])
    def test_on_policy_it_is_the_policy_gradient(self, clip):
        logps, advantages = leaf(3, 5), leaf(3, 5)
        actual, clipped = ppo_policy_loss(logps, logps.detach(), advantages, clip=clip)
        actual.sum().backward()
        assert_close((actual, logps.grad), (-advantages, -advantages))
        assert not clipped.any()

    def test_a_ratio_that_overflows_is_clipped_like_any_other(self):
        logps = torch.zeros(2, requires_grad=True)
        actual, _ = ppo_policy_loss(logps, torch.full((2,), -100.0), torch.tensor([1.0, 0.0]))
        actual.sum().backward()
        assert actual.tolist() == pytest.approx([-1.2, 0])
        assert logps.grad.tolist() == [0, 0]


class TestPpoValue:
    @pytest.mark.parametrize("clip", [0.2, 1.0, None])
    def test_values_and_gradients(self, clip):
        values, old, returns = leaf(8, 30), leaf(8, 30), leaf(8, 30)
        held = values if clip is None else old + (values - old).clip(-clip, clip)
        expected = torch.maximum((values - returns) ** 2, (held - returns) ** 2) / 2
        same(ppo_value_loss(values, old, returns, clip=clip), expected, values)

    def test_the_first_update_has_the_whole_gradient(self):
        values, returns = leaf(3, 5), leaf(3, 5)
        same(ppo_value_loss(values, values.detach(), returns), (values - returns) ** 2 / 2, values)


class TestGrpo:
    @pytest.mark.parametrize("kl_coef", [0.0, 0.04])
    def test_values_and_gradients(self, kl_coef):
        logps, old, reference, advantages = leaf(9, 9, scale=0.2), leaf(9, 9, scale=0.2), leaf(9, 9), leaf(9)
        options = {"reference_logps": reference, "kl_coef": kl_coef, "kl": "forward"} if kl_coef else {}
        actual, clipped = grpo_loss(logps, old, advantages, clip=0.1, clip_high=0.3, **options)
        odds = reference.exp() / logps.exp()
        objective = surrogate(logps, old, advantages.view(9, 1), 0.9, 1.3)
        same(actual, kl_coef * (odds - odds.log() - 1) - objective, logps)
        assert torch.equal(clipped, torch.autograd.grad(objective.sum(), logps)[0] == 0)

    def test_a_small_kl_survives_float32(self):
        logps = torch.zeros(1, 2)
        actual, _ = grpo_loss(logps, logps, torch.zeros(1), reference_logps=torch.tensor([[1e-4, -1e-4]]), kl_coef=1.0)
        assert actual[0].tolist() == pytest.approx([5e-9, 5e-9], rel=0.01)

    def test_a_penalty_needs_the_reference(self):
        with pytest.raises(ValueError, match="kl_coef needs reference_logps"):
            grpo_loss(torch.zeros(1, 2), torch.zeros(1, 2), torch.zeros(1), kl_coef=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_cispo_and_gspo_against_their_papers(seed):
    torch.manual_seed(seed)
    old, advantages, lengths = -torch.rand(6, 5), torch.randn(6), torch.randint(1, 6, (6,))
    logps, mask = (old + 0.4 * torch.randn(6, 5)).requires_grad_(), torch.arange(5) < lengths[:, None]

    losses, cut = grpo_loss(logps, old, advantages, loss="cispo", clip_high=0.1)
    ratios = (logps.exp() / old.exp()).detach()
    torch.testing.assert_close(
        torch.autograd.grad(losses.sum(), logps)[0], -advantages[:, None] * ratios.clamp(max=1.1)
    )
    assert torch.equal(cut, ratios > 1.1)

    ours = grpo_loss(logps, old, advantages, ratio="sequence", mask=mask, clip=0.1)[0]
    ratios = torch.stack([(logps[i, :n].exp() / old[i, :n].exp()).prod() ** (1 / n) for i, n in enumerate(lengths)])
    theirs = -torch.minimum(ratios * advantages, ratios.clamp(0.9, 1.1) * advantages)
    sides = masked_mean(ours, mask, dim=1), theirs
    torch.testing.assert_close(*([side, torch.autograd.grad(side.sum(), logps)[0]] for side in sides))
    with pytest.raises(ValueError, match="needs the mask"):
        grpo_loss(logps, old, advantages, ratio="sequence")
