"""What a first run on someone else's machine meets: a card that torch cannot use, and packages that disagree."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

from minirl import InputError
from minirl.models import selfcheck
from minirl.models.attention import Unsupported
from minirl.models.layers import Activations
from minirl.models.policy import Policy
from minirl.ops import tiles
from minirl.runtime import Runtime
from tests import toys


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Puts an `nvidia-smi` that answers so on the path, beside a torch that sees no card."""

    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    return install


@pytest.mark.parametrize(
    ("device", "answer", "built_for", "advice"),
    [
        ("auto", "NVIDIA A100-SXM4-80GB, 535.104.05, 8.0", "13.0", "pip install --force-reinstall torch .*/cu126"),
        ("cuda", "NVIDIA GeForce RTX 5090, 575.51, 12.0", "13.0", "/cu129"),
        ("auto", "NVIDIA GeForce RTX 4090, 581.29, 8.9", None, "/cu130"),
        ("cuda", "Tesla T4, 515.65.01, 7.5", "13.0", "Update the driver"),
        ("auto", "NVIDIA L4, 580.82.07, 8.9", "13.0", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_card_that_torch_cannot_use_stops_the_run_with_the_remedy(
    card, monkeypatch, device, answer, built_for, advice
):
    card(answer)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(
        InputError, match=f"cannot use this machine's {answer.partition(',')[0]} .*{advice}.*device=cpu"
    ):
        Runtime(device)
    assert Runtime("cpu").device.type == "cpu"


def test_a_card_that_torch_sees_and_has_no_code_for_stops_it_too(card, monkeypatch):
    card("Tesla V100-SXM2-16GB, 580.65.06, 7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_100", "compute_120"])
    with pytest.raises(InputError, match="cu126"):
        Runtime("auto")


def test_a_hidden_card_or_a_driver_without_one_is_no_error(card, monkeypatch):
    card("No devices were found")
    assert Runtime("auto").device.type != "cuda"
    card("NVIDIA L4, 535.104.05, 8.9")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Runtime("auto").device.type != "cuda"


@pytest.mark.slow
def test_lora_runs_beside_an_old_torchao(toy, tmp_path):
    (tmp_path / "torchao").mkdir()
    (tmp_path / "torchao/__init__.py").write_text("__version__ = '0.10.0'")
    (tmp_path / "torchao-0.10.0.dist-info").mkdir()
    (tmp_path / "torchao-0.10.0.dist-info/METADATA").write_text("Name: torchao\nVersion: 0.10.0\n")
    code = f"import minirl; minirl.run({toys.config(toy, 'sft', tmp_path / 'run')}, ['model.lora.rank=4'])"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_package_that_peft_refuses_is_named_with_the_remedy(load, toy, monkeypatch):
    def refuse(*args, **options):
        raise ImportError("Found an incompatible version of gptqmodel.")

    monkeypatch.setattr("peft.get_peft_model", refuse)
    with pytest.raises(InputError, match=r"incompatible version of gptqmodel.*pip install --upgrade peft"):
        load(toy / "model", rank=4)


def with_large_keys():
    """As in Qwen2.5, the keys' bias is so large that bf16 rounds away much of what tells keys apart."""
    model = toys.make_model("qwen2")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.view(2, 8)[:, 3::4] = 200
    return model.bfloat16()


def test_a_pass_in_float32_gives_a_float32_copys_results_and_keeps_no_copy():
    model, ids = with_large_keys(), torch.arange(12)[None]
    exact, before = with_large_keys().float(), dict(model.named_parameters())
    with selfcheck.in_float32(model):
        ours = model(ids).logits
        saved = ours.grad_fn.next_functions[0][0]._raw_saved_mat2.data
        ours.square().sum().backward()
    own = exact(ids).logits
    own.square().sum().backward()
    torch.testing.assert_close(ours, own)
    torch.testing.assert_close(model.lm_head.weight.grad, exact.lm_head.weight.grad.bfloat16())
    assert saved[0] is model.lm_head.weight
    assert all(weight is before[name] for name, weight in model.named_parameters())


def test_each_side_of_a_check_in_half_precision_is_judged_by_its_distance_from_float32():
    model, exact = with_large_keys(), torch.tensor([1.0, 0.0])
    own = torch.tensor([1.0, 0.1])
    selfcheck.expect_close(torch.tensor([1.0, -0.1]), own, model, "", exact=lambda: exact)
    for wrong in torch.tensor([1.0, -0.3]), torch.tensor([1.0, torch.nan]):
        with pytest.raises(Unsupported):
            selfcheck.expect_close(wrong, own, model, "", exact=lambda: exact)


@pytest.mark.slow
def test_compiled_layers_that_round_less_than_the_models_own_are_used(monkeypatch, capsys):
    """Inductor keeps float32 between the operations that it fuses. This backend keeps it throughout a graph."""

    def unrounded(graph, inputs):
        def run(*args):
            wide = [x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in args]
            return [x.to(y.dtype) if torch.is_tensor(x) else x for x, y in zip(graph(*wide), graph(*args), strict=True)]

        return run

    compile_, judged, expect_close = torch.compile, [], selfcheck.expect_close
    monkeypatch.setattr(torch, "compile", lambda f, options=None, **rest: compile_(f, backend=unrounded, **rest))
    policy = Policy(with_large_keys(), None, "toy", contextlib.nullcontext)
    monkeypatch.setattr(
        selfcheck, "expect_close", lambda *x, **options: judged.append(x) or expect_close(*x, **options)
    )
    tiles.compile_function.cache_clear()
    try:
        policy.wrap_layers(Activations(), compiled=True)
    finally:
        torch.compiler.reset()
        tiles.compile_function.cache_clear()
    assert policy.compiled, capsys.readouterr().err
    assert not selfcheck.is_close(*judged[0][:2], 0.06)  # held against each other, they would have failed
