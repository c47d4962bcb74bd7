"""A run's model as a folder that needs neither minirl nor peft, and that converters to other formats can read."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from minirl import console, files
from minirl.errors import InputError
from minirl.export import base_files
from minirl.export.base_files import edit
from minirl.models import load
from minirl.models.source import ModelSource

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def write(
    source: ModelSource, start: ModelSource | None, options: dict[str, Any], folder: Path, dtype: str | None
) -> None:
    """`source` is the trained model, `start` the one that its run began with, and `options` its chat template's."""
    if source.base is None:
        files.copy_folder(source.folder, folder)
    else:
        load.merge(source, folder)
        if card := source.file("README.md"):
            shutil.copyfile(card, folder / card.name)
    export = ModelSource(str(folder), "DEST", source.trust_remote_code)
    if dtype:
        _cast(export, dtype)
    try:
        if start is not None:
            base_files.carry_over(start, export)
    except InputError as error:
        console.warn(f"the export lacks some of its base's files, such as its licence. {error}")
    base_files.add_older_keys(folder)
    if template := source.tokenizer().chat_template:
        _write_template(template, options, folder)


def _write_template(template: str | dict[str, str], options: dict[str, Any], folder: Path) -> None:
    """The options that the model was trained with become the template's defaults, so that every server applies them."""
    defaults = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {_jinja(value)} %}}{{% endif %}}"
        for name, value in options.items()
        if name.isidentifier() and name in str(template)
    )

    def with_defaults(text: str) -> str:
        return defaults + "\n" * bool(defaults) + text  # a template's reader drops the line break after a tag

    for path in *folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja"):
        path.write_text(with_defaults(path.read_text("utf-8")), "utf-8")
    inside: Any = (
        with_defaults(template)
        if isinstance(template, str)
        else [{"name": name, "template": with_defaults(text)} for name, text in template.items()]
    )
    edit(folder / "tokenizer_config.json", lambda keys: keys.update(chat_template=inside))


def _jinja(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)


def _cast(export: ModelSource, name: str) -> None:
    """A file at a time. What transformers holds in float32 under this dtype, such as a router's bias, stays so."""
    folder, dtype, size = export.folder, DTYPES[name], 0
    if "quantization_config" in json.loads((folder / "config.json").read_bytes()):
        raise InputError("--dtype cannot apply to this model, whose weights are quantised")
    kind = export.auto_class("classifier" if export.is_classifier() else "policy")
    model = load.skeleton(export, kind, dtype=dtype)
    kept = [*model._keep_in_fp32_modules_strict, *(model._keep_in_fp32_modules if name == "fp16" else ())]
    in_float32 = {key for key, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    for path in sorted(folder.glob("model*.safetensors")):
        tensors = {}
        for key, tensor in load_file(path).items():
            wide = key in in_float32 or any(re.search(pattern.replace("*", ".*"), key) for pattern in kept)
            target = torch.float32 if wide else dtype
            tensors[key] = tensor.to(target if tensor.is_floating_point() else tensor.dtype, copy=True)
            if (tensors[key].isinf() & tensor.isfinite()).any():
                raise InputError(f"--dtype {name}: {key} has values that are too large for it. Use bf16")
        save_file(tensors, path, {"format": "pt"})
        size += sum(tensor.nbytes for tensor in tensors.values())
    for index in folder.glob("model*.safetensors.index.json"):
        edit(index, lambda keys: keys.setdefault("metadata", {}).update(total_size=size))

    def declare(config: dict[str, Any]) -> None:
        config["dtype"] = str(dtype).removeprefix("torch.")
        for inner in config.values():
            if isinstance(inner, dict) and "dtype" in inner:
                declare(inner)

    edit(folder / "config.json", declare)
