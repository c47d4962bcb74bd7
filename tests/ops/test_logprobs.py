import math
import random

import pytest
import torch
from torch.testing import assert_close

from minirl.ops import linear_logprobs, selective_log_softmax
from minirl.ops.tiles import PatchedWeight

HALF = [torch.bfloat16, torch.float16]
ATOL = {torch.float64: 1e-11, torch.float32: 2e-5}


def exact(tensor):
    return tensor.detach().double().requires_grad_()


def close(actual, expected, atol, rtol=0.0):
    assert_close(actual.double(), expected, atol=atol, rtol=rtol)


def plain(logits, index):
    """Log-probs at `index` and the entropy, from the definition of softmax."""
    logps = logits - logits.logsumexp(-1, keepdim=True)
    return logps.gather(-1, index[..., None])[..., 0], -(logps.exp() * logps).sum(-1)


def plain_head(hidden, weight, targets, bias=0.0, temperature=1.0, logit_scale=1.0, softcap=None):
    logits = (hidden @ weight.T + bias) * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return plain(logits / temperature, targets)


def head_inputs(shape=(7,), vocabulary=23, width=8, dtype=torch.float32):
    hidden, weight, bias = torch.randn(*shape, width), torch.randn(vocabulary, width) / 2, torch.randn(vocabulary)
    return *(t.to(dtype).requires_grad_() for t in (hidden, weight, bias)), torch.randint(vocabulary, shape)


