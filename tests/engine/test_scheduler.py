"""One turn for many prompts, against a plain pass of the stock model, and counts of the work done."""

import random

import numpy as np
import pytest
import torch

from minirl.engine import paged_attention, paged_cache, paged_decoder
from minirl.engine import scheduler as scheduling
from minirl.engine.decoder import Decoder, RegroupingDecoder, StockDecoder
from minirl.engine.generator import generate_all
from minirl.engine.paged_decoder import PagedDecoder, UnfusedPagedDecoder
from minirl.engine.sampling import SamplingParams
from tests import toys
from tests.engine.reference import assert_sampled_from, draws_for, engine_of, feeding, some_tokens

HYBRIDS = ["qwen3_5_text", "lfm2"]
FAMILIES = ["llama", "gemma2", "gpt_oss", "gemma4_text", "gpt2", "bloom", "mamba", *HYBRIDS]
PARAMS = SamplingParams(24, stop_token_ids=range(30))


def grouped_prompts(rng, groups=5):
    prompts = []
    for _ in range(groups):
        prompts += [some_tokens(rng, 30)] * rng.randint(1, 4)
    return prompts


def tokens_from(engine, prompts, params=PARAMS):
    draws = draws_for(len(prompts), params.max_new_tokens)
    return [sample.tokens for sample in generate_all(engine, prompts, params, draws)]


def add(scheduler, prompts, lengths):
    sequences = [scheduling.Sequence(prompt) for prompt in prompts]
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.begin_turn(scheduler.params, np.full(length, 0.5))
    scheduler.add(sequences)


def sweep():
    """Each family once, with the seeds in turn, and before a release with every seed."""
    for number, family in enumerate(FAMILIES):
        for seed in range(3):
            usual = seed == number % 3 or family == "llama"
            yield pytest.param(family, seed, marks=() if usual else pytest.mark.release)


