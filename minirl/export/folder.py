"""Write a run's model as a folder that needs neither minirl nor peft, and that converters can read.

The config and the tokenizer keep their base's own spelling, so that whatever reads the base reads
the export. transformers 5 saves them with new keys, and an older reader that misses `rope_theta`
takes its default and says nothing.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from minirl import console, files
from minirl.chat.format import ChatFormat
from minirl.errors import InputError
from minirl.models import load
from minirl.models.source import ModelSource
from minirl.runs.trained_model import earlier_runs, start_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_VOCABULARY_FILES = (
    "tokenizer.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "added_tokens.json",
)
# Files of a base that transformers does not save again.
_UNSAVED_FILES = ("tokenizer.model", "LICENSE", "LICENSE.txt", "NOTICE")

Config = dict[str, Any]  # the contents of a JSON file, such as config.json


def write(
    source: ModelSource,
    start: ModelSource | None,
    options: dict[str, Any],
    folder: Path,
    dtype: str | None,
) -> None:
    """Write the trained model `source` into `folder`, with its adapters merged.

    `start` is the model that its run began with, if that can still be found. `options` are those of
    its chat template, and `dtype` is a key of `DTYPES`, or None to keep the weights as they are.
    """
    if source.base is None:
        files.copy_folder(source.folder, folder)
    else:
        load.merge(source, folder)
        _copy_files(source, ["README.md"], folder)
    export = ModelSource(str(folder), "DEST", source.trust_remote_code)
    if dtype:
        _cast(export, dtype)

    if start is not None:
        try:
            _restore_base_files(_first_model(start), export)
        except InputError as error:
            console.warn(f"the export lacks some of its base's files, such as its licence. {error}")
    add_older_keys(folder)

    template = source.tokenizer().chat_template
    if template:
        _write_chat_template(template, options, folder)
        _write_response_template(source.tokenizer(), options, folder)


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Config]:
    """Yield the contents of a JSON file, and write them back afterwards."""
    config = json.loads(path.read_bytes())
    yield config
    _write_json(path, config)


def _write_json(path: Path, config: Config) -> None:
    path.write_text(json.dumps(config, indent=2) + "\n")


def _copy_files(source: ModelSource, names: Iterable[str], folder: Path) -> None:
    """Copy those of the named files that `source` has."""
    for name in names:
        path = source.file(name)
        if path:
            shutil.copyfile(path, folder / name)


# The weights' dtype


def _cast(export: ModelSource, dtype_name: str) -> None:
    """Rewrite the weights in another dtype, with one file in memory at a time."""
    folder = export.folder
    dtype = DTYPES[dtype_name]
    if "quantization_config" in json.loads((folder / "config.json").read_bytes()):
        raise InputError("--dtype cannot apply to this model, whose weights are quantised")

    # What transformers holds in float32 under this dtype, such as a router's bias, stays so.
    role: load.Role = "classifier" if export.is_classifier() else "policy"
    model = load.skeleton(export, export.auto_class(role), dtype=dtype)
    in_float32 = {key for key, value in model.state_dict().items() if value.dtype == torch.float32}
    patterns = list(model._keep_in_fp32_modules_strict)
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules

    def target_dtype(key: str, tensor: torch.Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        if key in in_float32 or any(re.search(each.replace("*", ".*"), key) for each in patterns):
            return torch.float32
        return dtype

    total_size = 0
    for path in sorted(folder.glob("model*.safetensors")):
        tensors = {}
        for key, tensor in load_file(path).items():
            # Always a copy, since the loaded tensor maps the file that is about to be replaced.
            cast = tensor.to(target_dtype(key, tensor), copy=True)
            if (cast.isinf() & tensor.isfinite()).any():
                problem = f"{key} has values that are too large for it"
                raise InputError(f"--dtype {dtype_name}: {problem}. Use bf16")
            tensors[key] = cast
            total_size += cast.nbytes
        save_file(tensors, path, {"format": "pt"})

    for path in folder.glob("model*.safetensors.index.json"):
        with _editing(path) as index:
            index.setdefault("metadata", {})["total_size"] = total_size
    with _editing(folder / "config.json") as config:
        _declare_dtype(config, str(dtype).removeprefix("torch."))


def _declare_dtype(config: Config, name: str) -> None:
    config["dtype"] = name
    for inner in config.values():
        if isinstance(inner, dict) and "dtype" in inner:
            _declare_dtype(inner, name)


# The base's own files


def _first_model(start: ModelSource) -> ModelSource:
    """Return the earliest model of a chain of runs that can still be found."""
    for record in earlier_runs(start.name):
        with contextlib.suppress(InputError, KeyError):
            return start_of(record, start.trust_remote_code)
    return start


def _restore_base_files(start: ModelSource, export: ModelSource) -> None:
    """Rewrite the export's files as those of `start`, with only what training has changed."""
    base = start.base or start
    folder = export.folder
    for source in (start, base):
        absent = [name for name in _UNSAVED_FILES if not (folder / name).exists()]
        _copy_files(source, absent, folder)

    before = base.config().to_dict()
    after = export.config().to_dict()
    if before["model_type"] != after["model_type"]:
        return  # the export is the text part alone, and its type chooses its tokenizer's class
    written = json.loads((base.folder / "config.json").read_bytes())
    _write_json(folder / "config.json", _with_changes(written, before, after))

    tokenizer = export.tokenizer()
    same_vocabulary = tokenizer.get_vocab() == start.tokenizer().get_vocab()
    source = start if start.file("tokenizer_config.json") else base
    _copy_files(source, ["tokenizer_config.json"], folder)
    if same_vocabulary:
        _copy_files(source, _VOCABULARY_FILES, folder)
    else:
        added = tokenizer.added_tokens_decoder.items()
        with _editing(folder / "tokenizer_config.json") as config:
            config["added_tokens_decoder"] = {str(id): token.__getstate__() for id, token in added}
    if (folder / "tokenizer.model").exists():  # it lacks the tokens that were added after it
        (folder / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab(), indent=2))


