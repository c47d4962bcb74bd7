"""minirl's Triton kernels against plain formulas. On the stand-in, Triton's interpreter runs their own code."""

import random

import numpy as np
import pytest
import torch

from minirl.config.settings import OptimizerSettings
from minirl.engine import paged_attention, paged_cache
from minirl.ops.cuda import bf16_updates, token_draw
from minirl.train import optimizer
from minirl.train.optimizer import Optimizer, ParameterGroup
from tests.cuda.kernel_cases import Case, Step
from tests.cuda.selection import cases

pytestmark = pytest.mark.usefixtures("flash", "interpreted")


@pytest.mark.parametrize("seed", cases(range(24), in_ci=[0, 1, 2, 4, 5, 7, 9, 14]))
def test_paged_attention(seed, monkeypatch):
    draw, case = random.Random(seed), Case.random(seed)
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", draw.choice([(16, 32), (64, 128)]))
    monkeypatch.setattr(paged_attention, "SHORTEST_SPAN", draw.choice([16, 256]))
    step = Step(case, seed)
    for _ in range(2):  # the second reads what the first has written
        torch.testing.assert_close(*step.take(), rtol=0, atol=max(2e-5, 3 * torch.finfo(case.dtype).eps))


def distribution(logits, temperature, top_k, top_p):
    """The log-probs, and the probabilities of the tokens that can be drawn."""
    logps = logits / temperature - np.logaddexp.reduce(logits / temperature)
    ranked = np.argsort(-logps)[: top_k or None]
    shares = np.exp(logps[ranked]) / np.exp(logps[ranked]).sum()
    kept = ranked[: 1 + np.searchsorted(shares.cumsum(), top_p)]
    probs = np.zeros(len(logits))
    probs[kept] = np.exp(logps[kept])
    return logps, probs / probs.sum()


def drawn(logits, uniforms, *settings, noise=(0.0,)):
    arguments = (torch.tensor(np.array(x), dtype=torch.float32).cuda() for x in (logits, uniforms, settings, noise))
    return token_draw.draw(*arguments).cpu().numpy()


@pytest.mark.parametrize("seed", range(24))
def test_drawing(seed, monkeypatch):
    draw, numbers = random.Random(seed), np.random.RandomState(seed)
    monkeypatch.setattr(token_draw, "_TILE", 512)
    vocab, windows = draw.choice([3, 100, 512, 1500]), 50 * (seed % 3 == 0)
    settings = draw.choice([0.5, 1, 2]), draw.choice([0, 0, 1, 5, 200]), draw.choice([1, 1, 0.9, 0.3])
    logits = (numbers.randn(4, vocab) * draw.choice([0.1, 3]) + draw.choice([0, 100])).astype(np.float32).astype(float)
    logits[:, [0, -1]] = -np.inf
    logits[3, 512:1024] = -np.inf  # a whole tile
    uniforms, noise = [0, 1, *numbers.rand(2)], numbers.gumbel(size=vocab + windows)
    results = drawn(logits, uniforms, *settings, windows, noise=noise)
    for row, uniform, (token, logp, entropy) in zip(logits, uniforms, results, strict=True):
        (logps, probs), token = distribution(row, *settings), int(token)
        assert probs[token] > 0
        assert logp == pytest.approx(logps[token], abs=1e-4)
        assert entropy == pytest.approx(-(np.exp(logps) * logps.clip(-1e4)).sum(), abs=1e-4)
        if windows:
            start = min(int(uniform * windows), windows - 1)
            assert token == np.where(probs > 0, logps + noise[start:][:vocab], -np.inf).argmax()
        else:
            assert probs[:token].sum() - 1e-5 < uniform < probs[: token + 1].sum() + 1e-5


@pytest.mark.parametrize("windows", [0, 1])
def test_logits_that_are_no_numbers_give_a_token_of_the_vocabulary_and_no_log_prob(windows):
    logits = [[np.nan] * 3, [0, np.nan, 0], [-np.inf] * 3, [0, np.inf, 0]]
    tokens, logps, _ = drawn(logits, [0.5] * 4, 1, 2, 0.9, windows, noise=[0] * 4).T
    assert set(tokens) <= {0, 1, 2}
    assert np.isnan(logps).all()


