"""From settings to policies and scorers that are ready to run."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from minirl.config.settings import ModelSettings
from minirl.core import console
from minirl.core.errors import InputError
from minirl.core.runtime import AUTOCAST, Runtime
from minirl.models import families, fast_layers, loading, lora, scalar_head, vocabulary
from minirl.models.families import BACKBONE, CLASSIFIER, is_classifier
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.pretrained import GENERATION_CONFIG, HEAD, ModelSource, context_length
from minirl.models.saving import save_model
from minirl.models.scorer import Scorer
from minirl.models.vocabulary import TokenUse

_COARSE_LOGITS = 128  # from here on, neighbouring bf16 numbers are a whole nat apart
_AS_IT_IS = TokenUse()


def frozen_dtype(settings: ModelSettings, precision: str, *, reference: bool = False) -> torch.dtype:
    """Autocast would cast float32 weights in every pass. The `reference` keeps them, so that KL starts at 0."""
    half = settings.frozen_precision == "bf16" or precision == "bf16" or (precision in AUTOCAST and not reference)
    return AUTOCAST.get(precision, torch.bfloat16) if half else torch.float32


def _trainable(
    source: ModelSource, kind: str, settings: ModelSettings, runtime: Runtime, tokens: TokenUse, **options: Any
) -> loading.Loaded:
    dtype = frozen_dtype(settings, runtime.precision) if settings.lora.rank else runtime.dtype
    return loading.trainable(source, kind, settings, dtype, runtime.device, tokens, **options)


def policy(
    source: ModelSource,
    tokenizer: Any,
    settings: ModelSettings,
    runtime: Runtime,
    temperature: float = 1.0,
    tokens: TokenUse = _AS_IT_IS,
) -> Policy:
    model, _, extras = _trainable(source, families.language_model(source), settings, runtime, tokens)
    loaded = Policy(model, tokenizer, source.name, runtime.autocast, temperature=temperature, extras=extras)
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


def check_vocabulary(source: ModelSource, tokenizer: Any, max_length: int, may_lack: Sequence[str] = ()) -> None:
    """For a model that is to read the policy's tokens, which `tokenizer` makes. It may know further ones."""
    lacking = tokenizer.get_vocab().items() - source.tokenizer().get_vocab().items()
    if unlike := sorted((id, token) for token, id in lacking if token not in may_lack):
        raise InputError(
            f"{source.key}: {source.name} has another vocabulary than the policy, so it cannot read its tokens. "
            f"They first differ at token {unlike[0][0]}, {unlike[0][1]!r}"
        )
    if (context := context_length(source.config())) is not None and context < max_length:
        raise InputError(f"{source.key}: {source.name} takes {context} tokens, and data.max_length is {max_length}")


def frozen_model(
    source: ModelSource, tokenizer: Any, dtype: torch.dtype, runtime: Runtime, temperature: float, reads: int
) -> Policy:
    """Another language model, to score the policy's tokens. It can read `reads` ids, the policy's padding included."""
    model, missing, _ = loading.plain(source, families.language_model(source), dtype, runtime.device)
    if missing:
        raise InputError(
            f"{source.key}: {source.name} has no weights for {min(missing)}, so its output would be random"
        )
    known = vocabulary.size(model)
    vocabulary.grow(model, reads)
    fast_layers.use_fast_layers(model.requires_grad_(False), source.name, gradients=False)
    frozen = Policy(model, tokenizer, source.name, runtime.autocast, temperature=temperature)
    frozen.vocab = known if known < reads else None
    return frozen


def critic_like(of: Policy) -> Scorer:
    model = of.copy_model()
    model = model if lora.has_adapters(model) else model.base_model
    return Scorer(model, of.tokenizer, of.name, of.autocast, layout=of.layout)


def critic(
    source: ModelSource, of: Policy, max_length: int, settings: ModelSettings, runtime: Runtime, tokens: TokenUse
) -> Scorer:
    """A critic values the policy's tokens one by one, so it must read them as the policy does."""
    loading.check_quantization(source, settings)
    check_vocabulary(source, of.tokenizer, max_length, settings.add_tokens)
    templates = source.tokenizer().chat_template, of.tokenizer.chat_template
    if all(templates) and templates[0] != templates[1]:
        raise InputError(f"{source.key}: {source.name} has another chat template than the policy")
    if is_classifier(source):
        return classifier(source, of.tokenizer, settings, runtime, tokens)
    # An adapter's names, and the text part of an image-text model, are those of the whole class.
    whole = source.base or (families.class_name(source.config(), families.IMAGE_TEXT) and not source.pins.format_1)
    kind = families.language_model(source) if whole else BACKBONE
    return _scorer(_trainable(source, kind, settings, runtime, tokens), source, of.tokenizer, runtime)


