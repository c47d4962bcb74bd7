"""From settings to policies and scorers that are ready to run."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from minirl import console
from minirl.errors import InputError
from minirl.models import adapters, head, kernels
from minirl.models.loading import ADAPTER_CONFIG, Source, context_length, quiet_transformers, save_model
from minirl.models.policy import Policy
from minirl.models.scorer import Scorer
from minirl.runtime import AUTOCAST, Runtime
from minirl.settings import LoraSettings, ModelSettings

CAUSAL, CLASSIFIER, BACKBONE = "AutoModelForCausalLM", "AutoModelForSequenceClassification", "AutoModel"
_COARSE_LOGITS = 128  # from here on, neighbouring bf16 numbers are a whole nat apart


def frozen_dtype(settings: ModelSettings, precision: str, *, twin: bool = False) -> torch.dtype:
    """Autocast would cast float32 weights in every pass. A policy's `twin` keeps them, so that KL starts at 0."""
    half = settings.frozen_precision == "bf16" or precision == "bf16" or (precision in AUTOCAST and not twin)
    return AUTOCAST.get(precision, torch.bfloat16) if half else torch.float32


def is_classifier(source: Source) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in source.config().architectures or ())


def _trainable(source: Source, kind: str, settings: ModelSettings, runtime: Runtime, **options: Any) -> Any:
    dtype = frozen_dtype(settings, runtime.precision) if settings.lora.rank else runtime.dtype
    model, missing = source.weights(kind, dtype, runtime.device, nf4=settings.quantize == "nf4", **options)
    if lacking := sorted(name for name in missing if not name.startswith("score.")):
        raise InputError(f"{source.key}: {source.name} has no weights for {lacking[0]}, so it is not a model to train")
    if settings.quantize == "nf4" and adapters.has_fused_experts(model):
        console.warn(f"model.quantize: bitsandbytes leaves the experts of {source.name} as they are")
    model = adapters.adapt(model, source, settings.lora)
    kernels.use_fast_kernels(model)
    return model


def policy(source: Source, tokenizer: Any, settings: ModelSettings, runtime: Runtime) -> Policy:
    if is_classifier(source):
        raise InputError(f"{source.key}: {source.name} is a sequence classifier, not a causal language model")
    loaded = Policy(_trainable(source, CAUSAL, settings, runtime), tokenizer, source.name, runtime.autocast)
    loaded.companions = source.companions()
    if loaded.shaping is None and loaded.is_half() and (size := loaded.logit_size()) >= _COARSE_LOGITS:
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


def reference(of: Policy, source: Source, settings: ModelSettings, runtime: Runtime) -> Policy:
    """A frozen copy of a policy that has not been trained yet."""
    twin, lora = copy.copy(of), adapters.has_adapters(of.model)
    twin.model = of.copy_model(None if lora else frozen_dtype(settings, runtime.precision, twin=True))
    twin.value_head = None
    if lora and source.base is None:  # new adapters add nothing yet
        adapters.switch_off(twin.model)
    twin.model.requires_grad_(False)
    return twin


def critic_like(of: Policy) -> Scorer:
    model = of.copy_model()
    model = model if adapters.has_adapters(model) else model.base_model
    return Scorer(model, of.tokenizer, of.name, of.autocast, of.layout)


def critic(source: Source, of: Policy, max_length: int, settings: ModelSettings, runtime: Runtime) -> Scorer:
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


def _scorer(model: Any, source: Source, tokenizer: Any, runtime: Runtime) -> Scorer:
    scorer = Scorer(model, tokenizer, source.name, runtime.autocast)
    if (source.folder / head.FILE).exists():  # an earlier run's
        with source.reading("the head"):
            scorer.head.load(source.folder)
    return scorer


def classifier(source: Source, tokenizer: Any, settings: ModelSettings, runtime: Runtime) -> Scorer:
    """A scorer that transformers can load again as a sequence classifier."""
    if is_classifier(source) and (labels := source.config().num_labels) != 1:
        raise InputError(f"{source.key}: {source.name} has {labels} outputs, and a model to train must have one")
    model = _trainable(source, CLASSIFIER, settings, runtime, num_labels=1)
    if not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise InputError(f"{source.key}: {source.name} is not a causal model with a linear `score` head")
    if settings.lora.rank:
        model.score.float().requires_grad_(True)
    mark_padding(model, tokenizer)
    return _scorer(model, source, tokenizer, runtime)


def mark_padding(model: Any, tokenizer: Any) -> None:
    """transformers reads a score at the last token that is not padding. Ours is at the end token, so that is none."""
    distinct = tokenizer.pad_token_id != tokenizer.eos_token_id and str(tokenizer.pad_token) not in str(
        tokenizer.chat_template
    )
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id if distinct else None


def frozen_classifier(source: Source, dtype: torch.dtype, device: torch.device) -> Any:
    """A trained sequence classifier, with its adapters merged if it has some."""
    options: dict[str, Any] = {} if is_classifier(source) else {"num_labels": 1}
    model, missing = source.weights(CLASSIFIER, dtype, device, **options)
    model = adapters.adapt(model, source, LoraSettings())
    if source.base and (source.folder / head.FILE).exists() and hasattr(model, "score"):
        with source.reading("the head"):
            head.Head(model.score).load(source.folder)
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


def merge(source: Source, destination: Path) -> None:
    """Write the adapter `source` and its base as one stock model. In float32, since bf16 rounds small changes away."""
    cpu = torch.device("cpu")
    if (source.folder / head.FILE).exists():
        model = frozen_classifier(source, torch.float32, cpu)
    else:
        model = adapters.adapt(source.weights(CAUSAL, torch.float32, cpu)[0], source, LoraSettings())
    with quiet_transformers():
        save_model(model, model.state_dict(), destination)
        source.tokenizer().save_pretrained(destination)
    for path in [*source.companions(), *source.folder.glob("generation_config.json")]:
        shutil.copyfile(path, destination / path.name)
