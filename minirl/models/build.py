"""From settings to policies and scorers that are ready to run."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from minirl.config.settings import LoraSettings, ModelSettings
from minirl.core import console
from minirl.core.errors import InputError
from minirl.core.runtime import AUTOCAST, Runtime
from minirl.models import fast_layers, lora, scalar_head
from minirl.models.policy import Policy
from minirl.models.pretrained import ADAPTER_CONFIG, ModelSource, context_length, quiet_transformers, save_model
from minirl.models.scorer import Scorer

CAUSAL, CLASSIFIER, BACKBONE = "AutoModelForCausalLM", "AutoModelForSequenceClassification", "AutoModel"
_COARSE_LOGITS = 128  # from here on, neighbouring bf16 numbers are a whole nat apart


def frozen_dtype(settings: ModelSettings, precision: str, *, reference: bool = False) -> torch.dtype:
    """Autocast would cast float32 weights in every pass. The `reference` keeps them, so that KL starts at 0."""
    half = settings.frozen_precision == "bf16" or precision == "bf16" or (precision in AUTOCAST and not reference)
    return AUTOCAST.get(precision, torch.bfloat16) if half else torch.float32


def is_classifier(source: ModelSource) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config().architectures or ())


def _trainable(source: ModelSource, kind: str, settings: ModelSettings, runtime: Runtime, **options: Any) -> Any:
    dtype = frozen_dtype(settings, runtime.precision) if settings.lora.rank else runtime.dtype
    model, missing = source.weights(kind, dtype, runtime.device, nf4=settings.quantize == "nf4", **options)
    if lacking := sorted(name for name in missing if not name.startswith("score.")):
        raise InputError(f"{source.key}: {source.name} has no weights for {lacking[0]}, so it is not a model to train")
    if settings.quantize == "nf4" and lora.has_fused_experts(model):
        console.warn(f"model.quantize: bitsandbytes leaves the experts of {source.name} as they are")
    model = lora.adapt(model, source, settings.lora)
    fast_layers.use_fast_layers(model, source.name, gradients=True)
    return model


def policy(
    source: ModelSource, tokenizer: Any, settings: ModelSettings, runtime: Runtime, temperature: float = 1.0
) -> Policy:
    if is_classifier(source):
        raise InputError(f"{source.key}: {source.name} is a sequence classifier, not a causal language model")
    model, files = _trainable(source, CAUSAL, settings, runtime), source.processor_files()
    loaded = Policy(model, tokenizer, source.name, runtime.autocast, temperature=temperature, processor_files=files)
    if loaded.logit_transform is None and loaded.is_half() and (size := loaded.logit_size()) >= _COARSE_LOGITS:
        console.warn(
            f"{source.name} has logits of about {size:,.0f}, which its own head rounds too coarsely in half "
            "precision to give its log-probs. Set model.precision=fp32 and leave model.frozen_precision at auto"
        )
    return loaded


def add_end_tokens(model: Any, ends: list[int]) -> None:
    """A base model that is taught a chat template must also stop at its terminator outside minirl."""
    known = model.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if set(ends) - set(known):
        model.generation_config.eos_token_id = list(dict.fromkeys(known + ends))


def frozen_copy(of: Policy, source: ModelSource, settings: ModelSettings, runtime: Runtime) -> Policy:
    """A copy that never trains. The policy must still have its starting weights."""
    adapted = lora.has_adapters(of.model)
    model = of.copy_model(None if adapted else frozen_dtype(settings, runtime.precision, reference=True))
    if adapted and source.base is None:  # new adapters add nothing yet
        lora.switch_off(model)
    return of.with_model(model.requires_grad_(False))


def critic_like(of: Policy) -> Scorer:
    model = of.copy_model()
    model = model if lora.has_adapters(model) else model.base_model
    return Scorer(model, of.tokenizer, of.name, of.autocast, layout=of.layout)


def critic(source: ModelSource, of: Policy, max_length: int, settings: ModelSettings, runtime: Runtime) -> Scorer:
    """A critic values the policy's tokens one by one, so it must read them as the policy does."""
    tokenizer, context = source.tokenizer(), context_length(source.config())
    templates = tokenizer.chat_template, of.tokenizer.chat_template
    if tokenizer.get_vocab() != of.tokenizer.get_vocab():
        raise InputError(f"{source.key}: {source.name} has another vocabulary than the policy")
    if all(templates) and templates[0] != templates[1]:
        raise InputError(f"{source.key}: {source.name} has another chat template than the policy")
    if context is not None and context < max_length:
        raise InputError(f"{source.key}: {source.name} takes {context} tokens, and data.max_length is {max_length}")
    if is_classifier(source):
        return classifier(source, of.tokenizer, settings, runtime)
    model = _trainable(source, CAUSAL if source.base else BACKBONE, settings, runtime)
    return _scorer(model, source, of.tokenizer, runtime)


