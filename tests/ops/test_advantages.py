import itertools
import math
import random
import statistics

import pytest
import torch
from torch.testing import assert_close

from minirl.ops import gae, group_advantages, shorten_horizon

METHODS = ["normalized", "mean", "leave_one_out"]


def plain_gae(rewards, values, gamma, lam):
    """The discounted sum of TD residuals: equation 16 of Schulman et al. 2015."""
    residuals = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)])[: len(values)] - values
    steps = torch.arange(len(values), dtype=torch.float64)
    return ((gamma * lam) ** (steps - steps[:, None]).clamp(min=0)).triu() @ residuals


class TestGae:
    def test_final_score_under_any_padding(self):
        places = torch.tensor(list(itertools.combinations(range(6), 3)))
        mask = torch.zeros(len(places), 6).scatter(1, places, 1).bool()
        rewards = torch.zeros(mask.shape).scatter(1, places[:, -1:], 1).masked_fill(~mask, math.nan)
        values = torch.zeros(mask.shape).masked_fill(~mask, math.inf)
        expected = torch.zeros(mask.shape).scatter(1, places, torch.tensor([0.9025, 0.95, 1]).expand(len(places), 3))
        assert_close(gae(rewards, values, mask, gamma=1.0, lam=0.95), (expected, expected))

    def test_values_and_gradients(self):
        rng = random.Random(0)
        for _ in range(40):
            shape = rng.randint(1, 4), rng.randint(1, 12)
            gamma, lam = (rng.choice([0.0, 1.0, rng.random(), rng.random()]) for _ in range(2))
            rewards, values = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(2)]
            mask = torch.rand(shape) < 0.7
            advantages, returns = gae(rewards, values, mask.long(), gamma=gamma, lam=lam)
            rows = [plain_gae(r[m], v[m], gamma, lam) for r, v, m in zip(rewards, values, mask, strict=True)]
            expected = torch.zeros_like(values).masked_scatter(mask, torch.cat(rows))
            assert_close((advantages, returns), (expected, expected + values * mask))
            pull = torch.randn_like(values)
            assert_close(torch.autograd.grad(advantages, inputs, pull), torch.autograd.grad(expected, inputs, pull))

    def test_bf16_inputs_add_up_in_float32(self):
        ones = torch.ones(1, 300, dtype=torch.bfloat16)
        advantages, _ = gae(ones, 0 * ones, ones, gamma=1.0, lam=1.0)
        assert advantages[0].tolist() == list(range(300, 0, -1))

    @pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
    def test_empty(self, shape):
        x = torch.zeros(shape)
        assert_close(gae(x, x, x.bool(), gamma=1.0, lam=0.95), (x, x))


def plain_group(rewards, i, method):
    rated = [r for r in rewards if not math.isnan(r)]
    if math.isnan(rewards[i]) or len(rated) < 2:
        return 0.0
    if method == "leave_one_out":
        return rewards[i] - statistics.fmean(r for j, r in enumerate(rewards) if j != i and not math.isnan(r))
    return (rewards[i] - statistics.fmean(rated)) / (1 if method == "mean" else statistics.stdev(rated) + 1e-4)


class TestGroupAdvantages:
    @pytest.mark.parametrize("method", METHODS)
    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
    def test_random_groups(self, method, dtype):
        for size in (1, 2, 3, 8):
            rewards = (3 * torch.randn(20, size)).to(dtype).masked_fill(torch.rand(20, size) < 0.3, math.nan)
            expected = [[plain_group(row, i, method) for i in range(size)] for row in rewards.tolist()]
            actual = group_advantages(rewards, method=method)
            assert_close(actual, torch.tensor(expected, dtype=torch.promote_types(dtype, torch.float32)))

    def test_a_missing_reward_is_not_a_zero(self):
        assert group_advantages(torch.tensor([[-1, -3, math.nan]]), method="mean").tolist() == [[1, -1, 0]]

    @pytest.mark.parametrize("method", METHODS)
    def test_equal_rewards_give_exactly_zero(self, method):
        rewards = torch.tensor([[1.0], [0.1], [-1234.567], [math.nan]])
        for size in (3, 7):
            assert group_advantages(rewards.expand(4, size), method=method).tolist() == [[0] * size] * 4

    def test_integer_rewards_are_normalized_by_default(self):
        assert_close(group_advantages(torch.tensor([[0, 2, 4]])), torch.tensor([[-2, 0, 2]]) / 2.0001)

    def test_unknown_method(self):
        with pytest.raises(ValueError, match="normalized, mean or leave_one_out, not 'median'"):
            group_advantages(torch.zeros(1, 2), method="median")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_a_shortened_horizon_discounts_the_returns_further(seed, gamma):
    generator = torch.Generator().manual_seed(seed)
    rewards = torch.randn(3, 30, dtype=torch.float64, generator=generator)
    mask = torch.rand(3, 30, generator=generator) < 0.7
    shortened = shorten_horizon(rewards, mask, discount=0.8, gamma=gamma)
    assert not shortened[~mask].any()
    for given, ours, real in zip(rewards, shortened, mask, strict=True):
        for start in range(real.sum()):
            expected = sum((0.8 * gamma) ** ahead * reward for ahead, reward in enumerate(given[real][start:]))
            assert_close(sum(gamma**ahead * reward for ahead, reward in enumerate(ours[real][start:])), expected)


@pytest.mark.parametrize("size", [1.0, 1e30])
def test_batch_normalized_divides_by_the_deviation_of_every_rated_reward(size):
    rows = [[1.0, 2.0, 6.0], [5.0, 5.0, 5.0], [-size, math.nan, 2 * size]]
    deviation = statistics.stdev(reward for row in rows for reward in row if not math.isnan(reward))
    centred = torch.tensor([[-2, -1, 3], [0, 0, 0], [-1.5 * size, 0, 1.5 * size]])
    assert_close(group_advantages(torch.tensor(rows), method="batch_normalized"), centred / (deviation + 1e-4))


def test_gae_with_ends_is_gae_of_each_piece_alone():
    torch.manual_seed(0)
    rewards, values = torch.randn(2, 1, 12)
    mask = torch.tensor([[1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 1, 0]]).bool()
    ends = torch.zeros_like(mask).index_fill(1, torch.tensor([3, 7, 10]), True)
    pieces = list(zip(*(x.tensor_split([5, 8], 1) for x in (rewards, values, mask)), strict=True))
    alone = [gae(*piece, gamma=0.9, lam=0.8)[0] for piece in pieces]
    torch.testing.assert_close(gae(rewards, values, mask, gamma=0.9, lam=0.8, ends=ends)[0], torch.cat(alone, 1))
    alone = [shorten_horizon(piece, own_mask, discount=0.5) for piece, _, own_mask in pieces]
    torch.testing.assert_close(shorten_horizon(rewards, mask, discount=0.5, ends=ends), torch.cat(alone, 1))
