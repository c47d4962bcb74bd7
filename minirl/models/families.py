"""The class that a checkpoint loads as, and which of its parts read text."""

import re
from typing import Any

from torch import nn

from minirl.errors import InputError
from minirl.models.source import ModelSource

CAUSAL, IMAGE_TEXT = "AutoModelForCausalLM", "AutoModelForImageTextToText"
CLASSIFIER, BACKBONE = "AutoModelForSequenceClassification", "AutoModel"
_NOT_TEXT = re.compile("vision|visual|image|audio|speech|projector|connector|cross_?att")
# What `scripts/family_sweep.py` has found, and neither a config nor a pass without weights would show.
_UNFIT = {
    "cpmant": "whose outputs depend on later tokens",
    "prophetnet": "whose outputs depend on the length of the row",
    "pi05": "which gives a robot's actions, and no text",
}


def class_name(config: Any, auto_class: str) -> str | None:
    """The class that `auto_class` would load, if it has one."""
    import transformers

    if remote := getattr(config, "auto_map", {}).get(auto_class):
        return str(remote).rpartition(".")[2]
    mapping = getattr(transformers, auto_class)._model_mapping
    return mapping[type(config)].__name__ if type(config) in mapping else None


def language_model(source: ModelSource) -> str:
    """The auto class that keeps all of the checkpoint. Format 1 kept only the text part of some."""
    if is_classifier(source):
        raise InputError(f"{source.key}: {source.name} is a sequence classifier, not a causal language model")
    config = source.config()
    with source.reading("the class"):
        names = {kind: name for kind in (IMAGE_TEXT, CAUSAL) if (name := class_name(config, kind))}
    if not names:
        raise InputError(
            f"{source.key}: {source.name} is of the type {config.model_type}, which is no causal language model"
        )
    if cause := _UNFIT.get(config.model_type):
        raise InputError(f"{source.key}: {source.name} is of the type {config.model_type}, {cause}")
    if CAUSAL not in names and config.is_encoder_decoder:
        raise InputError(f"{source.key}: {source.name} is an encoder-decoder model, and no causal language model")
    if CAUSAL in names and (source.pins.format_1 or names[CAUSAL] in (config.architectures or ())):
        return CAUSAL
    return next(iter(names))


def classifier(source: ModelSource) -> str:
    """The auto class of a model that is to be trained to give one score."""
    config = source.config()
    if has_classifier_weights(source) and config.num_labels != 1:
        raise InputError(
            f"{source.key}: {source.name} has {config.num_labels} outputs, and a model to train must have one"
        )
    if not class_name(config, CLASSIFIER):
        raise InputError(
            f"{source.key}: transformers has no sequence classifier of the type {config.model_type}, so a reward model "
            f"made of {source.name} could not be loaded again"
        )
    return CLASSIFIER


def require_score(model: Any, source: ModelSource) -> None:
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise InputError(f"{source.key}: {source.name} is not a causal model with a linear `score` head")


def has_classifier_weights(source: ModelSource) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config().architectures or ())


def is_classifier(source: ModelSource) -> bool:
    by_adapter = source.adapter_config.get("task_type") == "SEQ_CLS" and not source.pins.format_1
    return by_adapter or has_classifier_weights(source)


def decoder_path(model: Any) -> str | None:
    """In a model that also reads images or sound, the name of the part that reads text."""
    if (config := model.config.get_text_config()) is model.config:
        return None
    embedding = model.get_input_embeddings()
    found = [
        name
        for name, module in model.named_modules()
        if type(getattr(module, "config", None)) is type(config) and any(m is embedding for m in module.modules())
    ]
    return found[0] if found else None


def text_modules(model: Any) -> dict[str, nn.Module]:
    """By name, the modules that text passes through. The others are kept as they are."""
    decoder, heads = decoder_path(model), [model.get_output_embeddings(), getattr(model, "score", None)]
    inside = {id(module) for head in heads if head is not None for module in head.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if id(module) in inside
        or ((not decoder or f"{name}.".startswith(f"{decoder}.")) and not _NOT_TEXT.search(name))
    }


def freeze_all_but_text(model: Any) -> None:
    text = {id(weight) for module in text_modules(model).values() for weight in module.parameters(recurse=False)}
    for weight in model.parameters():
        if id(weight) not in text:
            weight.requires_grad_(False)