def _scorer(model: Any, source: ModelSource, tokenizer: Any, runtime: Runtime, ending: Sequence[int] = ()) -> Scorer:
    scorer = Scorer(model, tokenizer, source.name, runtime.autocast, ending=ending)
    if (source.folder / scalar_head.FILE).exists():  # an earlier run's
        with source.reading("the head"):
            scorer.head.load(source.folder)
    return scorer


def classifier(
    source: ModelSource, tokenizer: Any, settings: ModelSettings, runtime: Runtime, ending: Sequence[int] = ()
) -> Scorer:
    """A scorer that transformers can load again as a sequence classifier."""
    if is_classifier(source) and (labels := source.config().num_labels) != 1:
        raise InputError(f"{source.key}: {source.name} has {labels} outputs, and a model to train must have one")
    model = _trainable(source, CLASSIFIER, settings, runtime, num_labels=1)
    if not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise InputError(f"{source.key}: {source.name} is not a causal model with a linear `score` head")
    if settings.lora.rank:
        model.score.float().requires_grad_(True)
    mark_padding(model, tokenizer)
    return _scorer(model, source, tokenizer, runtime, ending)


def mark_padding(model: Any, tokenizer: Any) -> None:
    """transformers reads a score at the last token that is not padding. Ours is at the end token, so that is none."""
    distinct = tokenizer.pad_token_id != tokenizer.eos_token_id and str(tokenizer.pad_token) not in str(
        tokenizer.chat_template
    )
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id if distinct else None


def frozen_classifier(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """A trained sequence classifier, with its adapters merged if it has some."""
    options: dict[str, Any] = {} if is_classifier(source) else {"num_labels": 1}
    model, missing = source.weights(CLASSIFIER, dtype, device, **options)
    model = lora.adapt(model, source, LoraSettings())
    if source.base and (source.folder / scalar_head.FILE).exists() and hasattr(model, "score"):
        with source.reading("the head"):
            scalar_head.ScalarHead(model.score).load(source.folder)
        mark_padding(model, source.tokenizer())
        missing = {name for name in missing if not name.startswith("score.")}
    elif source.base:  # peft keeps a trained head inside the adapter
        kept = json.loads((source.folder / ADAPTER_CONFIG).read_text("utf-8")).get("modules_to_save") or ()
        missing = {name for name in missing if name.split(".")[0] not in kept}
    if missing:
        raise InputError(
            f"{source.key}: {source.name} has no trained weights for {min(missing)}, so its scores would be random"
        )
    return model.requires_grad_(False)


def merge(source: ModelSource, destination: Path) -> None:
    """Write the adapter `source` and its base as one stock model. In float32, since bf16 rounds small changes away."""
    cpu = torch.device("cpu")
    if (source.folder / scalar_head.FILE).exists():
        model = frozen_classifier(source, torch.float32, cpu)
    else:
        model = lora.adapt(source.weights(CAUSAL, torch.float32, cpu)[0], source, LoraSettings())
    with quiet_transformers():
        save_model(model, model.state_dict(), destination)
        source.tokenizer().save_pretrained(destination)
    for path in [*source.processor_files(), *source.folder.glob("generation_config.json")]:
        shutil.copyfile(path, destination / path.name)
