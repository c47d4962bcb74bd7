import math
import random
import statistics

import pytest
import torch
from torch.testing import assert_close

from minirl.ops import masked_mean, masked_var, masked_whiten, shift_padding_left, split_by_label


def pad_left(row, real, pad):
    kept = [token for token, keep in zip(row, real, strict=True) if keep]
    return [pad] * (len(row) - len(kept)) + kept


class TestShiftPaddingLeft:
    def test_long_rows_keep_their_order_wherever_the_padding_is(self):
        place = torch.arange(300)
        ends, middle = (place >= 40) & (place < 250), (place < 100) | (place >= 180)
        real = torch.stack([place < 200, place >= 70, ends, middle, ends & middle, place >= 0, place < 0])
        tokens = torch.stack([torch.randperm(300) + 1 for _ in real]) * real
        before = tokens.clone()
        assert shift_padding_left(tokens, 0).tolist() == [pad_left(r, r != 0, 0) for r in before.numpy()]
        assert torch.equal(tokens, before)

    def test_random_masks(self):
        rng = random.Random(0)
        for _ in range(100):
            shape, pad = (rng.randint(1, 4), rng.choice([1, 2, 17, 300])), rng.choice([-100, 0, 2])
            tokens, real = torch.randint(9, shape), torch.rand(shape) < rng.random()
            expected = [pad_left(row, keep, pad) for row, keep in zip(tokens.tolist(), real.tolist(), strict=True)]
            assert shift_padding_left(tokens, pad, mask=real).tolist() == expected

    @pytest.mark.parametrize("dtype", [torch.bool, torch.long])
    def test_the_mask_keeps_an_end_token_that_is_also_the_pad(self, dtype):
        tokens, mask = torch.tensor([[5, 2, 2, 2], [5, 2, 7, 2]]), torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]])
        assert shift_padding_left(tokens, 2, mask=mask.to(dtype)).tolist() == [[2, 2, 5, 2], [5, 2, 7, 2]]
        assert shift_padding_left(tokens, 2).tolist() == [[2, 2, 2, 5], [2, 2, 5, 7]]

    @pytest.mark.parametrize("shape", [(), (2, 3)])
    @pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
    def test_other_shapes_and_types(self, shape, dtype):
        tokens, expected = (torch.tensor(row, dtype=dtype).expand(*shape, 4) for row in ([4, 0, 3, 0], [0, 0, 4, 3]))
        assert_close(shift_padding_left(tokens, 0), expected)

    @pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
    def test_empty(self, shape):
        assert shift_padding_left(torch.zeros(shape, dtype=torch.long), 0).shape == shape


class TestSplitByLabel:
    @pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
    @pytest.mark.parametrize("size", [0, 1, 2, 300])
    def test_indices_in_order(self, dtype, size):
        for share in (0, 0.3, 1):
            labels = (torch.rand(size) < share).tolist()
            true, false = split_by_label(torch.tensor(labels, dtype=dtype))
            assert true.dtype == false.dtype == torch.long
            assert true.tolist() == [i for i, label in enumerate(labels) if label]
            assert false.tolist() == [i for i, label in enumerate(labels) if not label]

    def test_labels_are_one_dimensional(self):
        with pytest.raises(ValueError, match=r"one dimension, not shape \(2, 1\)"):
            split_by_label(torch.ones(2, 1))


@pytest.mark.parametrize(
    ("function", "shape"), [(split_by_label, ()), (lambda x: shift_padding_left(x, 0), (5,))], ids=["split", "shift"]
)
def test_no_work_per_row_in_python(watch, monkeypatch, function, shape):
    def operators(rows):
        x = torch.randint(2, (rows, *shape))
        with watch() as seen:
            function(x)
        return seen.operators

    for name in ("tolist", "numpy", "item", "cpu", "__iter__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(f"Tensor.{name} was called"))
    assert operators(3) == operators(500)


def plain_var(x):
    return (x - x.mean()).square().sum() / (len(x) - 1)


class TestMaskedStatistics:
    @pytest.mark.parametrize("dim", [None, 0, 1, -1])
    @pytest.mark.parametrize("junk", [1e30, math.inf, math.nan])
    def test_values_and_gradients_whatever_lies_outside(self, dim, junk):
        for _ in range(5):
            mask = torch.rand(4, 6) < 0.6
            mask[:2] = mask[:, :2] = True
            x = (3 + torch.randn(4, 6, dtype=torch.float64)).masked_fill(~mask, junk).requires_grad_()
            lines = {None: lambda t: t.reshape(1, -1), 0: lambda t: t.T}.get(dim, lambda t: t)
            groups = [line[keep] for line, keep in zip(lines(x), lines(mask), strict=True)]
            white = [(g - g.mean()) / (plain_var(g) + 1e-8).sqrt() for g in groups]
            for actual, expected in [
                (masked_mean(x, mask, dim=dim), torch.stack([g.mean() for g in groups]).squeeze()),
                (masked_var(x, mask, dim=dim), torch.stack([plain_var(g) for g in groups]).squeeze()),
                (lines(masked_whiten(x, mask, dim=dim))[lines(mask)], torch.cat(white)),
                (
                    lines(masked_whiten(x, mask, dim=dim, keep_mean=True))[lines(mask)],
                    torch.cat([w + g.mean() for w, g in zip(white, groups, strict=True)]),
                ),
            ]:
                assert_close(actual, expected)
                pull = torch.randn_like(actual)
                assert_close(*(torch.autograd.grad(y, x, pull, retain_graph=True) for y in (actual, expected)))

    @pytest.mark.parametrize("dim", [None, -1])
    @pytest.mark.parametrize(("mask", "mean"), [([0, 0, 0], 0), ([0, 1, 0], 5)], ids=["no entry", "one entry"])
    def test_fewer_than_two_entries(self, dim, mask, mean):
        x, mask = torch.tensor([3.0, 5.0, 9.0], requires_grad=True), torch.tensor(mask)
        results = [f(x, mask, dim=dim) for f in (masked_mean, masked_var, masked_whiten)]
        assert [r.tolist() for r in results] == [mean, 0, [0, 0, 0]]
        assert masked_whiten(x, mask, dim=dim, keep_mean=True).tolist() == [0, mean, 0]
        sum(r.sum() for r in results).backward()
        assert x.grad.tolist() == mask.tolist()

    def test_empty(self):
        x = torch.zeros(0, 3)
        assert masked_mean(x, x.bool()).item() == masked_var(x, x.bool()).item() == 0
        assert masked_whiten(x, x.bool()).shape == (0, 3)

    def test_only_the_reduced_dimension_goes(self):
        x = torch.ones(1, 4, 1)
        assert masked_mean(x, x, dim=1).shape == masked_var(x, x, dim=1).shape == (1, 1)

    def test_a_mask_per_row_counts_every_entry_of_the_row(self):
        x, mask = torch.tensor([[1.0, 2.0, 3.0], [7.0, 8.0, 9.0]]), torch.tensor([[True], [False]])
        assert (masked_mean(x, mask).item(), masked_var(x, mask).item()) == (2, 1)

    @pytest.mark.parametrize(("dtype", "centre"), [(torch.bfloat16, 50), (torch.float16, 500), (torch.float32, 1e4)])
    def test_a_large_mean_does_not_swamp_the_variance(self, dtype, centre):
        x, mask = (centre + torch.randn(1000)).to(dtype), torch.ones(1000)
        assert masked_mean(x, mask).item() == pytest.approx(statistics.fmean(x.tolist()), rel=1e-6)
        assert masked_var(x, mask).item() == pytest.approx(statistics.variance(x.tolist()), rel=1e-5)