def saved_for_backward(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return saved


def check_selective(logits, index, **options):
    """Half-precision logits are exact inputs: values are as good as float32's, gradients are rounded once."""
    reference = exact(logits)
    actual, (expected, _) = selective_log_softmax(logits, index, **options), plain(reference, index)
    assert actual.dtype == (torch.float32 if logits.dtype in HALF else logits.dtype)
    close(actual, expected, ATOL[actual.dtype], torch.finfo(actual.dtype).eps)
    pull = torch.randn_like(actual)
    (grad,), (wanted,) = torch.autograd.grad(actual, logits, pull), torch.autograd.grad(expected, reference, pull)
    close(grad, wanted, ATOL[actual.dtype], torch.finfo(logits.dtype).eps)


def check_head(hidden, weight, bias, targets, *, outputs=(0, 1), chunk_size=None, **options):
    inputs = hidden, weight, bias
    h, w, b = references = [exact(t) for t in inputs]
    actual = linear_logprobs(hidden, weight, targets, bias=bias, return_entropy=True, chunk_size=chunk_size, **options)
    expected = plain_head(h, w, targets, b, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == hidden.dtype
        close(ours, theirs, ATOL[hidden.dtype])
    pulls = [torch.randn_like(actual[i]) for i in outputs]
    torch.autograd.backward([actual[i] for i in outputs], pulls)
    torch.autograd.backward([expected[i] for i in outputs], pulls)
    for ours, theirs in zip(inputs, references, strict=True):
        if ours.requires_grad:
            close(ours.grad, theirs.grad, ATOL[hidden.dtype], ATOL[hidden.dtype])


class TestSelectiveLogSoftmax:
    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALF], ids=str)
    def test_any_shape_and_chunk_size(self, dtype):
        rng = random.Random(0)
        for _ in range(40):
            shape, vocabulary = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))], rng.randint(1, 50)
            logits = (3 * torch.randn(*shape, vocabulary)).to(dtype).requires_grad_()
            check_selective(logits, torch.randint(vocabulary, shape), chunk_size=rng.choice([None, 1, 2, 3, 7, 999]))

    @pytest.mark.parametrize("dtype", HALF, ids=str)
    @pytest.mark.parametrize(("centre", "spread"), [(100, 5), (-1000, 30), (0, 12_000)])
    def test_large_half_precision_logits(self, dtype, centre, spread):
        logits = (centre + spread * torch.randn(6, 500)).to(dtype).requires_grad_()
        check_selective(logits, torch.randint(500, (6,)), chunk_size=4)

    def test_forbidden_words(self):
        logits = torch.randn(5, 9).index_fill(1, torch.tensor([0, 1, 8]), -math.inf).requires_grad_()
        check_selective(logits, torch.randint(2, 8, (5,)))
        assert selective_log_softmax(logits, torch.zeros(5, dtype=torch.long)).tolist() == [-math.inf] * 5

    @pytest.mark.parametrize("chunk_size", [None, 2, 11])
    @pytest.mark.parametrize(
        "view",
        [lambda x: x[:, :-1], lambda x: x.transpose(0, 1), lambda x: x[..., ::2], lambda x: x[:1].expand(4, -1, -1)],
        ids=["shifted", "transposed", "strided", "expanded"],
    )
    def test_views(self, view, chunk_size):
        logits = view(torch.randn(3, 6, 20, requires_grad=True))
        check_selective(logits, torch.randint(10, logits.shape[:-1]), chunk_size=chunk_size)

    @pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
    def test_no_tokens(self, shape):
        check_selective(torch.randn(*shape, 5, requires_grad=True), torch.zeros(shape, dtype=torch.long))

    def test_int32_index_under_autocast(self):
        logits, index = torch.randn(4, 30), torch.randint(30, (4,))
        with torch.autocast("cpu", torch.bfloat16):
            actual = selective_log_softmax(logits, index.int())
        close(actual, plain(logits.double(), index)[0], 1e-6)

    def test_keeps_only_its_inputs_for_backward(self):
        logits, index = torch.randn(4, 9, 100, requires_grad=True), torch.randint(100, (4, 8))
        saved = saved_for_backward(lambda: selective_log_softmax(logits[:, :-1], index, chunk_size=4))
        large = [t for t in saved if t.numel() > index.numel()]
        assert {t.untyped_storage().data_ptr() for t in large} == {logits.untyped_storage().data_ptr()}

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_allocates_only_chunks_and_the_gradient(self, watch, dtype):
        logits, index = torch.randn(4, 9, 100, dtype=dtype)[:, :-1].requires_grad_(), torch.randint(100, (4, 8))
        with watch() as seen:
            torch.autograd.grad(selective_log_softmax(logits, index, chunk_size=3).sum(), logits)
        assert [size for size in seen.allocated if size > 3 * 100] == [logits.numel()]

    def test_chunks_by_default(self, watch):
        logits, index = torch.zeros(1, 50_000).expand(200, -1), torch.zeros(200, dtype=torch.long)
        with watch() as seen:
            selective_log_softmax(logits, index)
        assert max(seen.allocated) < logits.numel() / 4

    def test_bad_arguments(self):
        logits = torch.zeros(2, 3, 5)
        with pytest.raises(ValueError, match=r"index of shape \(2, 3\)"):
            selective_log_softmax(logits, torch.zeros(2, 2, dtype=torch.long))
        for size in (0, -1):
            with pytest.raises(ValueError, match="chunk_size must be at least 1"):
                selective_log_softmax(logits, torch.zeros(2, 3, dtype=torch.long), chunk_size=size)