def assert_rounded(ours, exact):
    """Each is one of the two nearest bf16 numbers, and on average they are right."""
    steps = (ours.cpu().double() - exact) / 2 ** (exact.abs().log2().floor() - 7)
    assert steps.abs().max() < 1.01
    assert steps.mean().abs() < 4 * 0.5 / len(steps) ** 0.5
    assert (steps * exact.sign()).mean().abs() < 4 * 0.5 / len(steps) ** 0.5


@pytest.mark.parametrize("seed", range(6))
def test_adamw(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = torch.randn(4, draw.choice([2047, 4096, 5001]), generator=generator).bfloat16()
    tensors[3].square_()
    step, lr, decay, scale = draw.choice([1, 7, 5000]), draw.choice([1e-5, 0.1]), draw.choice([0, 0.1]), draw.random()
    weight, grad, mean, square = tensors.double()
    mean = 0.9 * mean + 0.1 * scale * grad
    square = 0.999 * square + 0.001 * (scale * grad) ** 2
    weight = weight * (1 - lr * decay) - lr * mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-3)
    ours = [x.cuda() for x in tensors]
    options = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-3, "weight_decay": decay, "grad_scale": scale}
    bf16_updates.adamw(*ours, step=step, seed=seed, **options)
    for found, exact in zip([ours[0], *ours[2:]], (weight, mean, square), strict=True):
        assert_rounded(found, exact)


@pytest.mark.parametrize("fused", [True, False])
def test_rounding_keeps_a_small_addend_and_what_is_not_finite(fused):
    rounded = optimizer.Rounding(torch.device("cuda"), needed=fused)
    assert rounded.fused == fused
    ones = torch.ones(8000, dtype=torch.bfloat16, device="cuda")
    first, second = (rounded(ones, addend=ones * 2**-10) for _ in range(2))
    assert_rounded(first, torch.full((8000,), 1 + 2**-10, dtype=torch.float64))
    assert not torch.equal(first, second)
    special = torch.tensor([0x7FFFFFFF, 0x7F800000, -0x800000], dtype=torch.int32).view(torch.float32).repeat(20)
    torch.testing.assert_close(rounded(special.cuda()).cpu().float(), special, equal_nan=True)


def optimizer_of(weight, **settings):
    return Optimizer(OptimizerSettings(**settings), [ParameterGroup({"weight": weight}, 1e-5)], 0)


def take_steps(optimizer, weight, count):
    for _ in range(count):
        weight.grad = torch.ones_like(weight)
        optimizer.step(grad_scale=0.5)
        optimizer.end_update()


@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_the_fused_update_and_torchs_go_on_from_each_others_state(first, then, tmp_path):
    """Each update is a twelfth of the gap between two bf16 numbers, and rounding to the nearest would lose them all."""
    weight = torch.full((64, 64), 2**-6 * 1.5, dtype=torch.bfloat16)
    for device in first, then:
        weight = torch.nn.Parameter(weight.detach().to(device))
        optimizer = optimizer_of(weight)
        if (tmp_path / "state.pt").exists():
            optimizer.load(tmp_path)
        take_steps(optimizer, weight, 5)
        optimizer.save(tmp_path)
    state = optimizer.inner.state[weight]
    assert weight.double().mean().item() - 2**-6 * 1.5 == pytest.approx(-1e-4, rel=0.08)
    assert state["step"] == 10
    assert state["exp_avg"].double().mean().item() == pytest.approx(0.5 * (1 - 0.9**10), rel=1e-3)
    assert state["exp_avg_sq"].double().mean().item() == pytest.approx(0.25 * (1 - 0.999**10), rel=1e-3)


def test_an_option_that_the_kernel_lacks_is_left_to_torch():
    weight = torch.nn.Parameter(torch.zeros(64, 64, dtype=torch.bfloat16, device="cuda"))
    take_steps(optimizer_of(weight, args={"maximize": True}), weight, 1)
    assert weight.float().mean().item() == pytest.approx(1e-5, rel=0.01)


def test_a_wrong_update_kernel_is_not_used(monkeypatch, capsys):
    adamw = bf16_updates.adamw
    monkeypatch.setattr(bf16_updates, "adamw", lambda *x, **options: adamw(*x, **options | {"step": 1}))
    assert not optimizer.Rounding(torch.device("cuda"), needed=True).fused
    assert "using unfused updates of bf16 weights, because it gets other results" in capsys.readouterr().err
