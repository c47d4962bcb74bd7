"""Sampling on CUDA gives the CPU's samples, through graphs, kernels and each of their fallbacks."""

import asyncio
import contextlib
import gc
import weakref
from functools import partial

import pytest
import torch

import minirl
from minirl import calls
from minirl.data.batch import Batch, Example
from minirl.engine import graphs, paged_attention, paged_cache, weights
from minirl.engine.generator import Paths
from minirl.engine.paged_decoder import PagedDecoder, TritonDecoder
from minirl.engine.sampling import SamplingParams
from minirl.models.attention import Unsupported
from tests import toys
from tests.cuda.selection import cases
from tests.engine import reference

PROMPTS = [example.prompt for example in toys.random_batch(3, [1] * 12).examples]
OPTIONS = {"max_new_tokens": 40, "stop_token_ids": range(20)}
SETTINGS = [{}, {"temperature": 0.5}, {"top_k": 1}, {"top_k": 9, "top_p": 0.7}, {"noise_seed": 0}]


def assert_same_samples(generation, expected):
    assert generation.completions() == expected.completions()
    torch.testing.assert_close(generation.logprobs.cpu(), expected.logprobs, rtol=0, atol=1e-4)


def engine_of(model, slots, autocast=contextlib.nullcontext, **options):
    return reference.engine_of(model, slots, autocast, online=True, **options)


@pytest.fixture
def captures(monkeypatch):
    """The number of rows of each graph that is captured."""
    capture = graphs.Graphs._capture
    rows = []

    def noting(self, step):
        rows.append(len(step.args[-1]))
        return capture(self, step)

    monkeypatch.setattr(graphs.Graphs, "_capture", noting)
    return rows


@pytest.mark.parametrize("family", cases(["gemma3_text", "llama", "gemma2", "gpt2"], in_ci=["gemma3_text"]))
@pytest.mark.parametrize("decoder", [TritonDecoder, PagedDecoder])
def test_replays_give_the_cpus_samples_as_rows_end_and_the_cache_moves(family, decoder, monkeypatch, captures, request):
    if decoder is TritonDecoder:
        request.getfixturevalue("flash")
    monkeypatch.setattr(paged_cache, "BLOCK_SIZES", (16, 16) if decoder is TritonDecoder else (4, 4))
    monkeypatch.setattr(paged_attention, "SHORTEST_SPAN", 16)
    monkeypatch.setattr(graphs, "FEWEST_ROWS", 1)
    prompts = PROMPTS + PROMPTS[:2] * 2
    options = OPTIONS | {"stop_token_ids": range(10)}  # the cache grows first
    engine = engine_of(toys.make_model(family).cuda(), 16, paths=Paths(decoder, graphed=True))
    generation = reference.generation(engine, prompts, SamplingParams(**options))
    assert engine.paths.graphed
    if decoder is TritonDecoder:
        assert captures == [16, 8, 4, 2, 1]
    else:
        assert captures.count(16) > 1 and captures[-1] < 16
    assert_same_samples(generation, minirl.generate(toys.make_model(family), prompts, **options))


@pytest.mark.usefixtures("flash", "interpreted")
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_model_with_windows_and_a_cap_or_sinks_samples_by_the_kernels_own_code(family, monkeypatch):
    monkeypatch.setattr(graphs, "FEWEST_ROWS", 4)
    prompts = [[5] * 15, [5] * 15, [6] * 10]
    engine = engine_of(toys.make_model(family).cuda(), 4, paths=Paths(TritonDecoder, graphed=True))
    generation = reference.generation(engine, prompts, SamplingParams(6))
    assert_same_samples(generation, minirl.generate(toys.make_model(family), prompts, max_new_tokens=6))


@pytest.mark.usefixtures("flash")
def test_one_graph_serves_every_rollout_and_every_setting_and_holds_no_cache(captures):
    engine = engine_of(toys.make_model().cuda(), 4)
    on_cpu = engine_of(toys.make_model(), 4)
    prompts = [example.prompt for example in toys.random_batch(4, [1] * 10).examples]
    held = set()
    captures.clear()
    for seed, options in enumerate([*SETTINGS, {}]):
        params = SamplingParams(**OPTIONS, **options)
        expected = reference.generation(on_cpu, prompts, params, seed)
        assert_same_samples(reference.generation(engine, prompts, params, seed), expected)
        with engine.scheduler(SamplingParams(1)) as scheduler:
            scheduler.decoder.start([[1]], [1])
            keys = weakref.ref(scheduler.decoder.cache.own.layers[0][0])
        assert keys() is None
        gc.collect()
        held.add(torch.cuda.memory_allocated())
    assert captures == [16]
    assert len(held) == 1


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize("decoder", [TritonDecoder, PagedDecoder])
def test_turns_with_other_settings_in_one_session_replay_no_stale_graph(decoder):
    async def episode(engine, prompt, draws):
        context = prompt
        sample = None
        for options in [*SETTINGS, {"return_logits": True}]:
            params = SamplingParams(4, stop_token_ids=range(60), **options)
            sample = await engine.generate(context, params, draws, sample, keep=True)
            context = [*context, *sample.tokens, 7]
        assert len(sample.logits) == len(sample.tokens)
        return context

    def play(engine):
        async def together():
            draws = reference.draws_for(3, 4)
            return await asyncio.gather(*map(partial(episode, engine), PROMPTS, draws))

        with engine.session():
            return calls.run(together())

    engine = engine_of(toys.make_model().cuda(), 4, paths=Paths(decoder, graphed=True))
    assert play(engine) == play(engine_of(toys.make_model(), 4))
    assert engine.paths.graphed


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        pytest.param("grpo", ["optimizer.lr=1e-2"], marks=pytest.mark.release),
        ("grpo", ["model.lora.rank=4"]),
        ("ppo", ["optimizer.lr=1e-2"]),
        ("ppo", ["model.precision=bf16"]),
    ],
)
def test_a_run_captures_once_and_samples_from_the_newest_weights(assemble, captures, recipe, overrides):
    trainer = assemble(recipe, "device=cuda", *overrides)
    captures.clear()
    assert max(trainer.step()["sampler_gap"] for _ in range(3)) < 0.05
    assert captures == [16]


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize("where", ["rollout", "update"])
def test_what_graphs_keep_is_given_up_before_a_run_fails_for_memory(assemble, monkeypatch, capsys, where):
    expected, trainer = (assemble("grpo", "device=cuda", "train.micro_batch_tokens=1") for _ in range(2))
    engine = trainer.setup.engines[trainer.learner.policy]

    def short_of_memory(function, *args, **options):
        if engine.weights.kept_head is not None:
            raise torch.OutOfMemoryError
        return function(*args, **options)

    reward = expected.step()["reward"]
    if where == "rollout":
        monkeypatch.setattr(weights, "replaced", partial(short_of_memory, weights.replaced))
    else:
        monkeypatch.setattr(trainer.learner, "_backward", partial(short_of_memory, trainer.learner._backward))
    assert trainer.step()["reward"] == reward
    assert "CUDA graphs are no longer kept" in capsys.readouterr().err


@pytest.mark.usefixtures("flash")
def test_weights_that_have_moved_are_captured_again_and_other_graphs_do_no_harm(captures):
    model = toys.make_model().cuda()
    engine = engine_of(model, 12)
    expected = minirl.generate(toys.make_model(), PROMPTS, **OPTIONS)
    for change, count in (None, 1), ("another model samples", 0), ("a weight moves", 1):
        if change == "another model samples":  # as a judge in a reward function would
            minirl.generate(toys.make_model(seed=1).cuda(), PROMPTS, max_new_tokens=2)
            gc.collect()
        if change == "a weight moves":
            model.lm_head.weight.data = model.lm_head.weight.data.clone()
        captures.clear()
        assert_same_samples(reference.generation(engine, PROMPTS, SamplingParams(**OPTIONS)), expected)
        assert len(captures) == count


@pytest.mark.usefixtures("flash")
def test_a_graph_reads_no_copy_that_autocast_has_cached(monkeypatch):
    monkeypatch.setattr("minirl.engine.generator.find_casts", lambda policy: {})  # as for other kinds of layer
    engine = engine_of(toys.make_model().cuda(), 12, lambda: torch.autocast("cuda", torch.float16))
    first, second = (reference.generation(engine, PROMPTS, SamplingParams(4)) for _ in range(2))
    assert first.completions() == second.completions()


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize("fault", ["a later span is lost", "top-p is ignored", "no C compiler"])
def test_a_wrong_kernel_gives_way_to_torchs_attention(fault, monkeypatch, capsys):
    from minirl.ops.cuda import token_draw

    cut = paged_attention.SpanAttention._cut
    draw = token_draw.draw

    def first_spans(*args):
        return [span._replace(stop=span.start + 1) if span.start >= 256 else span for span in cut(*args)]

    def without_top_p(logits, uniform, settings, noise):
        return draw(logits, uniform, torch.cat([settings[:2], settings[:1] * 0 + 1, settings[3:]]), noise)

    def broken(*args):
        raise RuntimeError("Failed to find C compiler")

    if fault == "a later span is lost":
        monkeypatch.setattr(paged_attention.SpanAttention, "_cut", first_spans)
    else:
        monkeypatch.setattr(token_draw, "draw", broken if fault == "no C compiler" else without_top_p)
    engine = engine_of(toys.make_model(max_position_embeddings=512).cuda(), 12)
    generation = reference.generation(engine, PROMPTS, SamplingParams(**OPTIONS))
    assert engine.paths.decoder is PagedDecoder
    assert capsys.readouterr().err.count("using torch's attention to sample, because it") == 1
    assert_same_samples(generation, minirl.generate(toys.make_model(), PROMPTS, **OPTIONS))


def test_a_step_that_waits_for_the_device_falls_back_with_one_line(capsys):
    def model():
        return toys.make_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})

    generation = minirl.generate(model().cuda(), PROMPTS, **OPTIONS)
    assert capsys.readouterr().err.count("using no CUDA graph, because it has a decode step that cannot be") == 1
    assert_same_samples(generation, minirl.generate(model(), PROMPTS, **OPTIONS))


def test_a_capture_that_fails_after_the_self_check_loses_nothing(monkeypatch, capsys):
    engine = engine_of(toys.make_model().cuda(), 4)
    assert engine.paths.graphed

    def fail(graphs, step):
        raise Unsupported("is planted")

    monkeypatch.setattr(graphs.Graphs, "_capture", fail)
    generation = reference.generation(engine, PROMPTS, SamplingParams(**OPTIONS))
    assert capsys.readouterr().err.count("using no CUDA graph, because it is planted") == 1
    assert not engine.paths.graphed
    assert_same_samples(generation, minirl.generate(toys.make_model(), PROMPTS, **OPTIONS))


def test_no_graph_outlives_a_call_of_generate_or_is_collected_during_a_capture(monkeypatch):
    capture = graphs.Graphs._capture
    replays = []
    collecting = []

    def watched(self, step):
        step.func.__self__.cycle = step  # as the compiler leaves the decoder
        graph, outputs = capture(self, lambda: collecting.append(gc.isenabled()) or step())
        replays.append(weakref.ref(graph))
        return graph, outputs

    monkeypatch.setattr(graphs.Graphs, "_capture", watched)
    minirl.generate(toys.make_model().cuda(), PROMPTS, max_new_tokens=3)
    assert [replay() for replay in replays] == [None] * max(len(replays), 2)
    assert (collecting, gc.isenabled()) == ([True, True, False] * len(replays), True)


def test_a_default_device_changes_no_sample():
    model = toys.make_model().cuda()
    expected = minirl.generate(model, PROMPTS, max_new_tokens=3).completions()
    with torch.device("cuda"):
        assert minirl.generate(model, PROMPTS, max_new_tokens=3).completions() == expected


def test_each_rollout_reads_the_weights_as_they_are_now():
    model = toys.make_model(tie_word_embeddings=True).cuda()
    engine = engine_of(model, 12, lambda: torch.autocast("cuda", torch.float16))
    for _ in range(2):
        generation = reference.generation(engine, PROMPTS, SamplingParams(8))
        batch = Batch([Example(p, [c]) for p, c in zip(PROMPTS, generation.completions(), strict=True)], "cuda")
        with torch.no_grad():
            torch.testing.assert_close(generation.logprobs, engine.policy.logprobs(batch), rtol=0, atol=0.03)
            for weight in model.parameters():
                weight.mul_(0.8)


def test_generate_leaves_a_callers_model_as_it_was(monkeypatch):
    model = toys.make_model().cuda().train()
    before = {name: (weight.data_ptr(), weight.dtype) for name, weight in model.named_parameters()}
    fields = [set(vars(module)) for module in model.modules()]
    # With hub kernels on, transformers fetches and installs others whenever the mode changes.
    monkeypatch.setattr(type(model), "train", lambda self, mode=True: pytest.fail("the mode was set through train()"))
    with torch.autocast("cuda", torch.float16):
        minirl.generate(model, PROMPTS, max_new_tokens=4)
    assert {name: (weight.data_ptr(), weight.dtype) for name, weight in model.named_parameters()} == before
    assert [set(vars(module)) for module in model.modules()] == fields
    assert all(module.training for module in model.modules())
    assert model.config._attn_implementation == "sdpa"