class TestLinearLogprobs:
    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
    def test_any_shape_chunk_size_and_options(self, onednn, dtype):
        rng = random.Random(0)
        for _ in range(40):
            shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 2))]
            check_head(
                *head_inputs(shape, rng.randint(1, 20), rng.randint(1, 9), dtype),
                outputs=rng.choice([(0,), (1,), (0, 1)]),
                chunk_size=rng.choice([None, 2, 3, 7, 999]),
                temperature=rng.choice([1.0, 0.5, 1.7]),
                logit_scale=rng.choice([1.0, 0.5, 0.125]),
                softcap=rng.choice([None, 2.0, 30.0]),
            )

    @pytest.mark.parametrize("chunk_size", [None, 1, 5])
    def test_without_bias_or_entropy(self, onednn, chunk_size):
        hidden, weight, _, targets = head_inputs()
        h, w = exact(hidden), exact(weight)
        actual, (expected, _) = (
            linear_logprobs(hidden, weight, targets, chunk_size=chunk_size),
            plain_head(h, w, targets),
        )
        (actual.sum() + expected.sum()).backward()
        for ours, theirs in [(actual, expected), (hidden.grad, h.grad), (weight.grad, w.grad)]:
            close(ours, theirs, 2e-5)

    @pytest.mark.parametrize("trained", range(3), ids=["hidden", "weight", "bias"])
    def test_the_rest_frozen(self, trained):
        *inputs, targets = head_inputs()
        check_head(*(t.requires_grad_(i == trained) for i, t in enumerate(inputs)), targets, chunk_size=4)

    @pytest.mark.parametrize("chunk_size", [None, 5])
    def test_views(self, onednn, chunk_size):
        hidden, weight, bias = torch.randn(3, 5, 16)[:, :-1, ::2], torch.randn(8, 23).T, torch.randn(46)[::2]
        targets = torch.randint(23, (3, 5))[:, 1:]
        check_head(*(t.requires_grad_() for t in (hidden, weight, bias)), targets, chunk_size=chunk_size)

    @pytest.mark.parametrize("shape", [(0,), (2, 0)])
    def test_no_tokens_give_zero_gradients(self, onednn, shape):
        check_head(*head_inputs(shape))

    def test_backward_twice(self):
        hidden, weight, bias, targets = head_inputs()
        logps, entropy = linear_logprobs(hidden, weight, targets, bias=bias, return_entropy=True, chunk_size=4)
        loss = (logps + entropy).sum()
        first, second = (torch.autograd.grad(loss, (hidden, weight, bias), retain_graph=True) for _ in range(2))
        assert_close(first, second, atol=0, rtol=0)

    def test_temperature(self):
        logp = linear_logprobs(torch.tensor([1.0, 0.0]), torch.eye(2), torch.tensor(0), temperature=0.5)
        assert logp.item() == pytest.approx(-0.126928, abs=1e-6)

    def test_softcap(self):
        logps = linear_logprobs(torch.tensor([[60.0, 0.0]] * 2), torch.eye(2), torch.tensor([0, 1]), softcap=30.0)
        assert (logps[0] - logps[1]).item() == pytest.approx(28.9208, abs=5e-5)

    def test_entropy_of_uniform_and_of_certain(self):
        hidden = torch.tensor([[0.0] * 10, [0.0] * 9 + [1e4]])
        _, entropy = linear_logprobs(hidden, torch.eye(10), torch.tensor([0, 0]), return_entropy=True, chunk_size=3)
        assert entropy.tolist() == pytest.approx([math.log(10), 0], abs=1e-6)

    @pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min])
    @pytest.mark.parametrize("chunk_size", [None, 2])
    @pytest.mark.parametrize("temperature", [0.5, 1.0])
    def test_forbidden_words_are_as_if_absent(self, onednn, low, chunk_size, temperature):
        hidden, weight, _, _ = head_inputs(vocabulary=10)
        allowed, targets = torch.tensor([3, 6, 7]), torch.randint(3, (7,))  # first, middle and last chunks have none
        bias = torch.full((10,), low).index_fill(0, allowed, 0.0).requires_grad_()
        h, w, b = references = [exact(t) for t in (hidden, weight, bias)]
        options = {"bias": bias, "temperature": temperature, "chunk_size": chunk_size}
        actual = linear_logprobs(hidden, weight, allowed[targets], return_entropy=True, **options)
        expected = plain_head(h, w[allowed], targets, b[allowed], temperature)
        close(torch.stack(actual), torch.stack(expected), 2e-5)
        for count in (1, 2):
            grads = torch.autograd.grad(sum(actual[:count]).sum(), (hidden, weight, bias), retain_graph=True)
            wanted = torch.autograd.grad(sum(expected[:count]).sum(), references, retain_graph=True)
            for ours, theirs in zip(grads, wanted, strict=True):
                close(ours, theirs, 2e-5)

    @pytest.mark.parametrize("dtype", HALF, ids=str)
    @pytest.mark.parametrize(("centre", "spread"), [(100, 5), (-1000, 30), (0, 12_000)])
    def test_large_half_precision_logits(self, dtype, centre, spread):
        # Under an identity head the products are exact, so any error comes from the softmax.
        logits, targets = (centre + spread * torch.randn(6, 64)).to(dtype).requires_grad_(), torch.randint(64, (6,))
        reference = exact(logits)
        actual = linear_logprobs(logits, torch.eye(64, dtype=dtype), targets, return_entropy=True, chunk_size=16)
        actual, expected = torch.stack(actual), torch.stack(plain(reference, targets))
        assert actual.dtype == torch.float32
        close(actual, expected, 1e-5, 2e-7)
        (actual.sum() + expected.sum()).backward()
        close(logits.grad, reference.grad, 1e-5, torch.finfo(dtype).eps)

    def test_bf16_gradients_add_up_in_float32(self):
        # 300 chunks add 1 each. A bf16 total would stop at 256.
        hidden, weight, bias = (torch.ones(s, dtype=torch.bfloat16, requires_grad=True) for s in [(600, 1), (2, 1), 2])
        linear_logprobs(hidden, weight, torch.zeros(600, dtype=torch.long), bias=bias, chunk_size=2).sum().backward()
        assert weight.grad[:, 0].tolist() == bias.grad.tolist() == [300, -300]

    @pytest.mark.parametrize("dtype", [torch.float32, *HALF], ids=str)
    def test_large_logits_are_not_rounded_in_half_precision(self, onednn, dtype):
        *inputs, targets = head_inputs(vocabulary=50)
        inputs[2] = inputs[2] + 1000  # where bf16 counts in fours
        hidden, weight, bias = inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
        with torch.autocast("cpu", torch.bfloat16):
            actual = linear_logprobs(hidden, weight, targets, bias=bias, chunk_size=16)
        assert actual.dtype == torch.float32
        h, w, b = references = [exact(t) for t in inputs]
        expected, _ = plain(h @ w.T + b, targets)
        close(actual, expected, 1000 * torch.finfo(torch.float32).eps)
        (actual.sum() + expected.sum()).backward()
        for ours, theirs in zip(inputs, references, strict=True):
            assert (ours.grad - theirs.grad).norm() < torch.finfo(torch.bfloat16).eps * theirs.grad.norm()

    def test_autocast_around_backward_alone_changes_nothing(self, onednn):
        hidden, weight, bias, targets = head_inputs()
        loss = linear_logprobs(hidden, weight, targets, bias=bias).sum()
        expected = torch.autograd.grad(loss, (hidden, weight, bias), retain_graph=True)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(torch.autograd.grad(loss, (hidden, weight, bias)), expected, atol=0, rtol=0)

    def test_a_target_outside_the_vocabulary_gives_nan(self):
        hidden, weight, _, _ = head_inputs((4,))
        logps = linear_logprobs(hidden, weight, torch.tensor([-100, 0, 22, 23]), chunk_size=5)
        assert logps.isnan().tolist() == [True, False, False, True]

    def test_keeps_no_logits_for_backward(self):
        hidden, weight, bias, targets = head_inputs((64,), 200, 4)
        saved = saved_for_backward(
            lambda: linear_logprobs(hidden, weight, targets, bias=bias, return_entropy=True, chunk_size=16)
        )
        extra = sum(t.numel() for t in saved) - sum(t.numel() for t in (hidden, weight, bias, targets))
        assert 0 <= extra <= 4 * 64

    def test_allocates_only_tiles_and_gradients(self, onednn, watch):
        hidden, weight, bias, targets = head_inputs((96,), 200, 4)
        with watch() as seen:
            options = {"bias": bias, "softcap": 30.0, "return_entropy": True, "chunk_size": 32}
            sum(linear_logprobs(hidden, weight, targets, **options)).sum().backward()
        assert max(seen.allocated) == 32 * 32

    @pytest.mark.parametrize(("limit", "products"), [(96 * 200, 2), (96 * 200 - 1, 3)])
    def test_few_logits_are_kept_for_one_backward(self, onednn, watch, monkeypatch, limit, products):
        monkeypatch.setattr("minirl.ops.logprobs._MAX_KEPT_LOGITS", limit)
        hidden, weight, _, targets = head_inputs((96,), 200, 4)
        total = linear_logprobs(hidden, weight, targets, temperature=0.7).sum()
        with watch() as seen:
            first = torch.autograd.grad(total, (hidden, weight), retain_graph=True)
        assert sum("mm" in name or "mkldnn" in name for name in seen.operators) == products
        assert all(map(torch.equal, first, torch.autograd.grad(total, (hidden, weight))))

    def test_default_tiles_do_not_grow_with_tokens_or_vocabulary(self, watch):
        def largest(tokens, vocabulary):
            hidden, weight, _, targets = head_inputs((tokens,), vocabulary, 2)
            with watch() as seen:
                linear_logprobs(hidden, weight, targets).sum().backward()
            return max(seen.allocated)

        assert largest(2048, 2048) == largest(4096, 4096) < 2048 * 2048

    def test_bad_arguments(self):
        hidden, weight, _, targets = head_inputs()
        with pytest.raises(ValueError, match=r"targets of shape \(7,\)"):
            linear_logprobs(hidden, weight, targets[:-1])
        for temperature in (0.0, -1.0, math.nan):
            with pytest.raises(ValueError, match="temperature must be above 0"):
                linear_logprobs(hidden, weight, targets, temperature=temperature)
        for size in (0, -1):
            with pytest.raises(ValueError, match="chunk_size must be at least 1"):
                linear_logprobs(hidden, weight, targets, chunk_size=size)


