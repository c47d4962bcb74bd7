"""What can be told of a model before its weights are fetched."""

from typing import Any

import torch

from minirl.config.job import Uses
from minirl.config.settings import ModelSettings
from minirl.models import families, loading, lora
from minirl.models.pretrained import ModelSource


def skeleton(source: ModelSource, kind: str) -> Any:
    """The model on the meta device, with shapes and no numbers."""
    import transformers

    with source.reading("the shape"), torch.device("meta"):
        return getattr(transformers, kind).from_config(source.config(), trust_remote_code=source.trust_remote_code)


def embeddings(source: ModelSource) -> float:
    return getattr(source.config().get_text_config(), "vocab_size", None) or float("inf")


def check_kind(source: ModelSource, settings: ModelSettings, uses: Uses) -> str:
    """What the config alone shows. Returns the model's auto class."""
    loading.check_quantization(source, settings)
    scorer = uses.reward_model or families.is_classifier(source)
    return families.classifier(source) if scorer else families.language_model(source)


def check_all(source: ModelSource, settings: ModelSettings, uses: Uses) -> None:
    """For `minirl check`: also what a run finds out as it loads the model."""
    kind = check_kind(source, settings, uses)
    model = skeleton(source, kind)
    if kind == families.CLASSIFIER:
        families.require_score(model, source)
    if settings.lora.rank and source.base is None:
        lora.add(model, source, settings.lora)