def _scorer(
    loaded: loading.Loaded, source: ModelSource, tokenizer: Any, runtime: Runtime, ending: Sequence[int] = ()
) -> Scorer:
    scorer = Scorer(loaded.model, tokenizer, source.name, runtime.autocast, ending=ending, extras=loaded.extras)
    if source.companion(HEAD):  # an earlier run's
        with source.reading("the head"):
            scorer.head.load(source.folder)
    return scorer


def classifier(
    source: ModelSource,
    tokenizer: Any,
    settings: ModelSettings,
    runtime: Runtime,
    tokens: TokenUse,
    ending: Sequence[int] = (),
) -> Scorer:
    """A scorer that transformers can load again as a sequence classifier."""
    loaded = _trainable(source, families.classifier(source), settings, runtime, tokens, num_labels=1)
    families.require_score(loaded.model, source)
    if settings.lora.rank:
        loaded.model.score.float().requires_grad_(True)
    mark_padding(loaded.model, tokenizer)
    return _scorer(loaded, source, tokenizer, runtime, ending)


def mark_padding(model: Any, tokenizer: Any) -> None:
    """transformers reads a score at the last token that is not padding. Ours is at the end token, so that is none."""
    pad = tokenizer.pad_token_id
    distinct = pad not in (None, tokenizer.eos_token_id) and str(tokenizer.pad_token) not in str(
        tokenizer.chat_template
    )
    model.config.get_text_config().pad_token_id = pad if distinct and pad < vocabulary.size(model) else None


def frozen_classifier(source: ModelSource, dtype: torch.dtype, device: torch.device) -> loading.Loaded:
    """A trained sequence classifier, with its adapters merged if it has some."""
    options: dict[str, Any] = {} if families.has_classifier_weights(source) else {"num_labels": 1}
    model, missing, extras = loading.plain(source, CLASSIFIER, dtype, device, **options)
    if source.base and source.companion(HEAD) and hasattr(model, "score"):
        with source.reading("the head"):
            scalar_head.ScalarHead(model.score).load(source.folder)
        mark_padding(model, source.tokenizer())
        missing = {name for name in missing if not name.startswith("score.")}
    elif source.base:  # peft keeps a trained head inside the adapter
        kept = source.adapter_config.get("modules_to_save") or ()
        missing = {name for name in missing if name.split(".")[0] not in kept}
    if missing:
        raise InputError(
            f"{source.key}: {source.name} has no trained weights for {min(missing)}, so its scores would be random"
        )
    return loading.Loaded(model.requires_grad_(False), missing, extras)


def merge(source: ModelSource, destination: Path) -> None:
    """Write the adapter `source` and its base as one stock model. In float32, since bf16 rounds small changes away."""
    cpu = torch.device("cpu")
    if source.file(HEAD):
        model, _, extras = frozen_classifier(source, torch.float32, cpu)
    else:
        model, _, extras = loading.plain(source, families.language_model(source), torch.float32, cpu)
    save_model(model, model.state_dict() | extras.tensors, destination)
    source.tokenizer().save_pretrained(destination)
    extras.write_files(destination)
    if path := source.file(GENERATION_CONFIG):
        shutil.copyfile(path, destination / path.name)


def merge_from_memory(scorer: Network, destination: Path) -> None:
    """As `merge`, for a model that is neither quantised nor sharded. What became of its files does not matter."""
    weights = {
        id(p): torch.nn.Parameter(p.detach().to("cpu", torch.float32, copy=True)) for p in scorer.model.parameters()
    }
    model = copy.deepcopy(scorer.model, weights).cpu()
    lora.merge_in_place(model)
    save_model(model, model.state_dict(), destination)
    scorer.tokenizer.save_pretrained(destination)
    scorer.extras.write_files(destination)