def _with_changes(written: Config, before: Config, after: Config) -> Config:
    """Return a config as it was `written`, with the changes that training made to it.

    `before` is what transformers reads from `written`, and `after` is the trained model's config.
    """
    config = {key: value for key, value in written.items() if key in after or key not in before}
    for key, value in after.items():
        if key == "_name_or_path" or (key in before and value == before[key]):
            continue
        versions = [written.get(key), before.get(key), value]
        if key.endswith("_config") and all(isinstance(each, dict) for each in versions):
            config[key] = _with_changes(written[key], before[key], value)
        else:
            config[key] = value
    return config


# The keys that transformers 4 reads


def add_older_keys(folder: Path) -> None:
    """Add the keys that transformers 4 reads, which a base lacks if transformers 5 saved it."""
    with _editing(folder / "config.json") as config:
        _add_older_model_keys(config)
    with _editing(folder / "tokenizer_config.json") as config:
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")


def _add_older_model_keys(config: Config) -> None:
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    rope = config.get("rope_parameters") or {}
    for key, value in _older_rope_keys(rope, config.get("model_type", "")).items():
        config.setdefault(key, value)
    for inner in config.values():
        if isinstance(inner, dict) and "model_type" in inner:
            _add_older_model_keys(inner)


def _older_rope_keys(rope: Config, family: str) -> Config:
    """Return the keys in which transformers 4 had what is now in `rope_parameters`."""
    older = {}
    if "rope_theta" not in rope:
        # Each kind of layer has its own parameters. transformers 4 knew that of two families alone.
        if not family.startswith(("gemma3", "olmo3")):
            return {}
        if family.startswith("gemma3") and rope.get("sliding_attention"):
            older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope.get("full_attention") or {}

    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            older[key] = rope[key]
    if family.startswith("gpt_neox"):
        older["rotary_emb_base"] = rope["rope_theta"]
        older["rotary_pct"] = rope.get("partial_rotary_factor", 1.0)

    rope_type = rope.get("rope_type", "default")
    if rope_type == "longrope" and family == "phi3":  # it took these three keys and no others
        factors = {key: rope[key] for key in ("short_factor", "long_factor")}
        older["rope_scaling"] = {"type": "longrope", **factors}
    elif rope_type != "default" or "mrope_section" in rope:
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in older}
    return older


# The chat template


def _write_chat_template(template: str | dict, options: dict[str, Any], folder: Path) -> None:
    """Make the run's options the template's defaults, so that every server applies them.

    `template` is a dict if the tokenizer has several, by name.
    """
    defaults = ""
    for name, value in options.items():
        if name.isidentifier() and name in str(template):
            literal = str(value).lower() if isinstance(value, bool) else repr(value)
            defaults += f"{{% if {name} is not defined %}}{{% set {name} = {literal} %}}{{% endif %}}"
    if defaults:
        defaults += "\n"  # Jinja drops the line break after a tag: this one, and not the template's

    paths = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    for path in paths:
        path.write_text(defaults + path.read_text("utf-8"), "utf-8")
    with _editing(folder / "tokenizer_config.json") as config:  # where older readers look for it
        if isinstance(template, str):
            config["chat_template"] = defaults + template
        else:
            named = [{"name": name, "template": defaults + text} for name, text in template.items()]
            config["chat_template"] = named


def _write_response_template(tokenizer: Any, options: dict[str, Any], folder: Path) -> None:
    """Let `tokenizer.parse_response` read the model's calls as training did, if it can make any."""
    with _editing(folder / "tokenizer_config.json") as config, contextlib.suppress(InputError):
        config["response_template"] = ChatFormat(tokenizer).response_template(options)
