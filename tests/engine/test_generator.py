"""The `Generator` interface: several turns, late arrivals, mixed settings, cancellation and errors."""

import asyncio
import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from minirl import InputError, calls
from minirl.engine import paged_decoder, sampling
from minirl.engine.decoder import Decoder, StockDecoder
from minirl.engine.generator import generate_all
from minirl.engine.sampling import SamplingParams
from minirl.engine.scheduler import Scheduler
from tests import toys
from tests.engine.reference import assert_sampled_from, draws_for, engine_of, feeding, some_tokens

TURNS = SamplingParams(60, stop_token_ids=range(60))
PLAIN = SamplingParams(8)
DRAWS = draws_for(8, 200)


def run(engine, *coroutines):
    """Return the results of the coroutines, run together in one session. A hang is a failure."""

    async def together():
        async with asyncio.timeout(60):
            return await asyncio.gather(*coroutines)

    with engine.session():
        return calls.run(together())


async def episode(engine, prompt, number, params=TURNS):
    """Play until 45 tokens follow the prompt. Return each turn's context, draws and sample."""
    rng = random.Random(number)
    context = prompt
    sample = None
    turns = []
    while len(context) < len(prompt) + 45:
        draws = DRAWS[number, len(context) - len(prompt) : 60]
        sample = await engine.generate(context, params, draws, sample, keep=True)
        turns.append((context, draws, sample))
        context = context + sample.tokens + some_tokens(rng, 6)
    engine.release(sample)
    return turns


def play(engine, prompts=([8] * 20, [8] * 20, [8] * 20, [9] * 20), params=TURNS):
    return run(engine, *(episode(engine, prompt, n, params) for n, prompt in enumerate(prompts)))


def tokens_of(episodes):
    return [[sample.tokens for _, _, sample in turns] for turns in episodes]


@pytest.mark.parametrize(
    ("family", "pace"),
    [("llama", "cpu"), ("llama", "cuda"), ("gemma3_text", "mps"), ("qwen3_5_text", "cpu"), ("lfm2", "cpu")],
)
def test_a_kept_turn_is_continued_without_a_new_prefill(engine_for, stock, family, pace, monkeypatch):
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE[pace])
    engine = engine_for(family, 3)
    with feeding(engine) as fed:
        episodes = play(engine)
    after_prompts = 0
    for turns in episodes:
        assert len(turns) > 1
        for context, draws, sample in turns:
            assert_sampled_from(stock(family), context, draws, sample)
        after_prompts += len(context) - 20 + len(sample.tokens) - 1
    assert pace != "cpu" or sum(fed) == 2 * 20 + after_prompts


@pytest.mark.parametrize(("family", "decoder"), [("llama", Decoder), ("lfm2", StockDecoder)])
def test_slower_decoders_give_the_same_turns(engine_for, family, decoder):
    engine = engine_for(family, 3)
    expected = tokens_of(play(engine))
    engine.paths = engine.paths._replace(decoder=decoder)
    assert tokens_of(play(engine)) == expected


@pytest.mark.parametrize(
    ("family", "pace", "failing"), [("llama", "cpu", [9, 30]), ("llama", "cuda", [14]), ("lfm2", "cpu", [20])]
)
def test_running_out_of_memory_changes_no_turn(engine_for, family, pace, failing, monkeypatch):
    engine = engine_for(family)
    expected = tokens_of(play(engine))
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE[pace])
    with feeding(engine, failing):
        assert tokens_of(play(engine)) == expected
    assert engine.batch_size.value == 4 >> len(failing)


def test_a_cache_serves_once_and_only_a_context_that_extends_its_own(engine_for, stock):
    engine = engine_for(slots=1)

    async def prefilled(context, cached):
        fed.clear()
        sample = await engine.generate(context, PLAIN, DRAWS[1, :3], cached, keep=True)
        await calls.on_main_thread(lambda: first.append(fed[0]))
        checks.append((context, DRAWS[1], sample))
        return sample

    async def main():
        one = await prefilled([5] * 10, None)
        context = [5] * 10 + one.tokens
        two = await prefilled(context, one)  # only its last token is new
        engine.release(one)  # which must leave the cache to `two`
        three = await prefilled([*context, *two.tokens, 7], two)
        again = await prefilled(context, one)
        engine.release(again)
        engine.release(again)
        released = await prefilled(context + again.tokens, again)
        return await prefilled([6] * 30, three), released  # a third cache would have to wait

    first = []
    checks = []
    with feeding(engine) as fed:
        ((other, _),) = run(engine, main())
    assert first == [10, 1, 2, 13, 16, 30]
    for context, draws, sample in checks:
        assert_sampled_from(stock(), context, draws, sample)
    engine.release(other)  # after the session
    (later,) = run(engine, engine.generate([6] * 30 + other.tokens, PLAIN, DRAWS[0, :3], other))
    assert later.cache is None
    assert_sampled_from(stock(), [6] * 30 + other.tokens, DRAWS[0], later)


