"""The shapes of published models, for measuring without their weights."""

import json
from pathlib import Path

import torch
import transformers

from tests.toy_tokenizers import make_tokenizer

_KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", (24, 896, 4864, 14, 2, 151936), {"tie_word_embeddings": True}),
    "Qwen2.5-1.5B": ("qwen2", (28, 1536, 8960, 12, 2, 151936), {"tie_word_embeddings": True}),
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8, 151936), {"tie_word_embeddings": True, "head_dim": 128}),
    "Qwen3-1.7B": ("qwen3", (28, 2048, 6144, 16, 8, 151936), {"tie_word_embeddings": True}),
    "Mistral-7B": ("mistral", (32, 4096, 14336, 32, 8, 32000), {"sliding_window": None}),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4, 152064), {}),
    "Llama-3.1-8B": ("llama", (32, 4096, 14336, 32, 8, 128256), {}),
}


def shape_config(name, **changes):
    """The config of the shape that `name`, such as a hub name, mentions."""
    family, sizes, options = next(shape for key, shape in SHAPES.items() if key in name)
    options = dict(zip(_KEYS.split(), sizes, strict=True)) | {"max_position_embeddings": 32768} | options
    return transformers.AutoConfig.for_model(family, **options | changes)


def save_zeros(folder, name, kind="AutoModelForCausalLM", **changes):
    """A checkpoint in bf16 whose weights are a hole in a sparse file, so that 16 GB take no time and no disk."""
    tokenizer, folder = make_tokenizer(), Path(folder)
    config = shape_config(name, eos_token_id=tokenizer.eos_token_id, bos_token_id=None, **changes)
    with torch.device("meta"):
        model = getattr(transformers, kind).from_config(config)
    config.architectures, entries, end = [type(model).__name__], {}, 0
    for key, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        entries[key] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return folder
