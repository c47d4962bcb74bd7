import contextlib
import gc
import weakref

import pytest
import torch

import minirl
from minirl.core.batch import Batch
from minirl.core.example import Example
from minirl.models import kv_cache, paged_decoder
from minirl.models.graphs import CaptureFailed
from minirl.models.policy import Policy
from minirl.sampling.drawing import SamplingParams, uniforms
from tests import toys

PROMPTS = [example.prompt for example in toys.random_batch(3, [1] * 12).examples]
OPTIONS = {"max_new_tokens": 40, "stop_token_ids": range(20)}


def assert_same_samples(generation, expected):
    assert generation.completions() == expected.completions()
    torch.testing.assert_close(generation.logprobs.cpu(), expected.logprobs, rtol=0, atol=1e-4)


@pytest.fixture
def captures(monkeypatch):
    """The rows of each graph."""
    rows, capture = [], paged_decoder.capture
    monkeypatch.setattr(paged_decoder, "capture", lambda f, device: rows.append(len(f().logits)) or capture(f, device))
    return rows


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2", "gpt2"])
def test_replays_give_the_cpus_samples_as_rows_end_and_the_cache_fills(family, monkeypatch, capsys, captures):
    monkeypatch.setattr(kv_cache, "_DEVICE_BLOCK_SIZES", (4, 4))
    monkeypatch.setattr(paged_decoder, "GRAPH_ROWS", 1)
    prompts, options = PROMPTS + PROMPTS[:2] * 2, OPTIONS | {"stop_token_ids": range(10)}  # the cache grows first
    generation = minirl.generate(toys.make_model(family).cuda(), prompts, **options)
    assert "no CUDA graph" not in capsys.readouterr().err
    assert max(captures) == 16 > captures[-1]
    assert captures.count(16) > 1
    assert_same_samples(generation, minirl.generate(toys.make_model(family), prompts, **options))


def test_rows_come_and_go_within_one_graph(captures):
    engine = toys.engine(Policy(toys.make_model().cuda(), None, "toy", contextlib.nullcontext), 4)
    prompts = [example.prompt for example in toys.random_batch(4, [1] * 40).examples]
    captures.clear()
    generation = engine.generate(prompts, uniforms(40, 40, 0), SamplingParams(**OPTIONS))
    assert len(captures) == 1
    assert_same_samples(generation, minirl.generate(toys.make_model(), prompts, **OPTIONS))


def test_a_step_that_waits_for_the_device_falls_back_with_one_line(capsys):
    def model():
        return toys.make_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})

    generation = minirl.generate(model().cuda(), PROMPTS, **OPTIONS)
    assert capsys.readouterr().err.count("using no CUDA graph, because it has a decode step that cannot be") == 1
    assert_same_samples(generation, minirl.generate(model(), PROMPTS, **OPTIONS))


def test_a_capture_that_fails_after_the_self_check_loses_nothing(monkeypatch, capsys):
    engine = toys.engine(Policy(toys.make_model().cuda(), None, "toy", contextlib.nullcontext), 4)
    assert engine.decoder is paged_decoder.GraphDecoder

    def fail(step, device):
        raise CaptureFailed("is planted")

    monkeypatch.setattr(paged_decoder, "capture", fail)
    generation = engine.generate(PROMPTS, uniforms(12, 40, 0), SamplingParams(**OPTIONS))
    assert capsys.readouterr().err.count("using no CUDA graph, because it is planted") == 1
    assert_same_samples(generation, minirl.generate(toys.make_model(), PROMPTS, **OPTIONS))


def test_no_graph_outlives_its_rollout_or_is_collected_during_a_capture(monkeypatch):
    replays, collecting, capture = [], [], paged_decoder.capture

    def watched(step, device):
        step.func.__self__.cycle = step  # as the compiler leaves the decoder
        replay = capture(lambda: collecting.append(gc.isenabled()) or step(), device)
        replays.append(weakref.ref(replay))
        return replay

    monkeypatch.setattr(paged_decoder, "capture", watched)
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
    policy = Policy(model, None, "toy", lambda: torch.autocast("cuda", torch.float16))
    engine = toys.engine(policy, 12)
    for _ in range(2):
        generation = engine.generate(PROMPTS, uniforms(12, 8, 0), SamplingParams(8))
        batch = Batch([Example(p, [c]) for p, c in zip(PROMPTS, generation.completions(), strict=True)], "cuda")
        with torch.no_grad():
            torch.testing.assert_close(generation.logprobs, policy.logprobs(batch), rtol=0, atol=0.03)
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
