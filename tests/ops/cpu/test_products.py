import pytest
import torch
from torch.testing import assert_close

from minirl.ops.cpu import linear


def check(x, weight, bias):
    inputs = [t for t in (x, weight, bias) if t is not None]
    references = [t.detach().double().requires_grad_() for t in inputs]
    actual, expected = linear(x, weight, bias), references[0] @ references[1].T + sum(references[2:])
    assert actual.dtype == x.dtype
    assert_close(actual.double(), expected, atol=1e-5, rtol=1e-5)
    with torch.no_grad():
        assert torch.equal(linear(x, weight, bias), actual)
    pull = torch.randn_like(actual)
    actual.backward(pull)
    expected.backward(pull)
    for ours, theirs in zip(inputs, references, strict=True):
        if ours.requires_grad:
            assert_close(ours.grad.double(), theirs.grad, atol=1e-5, rtol=1e-5)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def test_the_variable_picks_the_library(onednn, watch):
    with watch() as seen:
        linear(leaf(3, 8), leaf(5, 8)).sum().backward()
    assert sum("mkldnn" in name for name in seen.operators) == (3 if onednn else 0)


@pytest.mark.parametrize("shape", [(), (1,), (19,), (2, 7), (2, 1, 3), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(33, 17), (1, 4), (8, 1)])
def test_values_and_gradients(onednn, shape, inputs, outputs):
    check(leaf(*shape, inputs), leaf(outputs, inputs), leaf(outputs))
    check(leaf(*shape, inputs), leaf(outputs, inputs), None)


@pytest.mark.parametrize("trained", range(3), ids=["x", "weight", "bias"])
def test_the_rest_frozen(onednn, trained):
    check(*(torch.randn(shape, requires_grad=i == trained) for i, shape in enumerate([(3, 8), (5, 8), (5,)])))


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "bias"])
@pytest.mark.parametrize("layout", ["strided", "narrowed", "transposed", "expanded"])
def test_views(onednn, which, layout):
    tensors = [torch.randn(2, 3, 8), torch.randn(5, 8), torch.randn(5)]
    t = tensors[which]
    tensors[which] = {
        "strided": t.repeat_interleave(2, -1)[..., ::2],
        "narrowed": torch.cat([-t, t], -1)[..., t.shape[-1] :],
        "transposed": t.transpose(0, -1).contiguous().transpose(0, -1),
        "expanded": t[:1].expand_as(t),
    }[layout]
    check(*(t.requires_grad_() for t in tensors))


def test_float64(onednn):
    check(*(leaf(*shape, dtype=torch.float64) for shape in [(3, 8), (5, 8), (5,)]))


def test_autocast(onednn):
    x, weight = leaf(3, 8), leaf(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        actual = linear(x, weight)
    assert_close(actual, (x.bfloat16().double() @ weight.bfloat16().double().T).bfloat16())


def test_the_result_can_be_changed_in_place(onednn):
    x, weight = leaf(2, 3, 8), leaf(5, 8)
    linear(x, weight).mul_(2).sum().backward()
    assert_close(x.grad, 2 * weight.sum(0).expand_as(x))


def test_a_frozen_weight_does_not_keep_the_input(onednn):
    x, weight, saved = leaf(3, 8), torch.randn(5, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        linear(x, weight)
    assert saved == [weight.numel()]
