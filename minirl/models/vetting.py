"""What can be told of a model before its weights are fetched."""

import contextlib
import math
from typing import Any

import torch

from minirl.config.job import Uses
from minirl.config.settings import ModelSettings
from minirl.core.errors import InputError
from minirl.models import families, loading, lora, selfcheck
from minirl.models.pretrained import ModelSource, quiet_transformers

_BIDIRECTIONAL: list[tuple[str, object]] = [
    ("use_bidirectional_attention", True),
    ("use_bidirectional_attention", "all"),
    ("is_causal", False),
    ("causal", False),
    ("attn_type", "bi"),
]


def skeleton(source: ModelSource, kind: str, **options: Any) -> Any:
    """The model on the meta device, with shapes and no numbers."""
    import transformers

    with source.reading("the shape"), torch.device("meta"):
        return getattr(transformers, kind).from_config(
            source.config(), trust_remote_code=source.trust_remote_code, **options
        )


def embeddings(source: ModelSource) -> float:
    """How many tokens it has embeddings for, as far as its config tells. An adapter may bring more."""
    size = None if source.base else getattr(source.config().get_text_config(), "vocab_size", None)
    return size or math.inf


def check_kind(source: ModelSource, settings: ModelSettings, uses: Uses) -> str:
    """What the config alone shows. Returns the model's auto class."""
    loading.check_quantization(source, settings)
    if not source.pins.format_1:
        _check_causal(source)
    scorer = uses.reward_model or families.is_classifier(source)
    return families.classifier(source) if scorer else families.language_model(source)


def check_all(source: ModelSource, settings: ModelSettings, uses: Uses) -> None:
    """For `minirl check`: also what a run finds out as it loads the model."""
    kind = check_kind(source, settings, uses)
    model = skeleton(source, kind)
    if kind == families.CLASSIFIER:
        families.require_score(model, source)
    # Without numbers a pass ends where it first looks at one. An input that the model lacks is missed before that.
    ids, name = torch.ones((1, 8), dtype=torch.long, device="meta"), f"{source.key}: {source.name}"
    with contextlib.suppress(RuntimeError), selfcheck.text_alone(name), quiet_transformers(), torch.no_grad():
        model.eval()(input_ids=ids, use_cache=False)
    if settings.lora.rank and source.base is None:
        lora.add(model, source, settings.lora)


def _check_causal(source: ModelSource) -> None:
    """As far as the config tells. A run tests it on the weights too."""
    config = source.config().get_text_config()
    encoder = families.class_name(config, "AutoModelForMaskedLM") or config.model_type == "bert-generation"
    signs = _BIDIRECTIONAL + [("is_decoder", False)] * bool(encoder and not config.is_encoder_decoder)
    for key, value in signs:
        if getattr(config, key, None) == value:
            raise InputError(f"{source.key}: {source.name} is not a causal model: its config has {key}={value}")
