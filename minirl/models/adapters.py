"""An adapter's folder in peft's format, read for the class at hand and written for it."""

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from minirl.errors import InputError
from minirl.files import run_of
from minirl.models import families, vocabulary
from minirl.models.source import BASE_NOTE, GENERATION_CONFIG, ModelSource

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."
# Where the decoder is in a text-only class, and in an image-text class now and before transformers 5.
_DECODERS = "model.language_model", "language_model.model", "model"
_OWN_PART = re.compile(r"\.(base_layer\.|lora_|token_adapter\.|weight$|bias$)")


def layer_of(name: str) -> str:
    """The model's layer that one of an adapter's tensors belongs to."""
    return _OWN_PART.split(name)[0]


class SavedAdapter:
    """Its tensors have the names that they take in `model`, whichever class of the family it was made on."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        import peft

        with source.reading("the adapter"):
            (path,) = source.weight_files()
            saved = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
            self.config: Any = peft.PeftConfig.from_pretrained(str(source.folder))
        if self.config.is_prompt_learning:
            raise InputError(f"{source.key}: {source.name} is a learned prompt, and no adapter of the model's layers")
        layers = dict(model.named_modules(remove_duplicate=False))
        decoder = families.decoder_path(model) or model.base_model_prefix

        def placed(name: str) -> str:
            moved = [decoder + name.removeprefix(old) for old in _DECODERS if name.startswith(f"{old}.")]
            others = [
                name.removeprefix("language_model."),
                f"model.{name}",
                f"model.{name}".replace(".vision_model", ""),
            ]
            found = (
                [] if source.pins.format_1 else [each for each in [name, *moved, *others] if layer_of(each) in layers]
            )
            return found[0] if found else name

        self.weights = {placed(name.removeprefix(_PREFIX)): x.clone() for name, x in saved.items()}
        if model.get_output_embeddings() is None:  # a scorer has no use for the language model's head
            self.weights = {name: x for name, x in self.weights.items() if not name.startswith("lm_head.")}
        self.rows: dict[str, tuple[list[int], Tensor]] = {}  # by layer
        indices = getattr(self.config, "trainable_token_indices", None)
        for name in [name for name in self.weights if name.endswith(vocabulary.NAME) and layer_of(name) in layers]:
            layer, by_layer = layer_of(name), indices if isinstance(indices, dict) else {}
            own = [ids for key, ids in by_layer.items() if key.rpartition(".")[2] == layer.rpartition(".")[2]]
            self.rows[layer] = (own or list(by_layer.values()) or [indices])[0], self.weights.pop(name)
        if indices:
            self.config.trainable_token_indices = None
        self._embedding = next(name for name, layer in layers.items() if layer is model.get_input_embeddings())

    @property
    def layers(self) -> set[str]:
        return {layer_of(name) for name in self.weights if ".lora_" in name}

    @property
    def tokens(self) -> set[int]:
        return {id for ids, _ in self.rows.values() for id in ids}

    @property
    def vocabulary(self) -> int:
        """The embeddings that it needs the model to have."""
        whole = (self.weights.get(f"{self._embedding}.{name}") for name in ("weight", "base_layer.weight"))
        return max([0, *(id + 1 for id in self.tokens), *(len(x) for x in whole if x is not None)])

    def load_into(self, wrapped: Any) -> list[str]:
        """Returns the tensors that found no place in the peft model."""
        import peft

        result = peft.set_peft_model_state_dict(wrapped, {_PREFIX + name: x for name, x in self.weights.items()})
        return [name.removeprefix(_PREFIX).replace(".default", "") for name in result.unexpected_keys]


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name or name.endswith(vocabulary.NAME)


def save(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    config, kind = copy.deepcopy(model.peft_config["default"]), type(model)
    if not isinstance(config.target_modules, str):
        config.target_modules = sorted(config.target_modules)
    config.inference_mode, config.trainable_token_indices = True, vocabulary.peft_indices(model)
    # By a task, peft would load the text-only class of some families, on which the adapter does nothing.
    by_task = families.class_name(model.config, families.CAUSAL) == kind.__name__
    config.task_type = "CAUSAL_LM" if by_task else None
    named = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if by_task else named)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    weights = {_PREFIX + name.replace(".default.", "."): x.detach().contiguous() for name, x in state.items()}
    save_file(weights, folder / _WEIGHTS, {"format": "pt"})
    note = {"fingerprint": model.base_fingerprint}
    if (run := run_of(folder)) and (base := Path(config.base_model_name_or_path)).drive == run.drive and base.is_dir():
        note["path"] = os.path.relpath(base, run)
    (folder / BASE_NOTE).write_text(json.dumps(note, indent=1))


def load(folder: Path) -> dict[str, Tensor]:
    """What `save` wrote, under the names that the weights have in the model."""
    weights = load_file(folder / _WEIGHTS)
    return {re.sub(r"\.weight$", ".default.weight", name.removeprefix(_PREFIX)): x for name, x in weights.items()}
