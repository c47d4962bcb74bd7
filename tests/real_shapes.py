"""The shapes of published models, for measuring without their weights."""

import json
import math
from itertools import product
from pathlib import Path

import torch
import transformers

from tests.toy_tokenizers import make_tokenizer

FILE_BYTES = 4e9
_KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", (24, 896, 4864, 14, 2, 151936), {"tie_word_embeddings": True}),
    "Qwen2.5-1.5B": ("qwen2", (28, 1536, 8960, 12, 2, 151936), {"tie_word_embeddings": True}),
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8, 151936), {"tie_word_embeddings": True, "head_dim": 128}),
    "Qwen3-1.7B": ("qwen3", (28, 2048, 6144, 16, 8, 151936), {"tie_word_embeddings": True}),
    "Mistral-7B": ("mistral", (32, 4096, 14336, 32, 8, 32000), {"sliding_window": None}),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4, 152064), {}),
    "Llama-3.1-8B": ("llama", (32, 4096, 14336, 32, 8, 128256), {"max_position_embeddings": 131072}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 151936),
        {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        (24, 2880, 2880, 64, 8, 201088),
        {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "max_position_embeddings": 131072},
    ),
}


def shape_config(name, **changes):
    """The config of the shape that `name`, such as a hub name, mentions."""
    family, sizes, options = next(shape for key, shape in SHAPES.items() if key in name)
    options = dict(zip(_KEYS.split(), sizes, strict=True)) | {"max_position_embeddings": 32768} | options
    return transformers.AutoConfig.for_model(family, **options | changes)


def _published_tensors(model):
    """Each tensor's name, type and shape, with a mixture's experts as their makers ship them."""
    for key, weight in model.named_parameters():
        if weight.dim() < 3:
            yield key, "BF16", weight.shape
        elif model.config.model_type == "gpt_oss":  # in MXFP4
            experts, inputs, outputs = weight.shape
            yield f"{key}_blocks", "U8", (experts, outputs, inputs // 32, 16)
            yield f"{key}_scales", "U8", (experts, outputs, inputs // 32)
        else:  # a matrix at a time
            stem, _, stack = key.rpartition(".")
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for expert, part in product(range(len(weight)), parts):
                yield f"{stem}.{expert}.{part}.weight", "BF16", (weight.shape[1] // len(parts), weight.shape[2])


def save_zeros(folder, name, kind="AutoModelForCausalLM", **changes):
    """A checkpoint whose weights are holes in sparse files, so that 60 GB take no time and no disk."""
    tokenizer, folder = make_tokenizer(), Path(folder)
    config = shape_config(name, eos_token_id=tokenizer.eos_token_id, bos_token_id=None, **changes)
    with torch.device("meta"):
        model = getattr(transformers, kind).from_config(config)
    config.architectures = [type(model).__name__]
    if config.model_type == "gpt_oss":
        config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    files, end = [{}], 0
    for key, dtype, shape in _published_tensors(model):
        if end > FILE_BYTES:
            files, end = [*files, {}], 0
        start, end = end, end + math.prod(shape) * (2 if dtype == "BF16" else 1)
        files[-1][key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    index = {}
    for number, entries in enumerate(files):
        index |= dict.fromkeys(entries, f"model-{number}.safetensors")
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with (folder / f"model-{number}.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + max(entry["data_offsets"][1] for entry in entries.values()))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder
