"""The engine against a plain loop over the stock model, and counts of the work that it does."""

import contextlib
import random

import numpy as np
import pytest
import torch

from minirl.engine import paged_attention, paged_cache, paged_decoder
from minirl.engine import scheduler as scheduling
from minirl.engine.paged_decoder import PagedDecoder
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.engine.scheduler import Request
from minirl.engine.stock_decoder import RegroupingDecoder, StockDecoder
from minirl.models.policy import Policy
from tests import toys

HYBRIDS = ["qwen3_5_text", "lfm2"]
PARAMS = SamplingParams(24, stop_token_ids=range(30))


def engine_for(family="llama", slots=4, **changes):
    return toys.engine(Policy(toys.make_model(family, **changes), None, "toy", contextlib.nullcontext), slots)


def some_tokens(draw, most):
    return [draw.randrange(toys.VOCABULARY) for _ in range(draw.randint(1, most))]


def grouped_prompts(draw, groups=5):
    return [prompt for _ in range(groups) for prompt in [some_tokens(draw, 30)] * draw.randint(1, 4)]


@torch.no_grad()
def assert_sampled_from(model, request):
    """Each sampled token is where its draw falls in the model's own distribution, given all that went before."""
    logits = model(torch.tensor([request.prompt + request.tokens])).logits[0, len(request.prompt) - 1 : -1]
    probs, places = logits.double().softmax(-1), np.flatnonzero(request.sampled)
    tokens, draws = np.array(request.tokens)[places], request.draws[places]
    above, own = probs.cumsum(-1)[places, tokens].numpy(), probs[places, tokens].numpy()
    assert len(places)
    assert ((above - own - 1e-5 < draws) & (draws < above + 1e-5)).all()
    np.testing.assert_allclose(request.logprobs[places], np.log(own), atol=1e-4)


@contextlib.contextmanager
def feeding(engine):
    """How many tokens each forward pass is fed."""
    fed, embeddings = [], engine.policy.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda module, args, out: fed.append(args[0].numel())):
        yield fed


def drain(scheduler):
    while scheduler.busy:
        yield from scheduler.step()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gemma4_text", "gpt2", "bloom", "mamba", *HYBRIDS])
