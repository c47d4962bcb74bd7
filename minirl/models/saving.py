"""Writing a model as its makers shipped it, and an adapter as peft would."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from minirl.files import run_of
from minirl.models import families, lora, vocabulary
from minirl.models.source import (
    ADAPTER_WEIGHTS,
    BASE_NOTE,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    ModelSource,
    quiet_transformers,
)

# Buffers that older versions of transformers saved, and that no version needs.
_STALE = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$")


@dataclass(frozen=True)
class Extras:
    """What a checkpoint holds and a loaded model does not, to be saved again as it was.

    It is read at the start, since the checkpoint may be gone or changed by the time of saving.
    """

    files: dict[str, bytes] = field(default_factory=dict)  # an image or sound processor's
    tensors: dict[str, Tensor] = field(default_factory=dict)  # as for multi-token prediction

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def processor_files(source: ModelSource) -> dict[str, bytes]:
    """Return the contents of the source's files for processing images or sound, by name."""
    base = source.base or source
    config = base.config()
    if not hasattr(config, "vision_config") and not hasattr(config, "audio_config"):
        return {}
    files = {}
    for name in PROCESSOR_FILES:
        path = source.file(name) or base.file(name)
        if path:
            files[name] = path.read_bytes()
    return files


def unloaded_tensors(source: ModelSource, model: Any, report: dict[str, Any]) -> dict[str, Tensor]:
    """Return the checkpoint's tensors that transformers left out, by its `report` on loading."""
    base = source.base or source
    # As another class than its own, a model is meant to lose tensors, such as its output head.
    if type(model).__name__ not in (base.config().architectures or ()):
        return {}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    loaded = set(model.state_dict())
    tensors = {}
    for path in base.weight_files():
        if path.suffix != ".safetensors":
            continue
        with safe_open(path, "pt") as file:
            for name in set(file.keys()) - loaded:
                is_ignored = any(re.search(pattern, name) for pattern in ignored)
                if (is_ignored or name in report["unexpected_keys"]) and not _STALE.search(name):
                    tensors[name] = file.get_tensor(name).clone()
    return dict(sorted(tensors.items()))


def save_model(model: Any, state: dict[str, Tensor], folder: Path, more: Iterable[dict[str, Tensor]] = ()) -> None:
    """Write a stock transformers model with the weights `state`, and a further file for each of `more`."""
    _save_pretrained(model, state, folder)
    index: dict[str, str] = {}
    for piece in more:
        if not index:
            _move_weights(folder, folder, index)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _save_pretrained(model, piece, Path(scratch))
            _move_weights(Path(scratch), folder, index)
    if index:
        content = {"metadata": {}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=1, sort_keys=True))


def _move_weights(source: Path, folder: Path, index: dict[str, str]) -> None:
    """Make the files of weights in `source` the next ones in `folder`, and enter their tensors in `index`."""
    for path in sorted(source.glob("model*.safetensors")):
        name = f"model-{len(set(index.values())) + 1:05d}.safetensors"
        with safe_open(path, "pt") as file:
            index |= dict.fromkeys(file.keys(), name)
        path.rename(folder / name)


def _save_pretrained(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    generation = getattr(model, "generation_config", None)
    with quiet_transformers():
        if generation is None:
            model.save_pretrained(folder, state_dict=state)
            return
        # transformers refuses to save generation settings that it loads without complaint, such
        # as top_k without do_sample. They are the user's, so they are written here as they came.
        model.generation_config = type(generation)()
        try:
            model.save_pretrained(folder, state_dict=state)
        finally:
            model.generation_config = generation
    generation.to_json_file(folder / GENERATION_CONFIG)


def record_base(model: Any, base: ModelSource) -> None:
    """Note on a model with adapters which model they adapt, for `save_adapter` to write."""
    config = model.peft_config["default"]
    config.base_model_name_or_path = base.location
    config.revision = base.commit
    model.base_fingerprint = base.fingerprint()


def adapter_state(model: Any) -> dict[str, Tensor]:
    """Return the weights of the model's adapters and token rows, by name."""
    state = {}
    for name, weight in model.named_parameters():
        if ".lora_" in name or name.endswith(vocabulary.ROWS_NAME):
            state[name] = weight
    return state


def save_adapter(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """Write the adapters `state` in peft's format, with a note of the base that they belong on."""
    config = copy.deepcopy(model.peft_config["default"])
    if not isinstance(config.target_modules, str):
        config.target_modules = sorted(config.target_modules)
    config.inference_mode = True
    config.trainable_token_indices = vocabulary.peft_indices(model)

    # By a task, peft would load the text-only class of some families, on which the adapter does
    # nothing. Those are given their class by name.
    model_class = type(model)
    if families.class_name(model.config, families.CAUSAL) == model_class.__name__:
        config.task_type = "CAUSAL_LM"
        mapping = None
    else:
        config.task_type = None
        mapping = {
            "base_model_class": model_class.__name__,
            "parent_library": model_class.__module__,
        }
    config.save_pretrained(folder, auto_mapping_dict=mapping)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)

    tensors = {}
    for name, weight in state.items():
        tensors[lora.PEFT_PREFIX + name.replace(".default.", ".")] = weight.detach().contiguous()
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})

    note = {"fingerprint": model.base_fingerprint}
    run = run_of(folder)
    base = Path(config.base_model_name_or_path)
    if run and base.drive == run.drive and base.is_dir():
        note["path"] = os.path.relpath(base, run)
    (folder / BASE_NOTE).write_text(json.dumps(note, indent=1))


def load_adapter(folder: Path) -> dict[str, Tensor]:
    """Return the weights that `save_adapter` wrote, under the names that they have in the model."""
    state = {}
    for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items():
        own_name = re.sub(r"\.weight$", ".default.weight", name.removeprefix(lora.PEFT_PREFIX))
        state[own_name] = tensor
    return state
