"""The drawing of tokens, and `minirl.generate`."""

import numpy as np
import pytest
import torch

import minirl
from minirl.engine import paged_decoder
from minirl.engine.decoder import Decoder
from minirl.engine.paged_decoder import PagedDecoder
from minirl.engine.sampling import SamplingParams, gumbel_noise, sample_tokens
from tests.engine.reference import draws_for, engine_of, generation
from tests.toy_tokenizers import make_tokenizer
from tests.toys import make_model, random_batch

PROMPTS = [example.prompt for example in random_batch(3, [1] * 7).examples]


@pytest.fixture(scope="module")
def model():
    return make_model()


def draw(logits, uniform, noise=None, **options):
    """Return the token and its log-prob for each uniform number."""
    uniform = torch.as_tensor(uniform)
    rows = torch.as_tensor(logits).expand(len(uniform), -1)
    return sample_tokens(rows, uniform, SamplingParams(1, **options), noise)[:2]


def test_the_log_prob_is_at_the_temperature():
    tokens, logps = draw([1.0, 0.0], [0.0, 0.99], temperature=0.5)
    assert tokens.tolist() == [0, 1]
    assert logps.tolist() == pytest.approx([-0.126928, -2.126928], abs=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_come_as_often_as_their_probability(options, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    tokens, logps = draw(logits, (torch.arange(1000) + 0.5) / 1000, **options)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=1.5e-3)
    torch.testing.assert_close(logps, logits[tokens])


@pytest.mark.parametrize("top_k", [None, 3])
def test_gumbel_max_draws_from_the_models_distribution(model, top_k):
    logits = torch.tensor([2.0, 1.0, 0.5, -1.0, -torch.inf])
    count = 40_000
    tokens, _ = draw(logits, draws_for(count, 1)[:, 0], gumbel_noise(0, model), temperature=0.7, top_k=top_k)
    expected = np.zeros(5)
    expected[:top_k] = (logits[:top_k] / 0.7).softmax(0).numpy()
    assert np.abs(np.bincount(tokens, minlength=5) / count - expected).max() < 4 * 0.5 / count**0.5


def test_an_impossible_token_is_never_drawn():
    tokens, _ = draw([-torch.inf, 0.0, 0.0, -torch.inf], [0.0, 1.0])
    assert tokens.tolist() == [1, 2]


def test_samples_depend_on_the_seed_and_not_on_the_batch(model):
    def tokens(**options):
        return minirl.generate(model, PROMPTS * 2, max_new_tokens=12, stop_token_ids=range(50), **options).tokens

    whole = tokens()
    assert torch.equal(whole, tokens(batch_size=1))
    assert torch.equal(whole, tokens(batch_size=3))
    assert not torch.equal(whole, tokens(seed=1))
    assert not torch.equal(whole[:7], whole[7:])


@pytest.mark.parametrize("device", paged_decoder.PACE)
def test_each_row_ends_at_its_own_first_stop(model, device, monkeypatch):
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE[device])
    tokenizer = make_tokenizer()
    free = minirl.generate(model, PROMPTS, max_new_tokens=14).tokens.tolist()
    pairs = (tokenizer.decode(row[t : t + 2]) for row in free for t in range(2, 9))
    stop = next(text for text in pairs if text.isascii() and len(text) > 1)
    ids = [free[5][0], free[6][13]]
    stopped = minirl.generate(model, PROMPTS, max_new_tokens=14, stop=[stop], stop_token_ids=ids, tokenizer=tokenizer)
    for row, ours, finished in zip(free, stopped.completions(), stopped.finished, strict=True):
        ends = [n for n in range(1, 15) if row[n - 1] in ids or stop in tokenizer.decode(row[:n])]
        assert ours == row[: min(ends, default=14)]
        assert bool(finished) == bool(ends)
    assert not stopped.tokens[~stopped.mask].any()
    assert not stopped.logprobs[~stopped.mask].any()


def test_logits_are_for_generated_positions_and_on_request(model):
    assert minirl.generate(model, PROMPTS, max_new_tokens=3).logits is None
    options = {"max_new_tokens": 6, "temperature": 0.5, "stop_token_ids": range(90)}
    result = minirl.generate(model, PROMPTS, return_logits=True, **options)
    for prompt, tokens, logits in zip(PROMPTS, result.completions(), result.logits, strict=True):
        own = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(logits[: len(tokens)], own, rtol=0, atol=2e-5)
    assert not result.mask.all()
    assert not result.logits[~result.mask].any()


def test_a_model_is_proved_once_a_prompt_is_prefilled_once_and_ended_rows_are_dropped(model):
    minirl.generate(model, PROMPTS, max_new_tokens=1)
    fed = []
    with model.get_input_embeddings().register_forward_hook(lambda module, args, out: fed.append(args[0].numel())):
        result = minirl.generate(model, PROMPTS * 3, max_new_tokens=12, stop_token_ids=range(90))
    assert fed[0] == sum(map(len, PROMPTS))
    assert sum(fed[1:]) == result.mask.sum() - 21


def test_long_prompts_are_prefilled_in_pieces(model, monkeypatch):
    whole = minirl.generate(model, PROMPTS * 2, max_new_tokens=4)
    monkeypatch.setattr("minirl.engine.decoder.PREFILL_TOKENS", 20)
    fed = []
    with model.get_input_embeddings().register_forward_hook(lambda module, args, out: fed.append(args[0].numel())):
        pieces = minirl.generate(model, PROMPTS * 2, max_new_tokens=4)
    assert max(fed) <= 20 < sum(map(len, PROMPTS))
    torch.testing.assert_close(pieces.logprobs, whole.logprobs, rtol=0, atol=2e-5)


def test_a_cache_that_is_wrong_is_not_used(model, monkeypatch, capsys):
    expected = minirl.generate(model, PROMPTS, max_new_tokens=5, stop_token_ids=range(50))
    step = PagedDecoder.step
    monkeypatch.setattr(PagedDecoder, "step", lambda self, tokens, *more: step(self, tokens + 1, *more))
    engine = engine_of(make_model())
    assert engine.paths.decoder is Decoder
    assert "using no cache to sample" in capsys.readouterr().err
    result = generation(engine, PROMPTS, SamplingParams(5, stop_token_ids=range(50)))
    assert torch.equal(result.tokens, expected.tokens)


def test_the_model_is_left_as_it_was():
    model = make_model("gpt2").train()
    attention = model.config._attn_implementation
    with torch.inference_mode():
        first = minirl.generate(model, PROMPTS, max_new_tokens=4)
        second = minirl.generate(model, PROMPTS, max_new_tokens=4)
    assert torch.equal(first.logprobs, second.logprobs)
    assert model.config._attn_implementation == attention
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "must be a prompt"),
        ([[]], {}, "at least one token"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens must"),
        ([[1]], {"temperature": 0}, "top_k=1"),
        ([[1]], {"top_k": 0}, "top_k must"),
        ([[1]], {"top_p": 0}, "top_p must"),
        ([[1]], {"batch_size": 0}, "batch_size must"),
        ([[1]], {"stop": ["."]}, "tokenizer"),
        ([[1] * 255], {}, "256 positions"),
    ],
)
def test_bad_arguments(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        minirl.generate(model, prompts, **({"max_new_tokens": 2} | options))