@pytest.mark.parametrize(
    "score",
    [selective_log_softmax, lambda logits, index: linear_logprobs(logits, torch.eye(2, dtype=logits.dtype), index)],
    ids=["from logits", "from hidden states"],
)
def test_bf16_sums_near_minus_600_keep_a_margin_of_one(score):
    # bf16 has no number between 600 and 604.
    logits = torch.tensor([0.0, -20.0], dtype=torch.bfloat16).repeat(2, 31, 1)
    logits[:, 0, 1] = torch.tensor([0.6875, -1.109375])
    chosen, rejected = score(logits, torch.ones(2, 31, dtype=torch.long)).sum(-1).tolist()
    assert [chosen, rejected, chosen - rejected] == pytest.approx([-600.4, -601.4, 1.0], abs=0.02)


@pytest.mark.parametrize("seed", range(8))
def test_rows_that_stand_in_for_a_frozen_heads_own(seed):
    torch.manual_seed(seed)
    hidden, weight, bias, targets = head_inputs(dtype=torch.float64)
    ids = sorted({int(targets[0]), *random.Random(seed).sample(range(len(weight)), seed)})
    rows = torch.randn(len(ids), weight.shape[1], dtype=torch.float64, requires_grad=True)
    options = {"bias": bias, "temperature": 0.7, "softcap": [None, 3.0][seed % 2]}
    head = PatchedWeight(weight.detach(), ids, torch.tensor(ids), rows)
    actual = linear_logprobs(hidden, head, targets, return_entropy=True, chunk_size=[None, 1, 5][seed % 3], **options)
    expected = plain_head(hidden, weight.detach().index_copy(0, torch.tensor(ids), rows), targets, **options)
    pull = [torch.randn_like(each) for each in expected]
    found, wanted = (torch.autograd.grad(outputs, (hidden, rows, bias), pull) for outputs in (actual, expected))
    assert_close((*actual, *found), (*expected, *wanted), rtol=0, atol=ATOL[torch.float64])
