"""From a model's source to a transformers model: with its adapters, its new tokens, and only its text part to train."""

from typing import Any, NamedTuple

import torch

from minirl.config.settings import ModelSettings
from minirl.core import console
from minirl.core.errors import InputError
from minirl.models import families, fast_layers, lora, quantization, token_rows, vocabulary
from minirl.models.adapter_files import SavedAdapter
from minirl.models.pretrained import GENERATION_CONFIG, ModelSource
from minirl.models.saving import Extras
from minirl.models.vocabulary import TokenUse


class Loaded(NamedTuple):
    model: Any
    missing: set[str]  # the weights that its files lack
    extras: Extras


def check_quantization(source: ModelSource, settings: ModelSettings | None) -> None:
    """For a model that is to train under `settings`, or else to have an adapter merged into it."""
    method, name = quantization.method(source.config()), (source.base or source).name
    if method not in (None, quantization.FOUR_BITS, *quantization.EXPANDED):
        raise InputError(
            f"{source.key}: {name} is quantised with {method}, which minirl cannot train or merge adapters into. "
            "Start from the unquantised model, with model.quantize=nf4 if it is too large"
        )
    if settings and method == quantization.FOUR_BITS and not settings.lora.rank and source.base is None:
        raise InputError(
            f"{source.key}: {name} is quantised with {method}, and such weights cannot train. Set model.lora.rank"
        )
    if settings and method in quantization.EXPANDED and settings.quantize != "none":
        raise InputError(f"model.quantize: {name} is quantised with {method} already")
    if settings and method == quantization.FOUR_BITS and settings.shard:
        raise InputError(f"model.shard: {name} is quantised with {method}, and such weights cannot be sharded")


def plain(source: ModelSource, kind: str, dtype: torch.dtype, device: torch.device, **options: Any) -> Loaded:
    """With its adapters merged, if it is one."""
    if source.base:
        check_quantization(source, None)
    model, report = source.weights(kind, dtype, device, **options)
    extras = Extras.of(source, model, report)
    if saved := _adapter(source, model):
        model = lora.merged(quantization.dequantized(model, dtype), source, saved)
    return Loaded(model, set(report["missing_keys"]), extras)


def trainable(
    source: ModelSource,
    kind: str,
    settings: ModelSettings,
    dtype: torch.dtype,
    device: torch.device,
    tokens: TokenUse,
    **options: Any,
) -> Loaded:
    saved, format_1 = None, source.pins.format_1
    if settings.lora.rank:
        model, report = source.weights(kind, dtype, device, nf4=settings.quantize == "nf4", **options)
        missing, extras, saved = set(report["missing_keys"]), Extras.of(source, model, None), _adapter(source, model)
    else:
        model, missing, extras = plain(source, kind, dtype, device, **options)
    if lacking := sorted(name for name in missing if not name.startswith("score.")):
        raise InputError(f"{source.key}: {source.name} has no weights for {lacking[0]}, so it is not a model to train")
    if (method := quantization.method(source.config())) in quantization.EXPANDED:
        console.note(f"{source.name} is quantised with {method}. It is dequantised, and is saved so")
    if settings.quantize == "nf4" and lora.has_fused_experts(model):
        console.warn(f"model.quantize: bitsandbytes leaves the experts of {source.name} as they are")

    known = vocabulary.size(model)
    if tokens.largest >= known and not format_1:
        vocabulary.grow(model, tokens.size)
        console.note(f"{source.name}: the embeddings grow from {known:,} to the tokenizer's {tokens.size:,} tokens")
    if saved:
        lora.resume(model, source, saved, settings.lora)
    elif settings.lora.rank:
        lora.add(model, source, settings.lora)
    if not format_1:
        families.freeze_all_but_text(model)
    fast_layers.use_fast_layers(model, source.name, gradients=True)
    if settings.lora.rank:
        model.base_fingerprint = (source.base or source).fingerprint()
        new = {*tokens.new, *range(known, vocabulary.size(model)), *(saved.tokens if saved else ())}
        _train_rows(model, source, kind, saved, new, tokens.markup)
    return Loaded(model, missing, extras)


def _adapter(source: ModelSource, model: Any) -> SavedAdapter | None:
    """If the source is an adapter, the model gets the embeddings and the stop tokens that it was trained with."""
    import transformers

    if (saved := lora.read(source, model)) is None:
        return None
    vocabulary.grow(model, saved.vocabulary)
    if model.can_generate() and not source.pins.format_1 and source.file(GENERATION_CONFIG):
        with source.reading("the generation config"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    return saved


def _train_rows(
    model: Any, source: ModelSource, kind: str, saved: SavedAdapter | None, new: set[int], markup: frozenset[int]
) -> None:
    """Which rows train is settled once, since it rests on a threshold and decides the shape of a checkpoint."""
    pins, key = source.pins, f"{source.key} as {kind}"
    if key not in pins.token_rows:
        pins.token_rows[key] = sorted(new | vocabulary.untrained(model, markup - new))
    ids = pins.token_rows[key]
    if pins.format_1:
        if ids:
            console.note(
                f"the rows of {len(ids)} untrained tokens stay frozen, as this run began. A new run trains them"
            )
        return
    if ids:
        token_rows.attach(model, ids)
    for layer, (own, rows) in saved.rows.items() if saved else ():
        token_rows.assign(model.get_submodule(layer), own, rows)
