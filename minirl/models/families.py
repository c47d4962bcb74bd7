"""How model families differ: the classes that load them, and which of their parts read text."""

import re
from typing import Any

from torch import nn

# transformers' auto classes, by name, since importing transformers takes seconds.
CAUSAL = "AutoModelForCausalLM"
IMAGE_TEXT = "AutoModelForImageTextToText"
CLASSIFIER = "AutoModelForSequenceClassification"
BACKBONE = "AutoModel"

# What `scripts/family_sweep.py` has found, and neither a config nor a pass without weights shows.
UNFIT = {
    "cpmant": "whose outputs depend on later tokens",
    "prophetnet": "whose outputs depend on the length of the row",
    "pi05": "which gives a robot's actions, and no text",
}

_BIDIRECTIONAL: list[tuple[str, object]] = [
    ("use_bidirectional_attention", True),
    ("use_bidirectional_attention", "all"),
    ("is_causal", False),
    ("causal", False),
    ("attn_type", "bi"),
]
_SOUND = re.compile("audio|speech")
_NOT_TEXT = re.compile("vision|visual|image|audio|speech|projector|connector|cross_?att")


def class_name(config: Any, auto_class: str) -> str | None:
    """Return the name of the class that `auto_class` would load for `config`, if it has one."""
    import transformers

    remote = getattr(config, "auto_map", {}).get(auto_class)
    if remote:
        return str(remote).rpartition(".")[2]
    mapping = getattr(transformers, auto_class)._model_mapping
    if type(config) not in mapping:
        return None
    return mapping[type(config)].__name__


def has_classifier_weights(config: Any) -> bool:
    """Return whether the checkpoint was saved from a sequence classifier."""
    architectures = config.architectures or ()
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def bidirectional_setting(config: Any) -> str | None:
    """Return the setting, as `key=value`, that lets a token see later ones, if there is one."""
    config = config.get_text_config()
    signs = list(_BIDIRECTIONAL)
    # An encoder's family also has a causal class, which is causal only when it is told to be.
    masked = class_name(config, "AutoModelForMaskedLM")
    is_encoder = masked or config.model_type == "bert-generation"
    if is_encoder and not config.is_encoder_decoder:
        signs.append(("is_decoder", False))
    for key, value in signs:
        if getattr(config, key, None) == value:
            return f"{key}={value}"
    return None


def decoder_path(model: Any) -> str | None:
    """Return the name of the part that reads text, in a model that also reads images or sound."""
    text_config = model.config.get_text_config()
    if text_config is model.config:
        return None
    embedding = model.get_input_embeddings()
    for name, module in model.named_modules():
        has_text_config = type(getattr(module, "config", None)) is type(text_config)
        if has_text_config and any(inner is embedding for inner in module.modules()):
            return name
    return None


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Return the modules that text passes through, by name."""
    in_heads: set[int] = set()
    for head in model.get_output_embeddings(), getattr(model, "score", None):
        if head is not None:
            in_heads.update(id(module) for module in head.modules())

    decoder = decoder_path(model)
    found = {}
    for name, module in model.named_modules():
        in_decoder = not decoder or f"{name}.".startswith(f"{decoder}.")
        if id(module) in in_heads or (in_decoder and not _NOT_TEXT.search(name)):
            found[name] = module
    return found


def image_parts(backbone: Any) -> dict[str, nn.Module]:
    """Return the parts of an image-text backbone that images pass through before its decoder."""
    decoder = decoder_path(backbone)
    children = backbone.named_children()
    return {name: part for name, part in children if decoder and name != decoder and not _SOUND.search(name)}


def is_encoder(part: nn.Module) -> bool:
    """Return whether an image part is a model of its own, where a projector is only a few layers."""
    return hasattr(part, "base_model")


def image_modules(model: Any, which: str) -> dict[str, nn.Module]:
    """Return the modules that `model.train_vision` names, by their names in the model."""
    chosen: set[int] = set()
    for part in image_parts(model.base_model).values() if which != "none" else ():
        for name, module in part.named_modules():
            # Qwen-VL's projector is inside its encoder.
            if which == "all" or not is_encoder(part) or "merger" in name:
                chosen.add(id(module))
    return {name: module for name, module in model.named_modules() if id(module) in chosen}


def freeze_all_but_text(model: Any, train_vision: str = "none") -> None:
    """Freeze the parts for images and sound that are not to train, so that they are saved as they came."""
    kept: set[int] = set()
    for module in (text_modules(model) | image_modules(model, train_vision)).values():
        kept.update(id(weight) for weight in module.parameters(recurse=False))
    for weight in model.parameters():
        if id(weight) not in kept:
            weight.requires_grad_(False)


def is_experts(module: Any) -> bool:
    """Return whether the module holds a layer's experts in the form that transformers' mixtures share."""
    return "is_transposed" in vars(module) and "has_gate" in vars(module)


def experts(model: Any) -> dict[str, Any]:
    """Return the modules of that form, by the names that they have without peft's wrappers."""
    found = {name: module for name, module in model.named_modules() if is_experts(module)}
    return {name.replace(".base_layer", ""): module for name, module in found.items()}


def expert_stacks(module: Any) -> tuple[str, str]:
    """Return the names of the two weights in which such a module stacks its experts' matrices."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def experts_per_token(config: Any) -> int:
    config = config.get_text_config()
    names = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk"
    counts = [getattr(config, name, None) for name in names]
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


def has_fused_experts(model: Any) -> bool:
    """Return whether the model keeps all experts of a layer in one 3-D parameter, in any form."""
    weights = model.named_parameters()
    return any(weight.dim() == 3 and "expert" in name for name, weight in weights)
