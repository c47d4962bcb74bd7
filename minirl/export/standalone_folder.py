"""A run's model as a folder that needs neither minirl nor peft, and that converters to other formats can read."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from minirl.core import console
from minirl.core.errors import InputError
from minirl.models import build
from minirl.models.pretrained import ModelSource

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FROM_THE_BASE = "tokenizer.model", "LICENSE", "LICENSE.txt", "NOTICE"  # which transformers does not save again


def write(source: ModelSource, start: ModelSource, record: dict[str, Any], folder: Path, dtype: str | None) -> None:
    """`source` is the trained model, and `start` the one that its run began with."""
    if source.base is None:
        shutil.copytree(source.name, folder, dirs_exist_ok=True)
    else:
        build.merge(source, folder)
        if start.fingerprint() != record["identity"]["model.name"]:
            raise InputError(f"{start.name} has changed since the adapters were trained on it")
        if card := source.file("README.md"):
            shutil.copyfile(card, folder / card.name)
    if dtype:
        _cast(folder, dtype)
    _edit(folder / "config.json", _older_keys)
    if template := (tokenizer := source.tokenizer()).chat_template:
        named = [{"name": k, "template": v} for k, v in template.items()] if isinstance(template, dict) else template
        _edit(folder / "tokenizer_config.json", lambda keys: keys.update(chat_template=named))
    try:
        _copy_companions(start, folder)
    except InputError as error:
        console.warn(f"the export has no tokenizer.model or licence file of the base, if there are such. {error}")
    if (folder / "tokenizer.model").exists():  # it lacks the tokens that were added since it was made
        (folder / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab(), indent=2))


def _edit(path: Path, change: Any) -> None:
    change(keys := json.loads(path.read_bytes()))
    path.write_text(json.dumps(keys, indent=2) + "\n")


def _older_keys(config: dict[str, Any]) -> None:
    """transformers 5 renamed them. A reader that misses `rope_theta` takes its own default, and says nothing."""
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = config["rope_parameters"]
    for inner in config.values():
        if isinstance(inner, dict) and "model_type" in inner:
            _older_keys(inner)


def _copy_companions(start: ModelSource, folder: Path) -> None:
    for source in filter(None, (start, start.base)):
        for name in _FROM_THE_BASE:
            if not (folder / name).exists() and (path := source.file(name)):
                shutil.copyfile(path, folder / name)


def _cast(folder: Path, name: str) -> None:
    """A file at a time."""
    dtype, size = DTYPES[name], 0
    if "quantization_config" in json.loads((folder / "config.json").read_bytes()):
        raise InputError("--dtype cannot apply to this model, whose weights are quantised")
    for path in sorted(folder.glob("model*.safetensors")):
        tensors = {}
        for key, tensor in load_file(path).items():
            tensors[key] = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            if (tensors[key].isinf() & tensor.isfinite()).any():
                raise InputError(f"--dtype {name}: {key} has values that are too large for it. Use bf16")
        save_file(tensors, path, {"format": "pt"})
        size += sum(tensor.nbytes for tensor in tensors.values())
    for index in folder.glob("model*.safetensors.index.json"):
        _edit(index, lambda keys: keys.setdefault("metadata", {}).update(total_size=size))

    def declare(config: dict[str, Any]) -> None:
        config["dtype"] = str(dtype).removeprefix("torch.")
        for inner in config.values():
            if isinstance(inner, dict) and "dtype" in inner:
                declare(inner)

    _edit(folder / "config.json", declare)
