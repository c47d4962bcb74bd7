"""Compiled code gives the uncompiled results or is not used, and is compiled once."""

import contextlib
import shutil

import pytest
import torch

import minirl
from minirl.engine.generator import Engine
from minirl.engine.paged_decoder import PagedDecoder
from minirl.models.layers import Activations
from minirl.models.policy import Policy
from minirl.ops import tiles
from tests import toys
from tests.toys import assert_same_curve, assert_same_run


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    def forget():
        torch.compiler.reset()
        tiles.compile_function.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def use_backend(monkeypatch):
    """Puts `backend(graph, inputs)` in Inductor's place, since generating C++ takes a minute."""
    compile_ = torch.compile

    def use(backend):
        monkeypatch.setattr(torch, "compile", lambda f, options=None, **rest: compile_(f, backend=backend, **rest))

    return use


@pytest.fixture
def counts(after_each_step):
    """How many graphs had been compiled by the end of each step."""
    counts = []
    after_each_step(lambda: counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    return counts


@pytest.fixture(scope="module")
def uncompiled_dpo(toy, tmp_path_factory):
    with toys.without_report():
        return minirl.run(toys.config(toy, "dpo", tmp_path_factory.mktemp("uncompiled") / "run"))


@pytest.mark.parametrize(("recipe", "checkpointed"), [("grpo", False), ("sft", True)])
@pytest.mark.slow
def test_compiling_changes_nothing_and_new_lengths_compile_nothing(train, counts, use_backend, recipe, checkpointed):
    graphs = []
    use_backend(lambda graph, inputs: graphs.append(graph) or torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
    common = "train.steps=6", f"model.activation_checkpointing={checkpointed}", "train.micro_batch_tokens=70"
    compiled = train(recipe, *common, "model.compile=true")
    assert counts[0] == counts[-1]
    assert all(any(name in graph.code for graph in graphs) for name in ("silu", "amax"))  # a layer, the head
    assert_same_curve(compiled, train(recipe, *common, out="plain"))
    train(recipe, *common, "model.compile=true", "train.steps=3", out="resumed")
    assert_same_run(train(recipe, *common, "model.compile=true", out="resumed"), compiled)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler on a CPU")
def test_inductors_own_code_gives_the_curve_and_breaks_only_at_attention(train, counts, monkeypatch):
    engines = []
    start_engine = Engine.__init__

    def recorded(engine, *args, **options):
        start_engine(engine, *args, **options)
        engines.append(engine)

    monkeypatch.setattr(Engine, "__init__", recorded)
    breaks = torch._dynamo.utils.counters["graph_break"]
    breaks.clear()
    common = "train.steps=4", "model.activation_checkpointing=true", "train.micro_batch_tokens=70", "model.lora.rank=4"
    compiled = train("grpo", *common, "model.compile=true")
    engine = engines[0]
    assert engine.policy.paths() == ["packed rows", "layers compiled in parts", "a tiled head"]
    assert (engine.paths.decoder, engine.paths.compiled) == (PagedDecoder, True)
    assert all("forward" in vars(layer.mlp) for layer in engine.policy.model.model.layers)  # the faster one
    assert counts[0] == counts[-1]
    assert breaks
    assert all("torch.compiler.disable" in reason and "attend" in reason for reason in breaks)
    assert_same_curve(compiled, train("grpo", *common, out="plain"))


def planted(change):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.nn.functional.silu:
                node.target, node.kwargs = change, {}
        graph.recompile()
        return graph

    return backend


def wrong_values(x):
    return x.relu()


def wrong_gradients(x):
    return x * x.sigmoid().detach()


def broken(x):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(wrong_values, "gives other hidden states"), (wrong_gradients, "gives other gradients"), (broken, "fails on")],
)
@pytest.mark.slow
def test_wrongly_compiled_layers_are_not_used(train, use_backend, uncompiled_dpo, capsys, fault, reason):
    use_backend(planted(fault))
    run = train("dpo", "model.compile=true")
    assert f"using uncompiled layers, because it {reason}" in capsys.readouterr().err
    assert_same_run(run, uncompiled_dpo)


@pytest.mark.slow
def test_layers_that_are_wrong_only_in_a_decode_step_still_train(use_backend, capsys):
    def wrong_for_two_tokens(x):
        return x.relu() if x.shape[1] == 2 else torch.nn.functional.silu(x)

    use_backend(planted(wrong_for_two_tokens))
    policy = Policy(toys.make_model(), None, "toy", contextlib.nullcontext)
    policy.wrap_layers(Activations(), compiled=True)
    engine = toys.engine(policy, 1, online=True)
    assert engine.paths.decoder is PagedDecoder
    assert (policy.compiled, engine.paths.compiled) == ("in parts", False)
    assert "using uncompiled layers to sample" in capsys.readouterr().err
