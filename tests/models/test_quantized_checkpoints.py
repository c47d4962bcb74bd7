"""Checkpoints that were saved in few bits."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from minirl import InputError
from minirl.cli import main
from minirl.models.quantization import import_bitsandbytes
from tests import toys

CAUSAL = transformers.AutoModelForCausalLM
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # the sizes of MXFP4's numbers, whose top bit is the sign


def declare(folder, **quantization):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))


@pytest.fixture(params=["load_in_4bit", "load_in_8bit"])
def quantized(request, tmp_path):
    if import_bitsandbytes() is None:
        pytest.skip("needs bitsandbytes")
    folder = toys.save_model(tmp_path / "plain", hidden_size=64, intermediate_size=64)
    config = transformers.BitsAndBytesConfig(**{request.param: True})
    CAUSAL.from_pretrained(folder, quantization_config=config, device_map="cpu").save_pretrained(tmp_path / "few")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "few")
    return tmp_path / "few"


def test_bitsandbytes_is_dequantised_for_a_merge_and_four_bits_need_lora(quantized, train, toy, tmp_path, capsys):
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(toys.config(toy, "sft", tmp_path / "run")))
    packed = CAUSAL.from_pretrained(quantized, device_map="cpu").model.layers[1].mlp.up_proj.weight
    for command in ("check", "run") if hasattr(packed, "quant_state") else ():
        assert main([command, str(tmp_path / "sft.yaml"), f"model.name={quantized}"]) == 2
        assert "Set model.lora.rank" in capsys.readouterr().err
    settings = f"model.name={quantized}", "model.lora.rank=2", "optimizer.lr=0.02"
    run = train("sft", *settings).output_dir
    assert main(["generate", str(run), "Hello", "--max-new-tokens", "2"]) == 0
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()

    plain, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "out"))
    adapter = load_file(run / "policy/adapter_model.safetensors")
    assert plain.keys() == merged.keys()
    layer = "model.layers.1.mlp.up_proj"
    a, b = (adapter[f"base_model.model.{layer}.lora_{side}.weight"] for side in "AB")
    if hasattr(packed, "quant_state"):
        base = import_bitsandbytes().functional.dequantize_4bit(packed.data, packed.quant_state)
    else:
        base = packed.data * packed.SCB[:, None] / 127
    torch.testing.assert_close(merged[f"{layer}.weight"], base + 2 * b @ a, rtol=0, atol=1e-5)

    reward = train("reward", *settings, out="reward").output_dir / "reward"
    assert load_file(reward / "model.safetensors")[f"{layer}.weight"].shape == (64, 64)


def as_fp8(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = 2.0 ** torch.randint(-9, -6, [size // 16 for size in weights[name].shape])
        whole = scale.repeat_interleave(16, 0).repeat_interleave(16, 1)
        small = (weights[name] / whole).clamp(-448, 448).to(torch.float8_e4m3fn)
        yield name, small.float() * whole, {name: small, f"{name}_scale_inv": scale}


def as_mxfp4(weights):
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights[name].shape
        codes = torch.randint(0, 16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(121, 124, codes.shape[:3])
        values = E2M1[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** (scales[..., None] - 127)
        saved = {f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{name}_scales": scales.byte()}
        yield name, values.flatten(2).mT.contiguous(), saved


def plain_and_quantised(tmp_path, family, convert, config):
    """Two checkpoints of the same numbers."""
    plain = toys.save_model(tmp_path / "plain", family, intermediate_size=64)
    few = shutil.copytree(plain, tmp_path / "few")
    weights = {name: x.clone() for name, x in load_file(plain / "model.safetensors").items()}
    packed = dict(weights)
    for name, values, saved in list(convert(weights)):
        weights[name] = values
        del packed[name]
        packed |= saved
    for folder, state in (plain, weights), (few, packed):
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    declare(few, **config)
    return plain, few


FP8 = "llama", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}
MXFP4 = "gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}


@pytest.mark.parametrize(
    ("family", "convert", "config", "rank"),
    [
        pytest.param(*FP8, 0, id="fp8-full", marks=pytest.mark.release),
        pytest.param(*FP8, 2, id="fp8-lora"),
        pytest.param(*MXFP4, 0, id="mxfp4-full"),
        pytest.param(*MXFP4, 2, id="mxfp4-lora", marks=pytest.mark.release),
    ],
)
@pytest.mark.slow
def test_fp8_and_mxfp4_train_as_the_numbers_that_they_stand_for(family, convert, config, rank, train, tmp_path):
    plain, few = plain_and_quantised(tmp_path, family, convert, config)
    exports = []
    for folder in plain, few:
        for steps in 1, 2:
            settings = f"model.name={folder}", f"model.lora.rank={rank}", f"train.steps={steps}"
            run = train("sft", *settings, out=f"{folder.name}-run")
        assert main(["export", str(run.output_dir), f"{folder}-out"]) == 0
        exports.append(load_file(f"{folder}-out/model.safetensors"))
    torch.testing.assert_close(*exports)
    assert "quantization_config" not in (tmp_path / "few-out/config.json").read_text()


def test_under_nf4_the_experts_of_mxfp4_stay_packed_and_lose_nothing(load, tmp_path, capsys):
    plain, few = plain_and_quantised(tmp_path, *MXFP4)
    ours = load(few, rank=2, quantize="nf4").model.model.layers[1].mlp.experts
    assert "dequantised" not in capsys.readouterr().err
    assert ours.get_base_layer().gate_up_proj.dtype == torch.uint8
    own = load(plain).model.model.layers[1].mlp.experts
    routed = torch.randn(9, 32), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    torch.testing.assert_close(ours(*routed), type(own).forward.__wrapped__(own, *routed))


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_other_kinds_are_refused_by_name(method, train, toy, tmp_path):
    declare(shutil.copytree(toy / "model", tmp_path / "few"), quant_method=method, bits=4)
    with pytest.raises(InputError, match=f"quantised with {method}, which minirl cannot train"):
        train("sft", f"model.name={tmp_path}/few", "model.lora.rank=2")
