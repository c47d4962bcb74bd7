import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from minirl.ops import linear_logprobs
from minirl.ops.cpu import accumulating_in_place, embedding, linear, lora_linear, rms_norm, swiglu


def check(ours, formula, *inputs):
    references = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = ours(*inputs), formula(*references)
    assert_close(actual.double(), expected, atol=1e-5, rtol=1e-5)
    with torch.no_grad():
        assert torch.equal(ours(*inputs), actual)
    pull = torch.randn_like(actual)
    actual.mul_(1).backward(pull)  # models change results in place
    expected.backward(pull)
    for x, reference in zip(inputs, references, strict=True):
        if x.requires_grad:
            assert_close(x.grad.double(), reference.grad, atol=1e-5 * float(reference.grad.abs().max()), rtol=1e-5)


def plain_norm(x, weight, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


@pytest.mark.parametrize("shape", [(33,), (5, 33), (2, 3, 4, 33)], ids=str)
@pytest.mark.parametrize(("scale", "mean"), [(1, 0), (1, 3), (1e-3, 0), (1e4, 1e3), (0, 0)])
@pytest.mark.parametrize("trained", [True, False])
def test_rms_norm(shape, scale, mean, trained):
    x = (torch.randn(shape) * scale + mean).requires_grad_()
    check(lambda x, weight: rms_norm(x, weight, 1e-5), plain_norm, x, torch.randn(33, requires_grad=trained))


def test_rms_norm_of_a_transposed_view():
    x, weight = torch.randn(2, 5, 3, 8).transpose(1, 2).requires_grad_(), torch.randn(8, requires_grad=True)
    check(lambda x, weight: rms_norm(x, weight, 1e-5), plain_norm, x, weight)


@pytest.mark.parametrize("scale", [0.01, 1, 50])
def test_swiglu(scale):
    gate, up = (x.requires_grad_() for x in torch.randn(2, 3, 17) * scale)
    check(swiglu, lambda gate, up: gate / (1 + (-gate).exp()) * up, gate, up)


@pytest.mark.parametrize("padding", [None, 0, 3])
def test_embedding(padding):
    ids = torch.tensor([[0, 3, 3, 1], [4, 3, 0, 0]])
    picks = (ids[..., None] == torch.arange(6)).double()

    def formula(weight):
        return picks @ torch.stack([row.detach() if i == padding else row for i, row in enumerate(weight)])

    check(lambda weight: embedding(ids, weight, padding), formula, torch.randn(6, 5, requires_grad=True))


class TestSummingInPlace:
    """A model whose one table is both its embedding and its head, over three micro-batches."""

    @staticmethod
    def loss(ids, table, mix, *, checkpointed=False, chunk_size=None):
        x = embedding(ids, table, None)
        x = checkpoint(linear, x, mix, use_reentrant=False) if checkpointed else linear(x, mix)
        return linear_logprobs(x, table, ids.roll(1), chunk_size=chunk_size).sum()

    @pytest.fixture
    def weights(self):
        return torch.randn(11, 6, requires_grad=True), torch.randn(6, 6, requires_grad=True)

    @pytest.mark.parametrize("checkpointed", [False, True])
    @pytest.mark.parametrize("chunk_size", [None, 4])
    def test_gives_the_sum_without_autograd_holding_a_gradient(self, onednn, weights, checkpointed, chunk_size):
        table, mix = (x.detach().double().requires_grad_() for x in weights)
        passed, adders = [], [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
        for adder in adders:
            adder.register_prehook(passed.extend)
        for ids in torch.randint(11, (3, 9)):
            (table[ids] @ mix.T @ table.T).log_softmax(-1)[range(9), ids.roll(1)].sum().backward()
            loss = self.loss(ids, *weights, checkpointed=checkpointed, chunk_size=chunk_size)
            with accumulating_in_place(weights):
                loss.backward()
        assert all(grad is None for grad in passed)
        for ours, theirs in zip(weights, (table, mix), strict=True):
            assert_close(ours.grad.double(), theirs.grad, atol=1e-4, rtol=1e-5)

    def test_hooks_on_a_weight_still_act(self, weights):
        (table, mix), seen = weights, []
        expected = torch.autograd.grad(self.loss(torch.arange(9), *weights), weights)
        table.register_hook(lambda grad: -grad)
        mix.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad))
        with accumulating_in_place(weights):
            self.loss(torch.arange(9), *weights).backward()
        assert_close([-table.grad, *seen], list(expected))

    def test_a_weight_that_was_frozen_in_forward_gets_nothing(self, weights):
        x, frozen = torch.randn(9, 6, requires_grad=True), [weight.requires_grad_(False) for weight in weights]
        loss = linear_logprobs(linear(x, frozen[1]), frozen[0], torch.arange(9)).sum()
        for weight in weights:
            weight.requires_grad_()
        with accumulating_in_place(weights):
            loss.backward()
        assert [weight.grad for weight in weights] == [None, None]

    def test_ends_with_its_block_even_on_an_error(self, weights):
        with pytest.raises(ZeroDivisionError), accumulating_in_place(weights):
            raise ZeroDivisionError
        grads = torch.autograd.grad(self.loss(torch.arange(9), *weights), weights)
        assert all(grad.any() for grad in grads)
        assert all(weight.grad is None for weight in weights)

    def test_a_computed_weight_passes_its_gradient_on_and_a_frozen_one_gets_none(self, weights):
        table, mix = weights[0].detach(), weights[1]
        (expected,) = torch.autograd.grad(self.loss(torch.arange(9), table, mix.T), mix)
        with accumulating_in_place(weights):
            self.loss(torch.arange(9), table, mix.T).backward()
        assert table.grad is None
        assert torch.equal(mix.grad, expected)


@pytest.mark.parametrize("seed", range(8))
def test_lora_linear_gives_the_plain_formulas_values_and_gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    tokens, inputs, outputs, rank = torch.randint(1, 40, (4,), generator=generator).tolist()
    shapes = (2, tokens, inputs), (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank), (2, tokens, outputs)
    x, weight, bias, a, b, upstream = (torch.randn(shape, generator=generator) for shape in shapes)
    weight = weight.T.contiguous().T if seed % 2 else weight  # as GPT-2 holds it
    leaves = [each.requires_grad_() for each in (x, a, b)]
    ours = lora_linear(x, weight, bias, a, b, 1.5)
    plain = (x.double() @ (weight + 1.5 * b.double() @ a.double()).T + bias).float()
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(out, leaves, upstream) for out in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