@pytest.mark.parametrize(("family", "seed"), list(sweep()))
def test_any_slots_blocks_and_groups_give_the_models_own_samples(engine_for, stock, family, seed, monkeypatch):
    rng = random.Random(f"{family} {seed}")
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (rng.randint(1, 9), rng.randint(1, 9)))
    monkeypatch.setitem(paged_decoder.PACE, "cpu", (rng.choice([1, 3, 8]), seed > 0))
    engine = engine_for(family, rng.randint(1, 7))
    assert engine.paths.decoder is (RegroupingDecoder if engine.policy.layout.padded else PagedDecoder)
    prompts = grouped_prompts(rng)
    draws = draws_for(len(prompts), 24, seed)
    for prompt, own, sample in zip(prompts, draws, generate_all(engine, prompts, PARAMS, draws), strict=True):
        assert_sampled_from(stock(family), prompt, own, sample)
        assert min(sample.tokens[:-1], default=30) >= 30
        assert sample.stopped == (sample.tokens[-1] < 30)
        assert sample.stopped or len(sample.tokens) == 24


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_no_slot_is_idle_while_a_sequence_waits(engine_for, family, monkeypatch):
    engine = engine_for(family, 8)
    lengths = np.ceil(np.random.RandomState(0).lognormal(2, 1, 48)).astype(int)
    select = engine.paths.decoder.select
    steps = []
    ended = []
    with engine.scheduler(SamplingParams(lengths.max())) as scheduler:

        def noting(decoder, rows, count):
            steps.append((len(rows), len(scheduler.waiting) + len(scheduler.ready)))
            select(decoder, rows, count)

        monkeypatch.setattr(engine.paths.decoder, "select", noting)
        add(scheduler, [[number // 4, 7] for number in range(48)], lengths)
        while scheduler.busy:
            ended += scheduler.step()
    assert len(ended) == 48
    assert {rows for rows, waiting in steps if waiting} == {8}
    assert sum(rows for rows, _ in steps) == (lengths - 1).sum()


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_a_groups_prompt_is_fed_once_and_an_ended_row_no_more(engine_for, family):
    engine = engine_for(family)
    with feeding(engine) as fed:
        lengths = list(map(len, tokens_from(engine, [[5] * 40, [6] * 40] * 6)))
    assert len(set(lengths)) > 4
    assert sum(fed) == 80 + sum(lengths) - len(lengths)


def test_a_groups_prompt_is_stored_once_and_read_once(monkeypatch):
    engine = engine_of(toys.make_model(max_position_embeddings=1024), 64)
    attend = paged_attention._attend_to_blocks
    read = []

    def noting(q, k, *more):
        read.append(k[:, 0, :, 0].numel())
        return attend(q, k, *more)

    def stored_and_read(length):
        read.clear()
        with engine.scheduler(SamplingParams(3)) as scheduler:
            add(scheduler, [[3] * length] * 64, [3] * 64)
            scheduler.step()
            cache = scheduler.decoder.cache
            stored = sum(pool.capacity * pool.block_size for pool in (cache.own, cache.shared))
            return np.array([stored, sum(read) / len(cache.kinds)])

    monkeypatch.setattr(paged_attention, "_attend_to_blocks", noting)
    more = stored_and_read(512) - stored_and_read(16)
    assert 0 < min(more) <= max(more) <= 1.5 * 512


def places_in(scheduler):
    keys = scheduler.decoder.cache.own.layers[0][0]
    return len(keys) * keys.shape[2]


def test_the_cache_follows_the_tokens_that_are_held(engine_for, monkeypatch):
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (4, 4))
    prompts = [[number] * (40 if number == 5 else 3) for number in range(32)]
    sizes = []
    with engine_for(slots=32).scheduler(SamplingParams(200)) as scheduler:
        add(scheduler, prompts, [200] + [40] * 31)
        while scheduler.busy:
            held = sum(len(each.prompt) + len(each.tokens) + 4 for each in scheduler.running)
            scheduler.step()
            sizes.append(places_in(scheduler))
            assert not held or sizes[-1] <= 1.6 * held + 40
    assert sizes[-1] < max(sizes) / 4


def test_short_rows_take_little_cache(engine_for):
    with engine_for(slots=100).scheduler(SamplingParams(4)) as scheduler:
        add(scheduler, [[number] * 4 for number in range(100)], [4] * 100)
        scheduler.step()
        assert 100 * 5 <= places_in(scheduler) <= 1.5 * 100 * 8


@pytest.mark.parametrize(
    ("family", "failing"),
    [("llama", [0]), ("llama", [6]), ("llama", [4, 5, 12]), ("lfm2", [0]), ("lfm2", [4, 5, 12]), ("mamba", [6])],
)
def test_running_out_of_memory_loses_no_sampled_token(engine_for, family, failing, monkeypatch):
    engine = engine_for(family, 8)
    prompts = grouped_prompts(random.Random(0))
    expected = tokens_from(engine, prompts)
    sample_tokens = scheduling.sample_tokens
    drawn = []

    def counting(logits, *args, **options):
        drawn.append(len(logits))
        return sample_tokens(logits, *args, **options)

    monkeypatch.setattr(scheduling, "sample_tokens", counting)
    with feeding(engine, failing):
        assert tokens_from(engine, prompts) == expected
    assert sum(drawn) == sum(map(len, expected))
    assert engine.batch_size.value <= 8 >> len(failing)


@pytest.mark.parametrize("failing", range(1, 30, 4))
def test_running_out_of_memory_with_steps_in_flight_changes_no_sample(engine_for, failing, monkeypatch):
    engine = engine_for(slots=8)
    prompts = grouped_prompts(random.Random(failing))
    expected = tokens_from(engine, prompts)
    monkeypatch.setitem(paged_decoder.PACE, "cpu", paged_decoder.PACE["cuda"])
    with feeding(engine, [failing]) as fed:
        assert tokens_from(engine, prompts) == expected
    assert (engine.batch_size.value < 8) == (len(fed) > failing)


@pytest.mark.parametrize(
    ("family", "decoder"),
    [("mamba", StockDecoder), ("lfm2", StockDecoder), ("llama", UnfusedPagedDecoder), ("llama", Decoder)],
)
def test_slower_decoders_give_the_same_samples_and_survive_running_out_of_memory(engine_for, family, decoder):
    engine = engine_for(family)
    prompts = grouped_prompts(random.Random(0))
    expected = tokens_from(engine, prompts)
    engine.paths = engine.paths._replace(decoder=decoder)
    with feeding(engine, [3]):
        assert tokens_from(engine, prompts) == expected
    assert engine.batch_size.value == 2


def test_a_group_that_does_not_fit_comes_back_a_few_rows_at_a_time(engine_for, monkeypatch):
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (4, 4))
    engine = engine_for(slots=16)
    prompts = [[8, 9]] * 16
    expected = tokens_from(engine, prompts, SamplingParams(40))
    resize = paged_cache.BlockPool._resize

    def small_device(pool, capacity):
        if capacity > 60:
            raise torch.OutOfMemoryError
        resize(pool, capacity)

    monkeypatch.setattr(paged_cache.BlockPool, "_resize", small_device)
    assert tokens_from(engine, prompts, SamplingParams(40)) == expected
    assert 1 < engine.batch_size.value < 16


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_decode_speed_times_steps_of_all_rows_near_their_greatest_length(engine_for, family):
    engine = engine_for(family)
    with feeding(engine) as fed:
        speed = engine.decode_speed([5] * 10, 30, SamplingParams(100), clock=lambda: len(fed) / 4)
    assert fed == [10 * 102] + [30] * 8  # as many prompts as one prefill takes
    assert speed == 30 * 4
