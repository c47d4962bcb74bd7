import pytest
import torch

import minirl
from minirl.engine import paged_decoder
from minirl.engine.paged_decoder import PagedDecoder
from minirl.engine.sampling import SamplingParams, sample_tokens
from tests.toy_tokenizers import make_tokenizer
from tests.toys import make_model, random_batch

PROMPTS = [example.prompt for example in random_batch(3, [1] * 7).examples]


@pytest.fixture(scope="module")
def model():
    return make_model()


def draw(logits, uniform, **options):
    uniform = torch.as_tensor(uniform)
    return sample_tokens(torch.tensor([logits]).expand(len(uniform), -1), uniform, SamplingParams(1, **options))[:2]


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
    tokens, logps = draw(logits.tolist(), (torch.arange(1000) + 0.5) / 1000, **options)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=1.5e-3)
    torch.testing.assert_close(logps, logits[tokens])


def test_an_impossible_token_is_never_drawn():
    assert draw([-torch.inf, 0.0, 0.0, -torch.inf], [0.0, 1.0])[0].tolist() == [1, 2]


def test_samples_depend_on_the_seed_and_not_on_the_batch(model):
    def tokens(**options):
        return minirl.generate(model, PROMPTS * 2, max_new_tokens=12, stop_token_ids=range(50), **options).tokens

    whole = tokens()
    assert all(torch.equal(whole, tokens(batch_size=size)) for size in (1, 3))
    assert not torch.equal(whole, tokens(seed=1))
    assert not torch.equal(whole[:7], whole[7:])


@pytest.mark.parametrize("device", paged_decoder.PACE)
def test_each_row_ends_at_its_own_first_stop(model, device, monkeypatch):
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE[device])
    tokenizer, free = make_tokenizer(), minirl.generate(model, PROMPTS, max_new_tokens=14).tokens.tolist()
    spans = (tokenizer.decode(row[t : t + 2]) for row in free for t in range(2, 9))
    stop, ids = next(text for text in spans if text.isascii() and len(text) > 1), [free[5][0], free[6][13]]
    generation = minirl.generate(
        model, PROMPTS, max_new_tokens=14, stop=[stop], stop_token_ids=ids, tokenizer=tokenizer
    )
    for row, ours, finished in zip(free, generation.completions(), generation.finished, strict=True):
        ends = [n for n in range(1, 15) if row[n - 1] in ids or stop in tokenizer.decode(row[:n])]
        assert (ours, bool(finished)) == (row[: min(ends, default=14)], bool(ends))
    assert not generation.tokens[~generation.mask].any()
    assert not generation.logprobs[~generation.mask].any()


def test_logits_are_for_generated_positions_and_on_request(model):
    assert minirl.generate(model, PROMPTS, max_new_tokens=3).logits is None
    generation = minirl.generate(model, PROMPTS[:1], max_new_tokens=3, temperature=0.5, return_logits=True)
    own = model(torch.tensor([PROMPTS[0] + generation.completions()[0]])).logits[:, -4:-1]
    torch.testing.assert_close(generation.logits, own, rtol=0, atol=2e-5)


def test_a_prompt_is_prefilled_once_and_ended_rows_are_dropped(model):
    minirl.generate(model, PROMPTS, max_new_tokens=1)
    fed = []
    with model.get_input_embeddings().register_forward_hook(lambda module, args, out: fed.append(args[0].numel())):
        generation = minirl.generate(model, PROMPTS * 3, max_new_tokens=12, stop_token_ids=range(90))
    assert fed[0] == sum(map(len, PROMPTS))
    assert sum(fed[1:]) == generation.mask.sum() - 21


def test_long_prompts_are_prefilled_in_pieces(model, monkeypatch):
    whole = minirl.generate(model, PROMPTS * 2, max_new_tokens=4)
    monkeypatch.setattr("minirl.engine.decoder.PREFILL_TOKENS", 20)
    pieces = minirl.generate(model, PROMPTS * 2, max_new_tokens=4)
    torch.testing.assert_close(pieces.logprobs, whole.logprobs, rtol=0, atol=2e-5)


def test_a_cache_that_is_wrong_is_not_used(monkeypatch, capsys, model):
    expected = minirl.generate(model, PROMPTS, max_new_tokens=5, stop_token_ids=range(50))
    step = PagedDecoder.step
    monkeypatch.setattr(PagedDecoder, "step", lambda self, tokens, *more: step(self, tokens + 1, *more))
    generation = minirl.generate(make_model(), PROMPTS, max_new_tokens=5, stop_token_ids=range(50))
    assert "using no cache to sample" in capsys.readouterr().err
    assert torch.equal(generation.tokens, expected.tokens)


def test_the_model_is_left_as_it_was():
    model = make_model("gpt2").train()
    attention = model.config._attn_implementation
    with torch.inference_mode():
        first, second = (minirl.generate(model, PROMPTS, max_new_tokens=4) for _ in range(2))
    assert torch.equal(first.logprobs, second.logprobs)
    assert model.config._attn_implementation == attention
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "at least one token"),
        ([[1]], {"temperature": 0}, "top_k=1"),
        ([[1]], {"stop": ["."]}, "tokenizer"),
        ([[1] * 255], {}, "256 positions"),
    ],
)
def test_bad_arguments(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        minirl.generate(model, prompts, max_new_tokens=2, **options)