@pytest.mark.parametrize("seed", range(3))
def test_any_slots_blocks_and_groups_give_the_models_own_samples(family, seed, monkeypatch):
    draw = random.Random(f"{family} {seed}")
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (draw.randint(1, 9), draw.randint(1, 9)))
    monkeypatch.setitem(paged_decoder.PACE, "cpu", (draw.choice([1, 3, 8]), seed > 0))
    engine, prompts = engine_for(family, draw.randint(1, 7)), grouped_prompts(draw)
    model = toys.make_model(family, attn_implementation="eager")
    for request in engine.complete(prompts, uniforms(len(prompts), 24, seed), PARAMS):
        assert_sampled_from(model, request)
        assert min(request.tokens[:-1], default=30) >= 30
        assert request.stopped == (request.tokens[-1] < 30)
        assert request.stopped or len(request.tokens) == 24


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_no_slot_is_idle_while_a_request_waits(family, monkeypatch):
    engine, draw = engine_for(family, 8), np.random.RandomState(0)
    lengths = np.ceil(draw.lognormal(2, 1, 48)).astype(int)
    steps, select = [], engine.paths.decoder.select
    with engine.session(SamplingParams(lengths.max())) as scheduler:

        def noting(decoder, rows, count):
            steps.append((len(rows), len(scheduler.waiting) + len(scheduler.ready)))
            select(decoder, rows, count)

        monkeypatch.setattr(engine.paths.decoder, "select", noting)
        for number, length in enumerate(lengths):
            scheduler.add(Request([number // 4, 7], draw.random_sample(length)))
        assert len(list(drain(scheduler))) == 48
    assert {rows for rows, waiting in steps if waiting} == {8}
    assert sum(rows for rows, _ in steps) == (lengths - 1).sum()


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_a_groups_prompt_is_fed_once_and_an_ended_row_no_more(family):
    engine, prompts = engine_for(family, 4), [[5] * 40] * 6 + [[6] * 40] * 6
    assert engine.paths.decoder is (PagedDecoder if family == "llama" else RegroupingDecoder)
    with feeding(engine) as fed:
        requests = engine.complete(prompts, uniforms(12, 24, 0), PARAMS)
    assert len({len(request.tokens) for request in requests}) > 4
    assert sum(fed) == 80 + sum(len(request.tokens) - 1 for request in requests)


def test_a_groups_prompt_is_stored_once_and_read_once(monkeypatch):
    engine, read, attend = engine_for(slots=64, max_position_embeddings=1024), [], paged_attention._attend_to_blocks
    monkeypatch.setattr(
        paged_attention,
        "_attend_to_blocks",
        lambda q, k, *more: read.append(k[:, 0, :, 0].numel()) or attend(q, k, *more),
    )

    def places(prompt):
        read.clear()
        with engine.session(SamplingParams(3)) as scheduler:
            for _ in range(64):
                scheduler.add(Request([3] * prompt, np.full(3, 0.5)))
            scheduler.step()
            cache = scheduler.decoder.cache
            return np.array([sum(pool.capacity * pool.block_size for pool in (cache.own, cache.shared)), sum(read) / 2])

    assert 0 < min(more := places(512) - places(16)) <= max(more) <= 1.5 * 512


def test_the_cache_follows_the_tokens_that_are_held(monkeypatch):
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (4, 4))
    engine, sizes = engine_for(slots=32), []
    with engine.session(SamplingParams(200)) as scheduler:
        for number in range(32):
            scheduler.add(Request([number] * (40 if number == 5 else 3), np.full(40 if number else 200, 0.5)))
        while scheduler.busy:
            held = sum(len(request.prompt) + len(request.tokens) + 4 for request in scheduler.running)
            scheduler.step()
            keys = scheduler.decoder.cache.own.layers[0][0]
            sizes.append(len(keys) * keys.shape[2])
            assert not held or sizes[-1] <= 1.6 * held + 40
    assert sizes[-1] < max(sizes) / 4


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
@pytest.mark.parametrize("failing", [(0,), (6,), (4, 5, 12)])
def test_running_out_of_memory_loses_no_sampled_token(family, failing, monkeypatch):
    engine, prompts = engine_for(family, 8), grouped_prompts(random.Random(0))
    draws, drawn, sample = uniforms(len(prompts), 24, 0), [], scheduling.sample_tokens
    expected = [request.tokens for request in engine.complete(prompts, draws, PARAMS)]
    monkeypatch.setattr(scheduling, "sample_tokens", lambda x, u, params: drawn.append(len(x)) or sample(x, u, params))

    def fail(*_):
        if len(fed) - 1 in failing:
            raise torch.OutOfMemoryError

    with feeding(engine) as fed, engine.policy.model.base_model.layers[-1].register_forward_pre_hook(fail):
        requests = engine.complete(prompts, draws, PARAMS)
    assert [request.tokens for request in requests] == expected
    assert sum(drawn) == sum(map(len, expected))
    assert engine.batch_size.value <= 8 >> len(failing)


@pytest.mark.parametrize("failing", range(1, 30, 4))
def test_running_out_of_memory_with_steps_in_flight_changes_no_sample(failing, monkeypatch):
    engine, prompts = engine_for(slots=8), grouped_prompts(random.Random(failing))
    draws = uniforms(len(prompts), 24, 0)
    expected = [request.tokens for request in engine.complete(prompts, draws, PARAMS)]
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE["cuda"])

    def fail(*_):
        if len(fed) - 1 == failing:
            raise torch.OutOfMemoryError

    with feeding(engine) as fed, engine.policy.model.base_model.layers[-1].register_forward_pre_hook(fail):
        assert [request.tokens for request in engine.complete(prompts, draws, PARAMS)] == expected
    assert (engine.batch_size.value < 8) == (len(fed) > failing)


@pytest.mark.parametrize("family", ["mamba", "lfm2"])
def test_whole_batches_give_the_same_samples_and_survive_running_out_of_memory(family):
    engine, prompts = engine_for(family), grouped_prompts(random.Random(0))
    draws = uniforms(len(prompts), 24, 0)
    expected = [request.tokens for request in engine.complete(prompts, draws, PARAMS)]
    engine.paths = engine.paths._replace(decoder=StockDecoder)

    def fail(*_):
        if len(fed) == 4:
            raise torch.OutOfMemoryError

    with feeding(engine) as fed, engine.policy.model.base_model.layers[-1].register_forward_pre_hook(fail):
        assert [request.tokens for request in engine.complete(prompts, draws, PARAMS)] == expected
    assert engine.batch_size.value == 2


def test_a_group_that_does_not_fit_comes_back_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (4, 4))
    engine, prompts, params = engine_for(slots=16), [[8, 9]] * 16, SamplingParams(40)
    expected, resize = engine.generate(prompts, uniforms(16, 40, 0), params), paged_cache.BlockPool._resize

    def small_device(pool, capacity):
        if capacity > 60:
            raise torch.OutOfMemoryError
        resize(pool, capacity)

    monkeypatch.setattr(paged_cache.BlockPool, "_resize", small_device)
    assert engine.generate(prompts, uniforms(16, 40, 0), params).completions() == expected.completions()
    assert 1 < engine.batch_size.value < 16


def test_short_rows_take_little_cache():
    with engine_for(slots=100).session(SamplingParams(4)) as scheduler:
        for number in range(100):
            scheduler.add(Request([number] * 4, np.full(4, 0.5)))
        scheduler.step()
        keys = scheduler.decoder.cache.own.layers[0][0]
    assert 100 * 5 <= len(keys) * keys.shape[2] <= 1.5 * 100 * 8


@pytest.mark.parametrize("family", ["llama", "gemma3_text", *HYBRIDS])
@pytest.mark.parametrize("device", paged_decoder.PACE)
def test_a_finished_request_is_extended_without_a_new_prefill(family, device, monkeypatch):
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE[device])
    engine, draw = engine_for(family, 3), random.Random(1)
    prompts = [[8] * 20] * 3 + [[9] * 20]
    requests = [Request(p, d, keep=True) for p, d in zip(prompts, uniforms(4, 60, 0).numpy(), strict=True)]
    with feeding(engine) as fed, engine.session(SamplingParams(60, stop_token_ids=range(60))) as scheduler:
        for request in requests:
            scheduler.add(request)
        for request in drain(scheduler):
            if len(request.tokens) < 45:
                scheduler.extend(request, some_tokens(draw, 6))
            else:
                scheduler.release(request)
    for request in requests:
        assert_sampled_from(toys.make_model(family), request)
        assert not request.sampled[: len(request.tokens)].all()
    assert device != "cpu" or sum(fed) == 40 + sum(len(request.tokens) - 1 for request in requests)


def test_an_extension_must_leave_room_to_sample():
    with engine_for().session(SamplingParams(4, stop_token_ids=range(toys.VOCABULARY))) as scheduler:
        scheduler.add(Request([1], np.full(4, 0.5), keep=True))
        (request,) = scheduler.step()
        with pytest.raises(ValueError, match="no room"):
            scheduler.extend(request, [1, 2, 3])
        scheduler.release(request)
        with pytest.raises(ValueError, match="not released"):
            scheduler.extend(request, [1])
