"""LoRA through peft. The adapters live inside the transformers model, with no wrapper around it."""

import copy
import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from minirl.config.settings import LoraSettings
from minirl.core.errors import InputError, first_line
from minirl.models.pretrained import ModelSource, import_bitsandbytes

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."


def adapt(model: Any, source: ModelSource, settings: LoraSettings) -> Any:
    """Put adapters into `model`: those of `source` if it is one, and else new ones. With rank 0, merge or do nothing.

    Returns the model, whose `peft_config` tells that it has adapters.
    """
    base = source.base
    if base is None and not settings.rank:
        return model
    import_bitsandbytes()
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|You have passed exclude_modules")  # both are as meant
        if base is not None:
            with source.reading("the adapter"):
                wrapped = peft.PeftModel.from_pretrained(model, source.location, is_trainable=True)
            if not settings.rank:
                merged = wrapped.merge_and_unload().requires_grad_(True)
                vars(merged).pop("peft_config", None)
                return merged.eval()
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and not name.endswith(("lora_A.default.weight", "lora_B.default.weight")):
                    raise InputError(
                        f"{source.key}: the adapter trains {name}, and only plain LoRA can be continued. "
                        "With model.lora.rank=0 it is merged first"
                    )
            _check_continues(wrapped.peft_config["default"], settings, source)
        else:
            _check_targets(model, settings.targets)
            config = peft.LoraConfig(
                r=settings.rank,
                lora_alpha=settings.alpha or 2 * settings.rank,
                target_modules=settings.targets or _default_targets(model),
                exclude_modules=["score"] if hasattr(model, "score") and not settings.targets else None,
            )
            try:
                wrapped = peft.get_peft_model(model, config)
            except ValueError as error:
                raise InputError(f"model.lora: {first_line(error)}") from error
    model.peft_config = wrapped.peft_config
    model.peft_config["default"].base_model_name_or_path = (base or source).location
    return model.eval()


def has_fused_experts(model: Any) -> bool:
    return any(p.dim() == 3 and "expert" in name for name, p in model.named_parameters())


def _default_targets(model: Any) -> str | list[str]:
    """peft would adapt fused experts by building a second copy of them in every pass, so they are left alone."""
    if not has_fused_experts(model):
        return "all-linear"
    attentions = (module for module in model.modules() if "Attention" in type(module).__name__)
    return sorted({name for m in attentions for name, child in m.named_children() if isinstance(child, nn.Linear)})


def _check_targets(model: Any, targets: list[str]) -> None:
    head = [model.get_output_embeddings(), getattr(model, "score", None), model.get_input_embeddings()]
    for target in targets:
        found = [module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not found:
            raise InputError(f"model.lora.targets: the model has no layer named {target}")
        if any(module is end for module in found for end in head):
            raise InputError(f"model.lora.targets: {target} is the embedding or the head, which take no adapters")


def _check_continues(config: Any, settings: LoraSettings, source: ModelSource) -> None:
    own = {"rank": config.r, "alpha": config.lora_alpha, "targets": sorted(config.target_modules)}
    for key, wanted in {"rank": settings.rank, "alpha": settings.alpha, "targets": sorted(settings.targets)}.items():
        if wanted and wanted != own[key]:
            raise InputError(
                f"model.lora.{key}: {source.name} is an adapter with {key} {own[key]}, and training continues it. "
                "For new adapters on top of it, merge it first with `minirl export`"
            )


def has_adapters(model: Any) -> bool:
    return "peft_config" in vars(model)


def save_adapters(model: Any, state: dict[str, Any], folder: Path) -> None:
    import peft

    config = copy.deepcopy(model.peft_config["default"])
    config.target_modules, config.inference_mode = sorted(config.target_modules), True
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    weights = peft.get_peft_model_state_dict(model, state_dict=state, save_embedding_layers=False)
    save_file({_PREFIX + name: x.contiguous() for name, x in weights.items()}, folder / _WEIGHTS, {"format": "pt"})


def saved_adapters(folder: Path) -> dict[str, Any]:
    """The weights in `folder`, under the names that they have in the model."""
    weights = load_file(folder / _WEIGHTS)
    return {name.removeprefix(_PREFIX).removesuffix(".weight") + ".default.weight": x for name, x in weights.items()}


def switch_off(model: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            module.enable_adapters(False)