@pytest.mark.parametrize("on_main_thread", [False, True])
def test_whole_groups_begin_while_fewer_than_twice_the_slots_are_kept(engine_for, on_main_thread):
    engine = engine_for(slots=2)

    async def main():
        requests = [engine.generate([n // 3], PLAIN, DRAWS[0, :2], keep=True) for n in range(9)]
        tasks = list(map(asyncio.create_task, requests))
        samples = await asyncio.gather(*tasks[:6])
        for sample in samples[:3]:
            await engine.generate([9], PLAIN, DRAWS[0, :8])  # one that keeps nothing never waits
            assert not any(task.done() for task in tasks[6:])
            await asyncio.sleep(0.01)  # the driver is now idle
            if on_main_thread:
                await calls.on_main_thread(lambda sample=sample: engine.release(sample))
            else:
                engine.release(sample)
        await asyncio.gather(*tasks[6:])

    run(engine, main())


def test_a_late_request_joins_the_batch_and_tokens_are_streamed_on_the_main_thread(engine_for, stock):
    engine = engine_for()
    streamed = []

    async def main():
        loop = asyncio.get_running_loop()
        late = []

        async def arrive():
            late.append(asyncio.create_task(engine.generate([6, 6], PLAIN, DRAWS[1, :3])))
            await asyncio.sleep(0)

        def on_tokens(tokens):
            assert threading.current_thread() is main_thread
            streamed.append(tokens)
            if len(tokens) == 4:
                asyncio.run_coroutine_threadsafe(arrive(), loop).result()

        early = await engine.generate([5] * 3, PLAIN, DRAWS[0, :8], on_tokens=on_tokens)
        return early, await late[0]

    main_thread = threading.current_thread()
    with feeding(engine) as fed:
        ((early, late),) = run(engine, main())
    assert fed == [3, 1, 1, 1, 2, 2, 2, 1, 1]
    assert streamed == [early.tokens[:length] for length in range(2, 9)]
    assert_sampled_from(stock(), [5] * 3, DRAWS[0], early)
    assert_sampled_from(stock(), [6, 6], DRAWS[1], late)


def test_requests_with_the_same_settings_are_batched_and_each_has_its_own_stops(engine_for):
    engine = engine_for(slots=8)
    cool = replace(PLAIN, temperature=0.5, return_entropy=True)
    settings = [PLAIN, cool, replace(PLAIN, noise_seed=1), replace(cool, top_k=3, return_logits=True)]
    settings += [replace(PLAIN, stop_token_ids=range(toys.VOCABULARY)), cool]

    def request(number):
        return engine.generate([5, 6], settings[number], DRAWS[number, :4])

    with feeding(engine) as fed:
        together = run(engine, *map(request, range(6)))
    assert fed == [2, 1, 1, 1] + [2, 2, 2, 2] + [2, 1, 1, 1] * 2
    assert [len(sample.tokens) for sample in together] == [4, 4, 4, 4, 1, 4]
    for number, sample in enumerate(together):
        (alone,) = run(engine, request(number))
        assert (sample.tokens, sample.stopped) == (alone.tokens, alone.stopped)
        np.testing.assert_allclose(sample.scores, alone.scores, atol=1e-5)
        assert (sample.logits is not None) == (number == 3)


def test_a_cache_outlasts_other_settings_and_its_event_loop(engine_for, stock):
    engine = engine_for()
    with engine.session(), feeding(engine) as fed:
        first = calls.run(engine.generate([5] * 10, PLAIN, DRAWS[0, :2], keep=True))
        context = [5] * 10 + first.tokens
        second = calls.run(engine.generate(context, replace(PLAIN, temperature=0.5), DRAWS[1, :2], first))
    assert fed == [10, 1, 1, 1]
    assert_sampled_from(stock(), context, DRAWS[1], second, temperature=0.5)


@pytest.mark.parametrize(("family", "pace"), [("llama", "cpu"), ("llama", "cuda"), ("lfm2", "cpu")])
def test_a_cancelled_request_frees_its_slot(engine_for, stock, family, pace, monkeypatch):
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE[pace])
    engine = engine_for(family, 1)

    async def main():
        loop = asyncio.get_running_loop()

        async def cancel():
            for task in doomed:
                task.cancel()
            await asyncio.wait(doomed)

        def on_tokens(tokens):
            if len(tokens) >= 3:
                asyncio.run_coroutine_threadsafe(cancel(), loop).result()

        # One is running, one has begun and waits for the slot, and one has not begun.
        requests = [engine.generate([n] * 3, PLAIN, DRAWS[0], keep=True, on_tokens=on_tokens) for n in range(3)]
        doomed = list(map(asyncio.create_task, requests))
        last = asyncio.create_task(engine.generate([9], PLAIN, DRAWS[1, :8], keep=True))
        return await last

    with feeding(engine) as fed:
        (sample,) = run(engine, main())
    assert len(fed) < 20
    assert_sampled_from(stock(family), [9], DRAWS[1], sample)


def test_an_error_reaches_every_caller_and_the_session_goes_on(engine_for, stock):
    engine = engine_for(slots=1)

    async def main():
        requests = [engine.generate([n], PLAIN, DRAWS[0, :8], keep=True) for n in range(4)]
        errors = await asyncio.gather(*requests, return_exceptions=True)
        return errors, await engine.generate([9], PLAIN, DRAWS[1, :8], keep=True)

    with feeding(engine, [2], ZeroDivisionError) as fed:
        ((errors, sample),) = run(engine, main())
    assert list(map(type, errors)) == [ZeroDivisionError] * 4
    assert len(fed) == 3 + 8
    assert_sampled_from(stock(), [9], DRAWS[1], sample)


def test_ctrl_c_ends_the_session_and_leaves_the_engine_usable(engine_for):
    engine = engine_for()
    (expected,) = generate_all(engine, [[5]], PLAIN, DRAWS[:1, :8])
    with feeding(engine, [3], KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        play(engine)
    assert torch.is_grad_enabled()
    assert generate_all(engine, [[5]], PLAIN, DRAWS[:1, :8])[0].tokens == expected.tokens


def test_the_batches_do_not_depend_on_which_thread_is_quicker(engine_for):
    engine = engine_for(slots=2)
    batches = []
    for _ in range(3):
        with feeding(engine) as fed:
            play(engine, [[n // 2] * 5 for n in range(6)])
        batches.append(fed)
    assert batches[0] == batches[1] == batches[2]


def test_with_a_noise_seed_rounding_in_the_batch_cannot_change_a_token(engine_for, monkeypatch):
    """With far more rounding than is real, and a margin to match. Without the margin, tokens change."""
    draw = Scheduler.draw
    rng = torch.Generator().manual_seed(0)

    def tokens(rounding, margin):
        def rounded(scheduler, sequences, output, uniforms):
            output.logits.add_(torch.rand(output.logits.shape, generator=rng) * rounding)
            return draw(scheduler, sequences, output, uniforms)

        monkeypatch.setattr(Scheduler, "draw", rounded)
        monkeypatch.setattr(sampling, "_CLOSE", margin)
        return tokens_of(play(engine_for(), params=replace(TURNS, noise_seed=3)))

    assert tokens(0, 0.02) == tokens(0.2, 0.02) != tokens(0.2, 0)


def longrope_model():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40, "factor": 4.0}
    return toys.make_model(rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4})


def test_a_sequence_that_outgrows_longropes_short_context_is_prefilled_again():
    stock = longrope_model()
    for turns in play(engine_of(longrope_model())):
        for context, draws, sample in turns:
            for n, token in enumerate(sample.tokens):  # a pass for each, since its length decides
                one = sample._replace(tokens=[token], scores=sample.scores[n : n + 1])
                if len(context) + n != 40:  # there the reference, which is fed the token, is long
                    assert_sampled_from(stock, context + sample.tokens[:n], draws[n:], one)


def test_bad_requests_are_refused(engine_for, monkeypatch):
    engine = engine_for("lfm2")
    with pytest.raises(RuntimeError, match="inside its session"):
        calls.run(engine.generate([1], PLAIN, DRAWS[0]))
    with engine.session(), pytest.raises(RuntimeError, match="session already"), engine.session():
        pass
    for tokens, draws in ([], DRAWS[0]), ([1], DRAWS[0, :0]):
        with pytest.raises(ValueError, match="room to sample"):
            run(engine, engine.generate(tokens, PLAIN, draws))
    monkeypatch.setattr(engine.policy, "original_context", 8)
    with pytest.raises(InputError, match="LongRoPE in padded batches"):
        run(engine, engine.generate([1], PLAIN, DRAWS[0, :8]))


def test_a_request_with_other_settings_is_not_starved(engine_for):
    engine = engine_for()
    ended = []

    async def stream(first_length):
        """Two of these are out of step, so the batch is never empty while they go on."""
        await engine.generate([5] * 4, PLAIN, DRAWS[0, :first_length])
        for _ in range(6):
            await engine.generate([5] * 4, PLAIN, DRAWS[0, :6])
            ended.append("usual")

    async def other():
        await engine.generate([5] * 4, PLAIN, DRAWS[1, :2])
        await engine.generate([6] * 4, replace(PLAIN, temperature=0.5), DRAWS[1, :2])
        ended.append("other")

    run(engine, stream(3), stream(6), other())
    assert ended.index("other") <= 2
