"""From settings to policies and scorers that are ready to run."""

import contextlib
import copy
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from minirl import console
from minirl.config.job import Uses
from minirl.config.settings import ModelSettings
from minirl.errors import InputError
from minirl.models import families, fast_layers, lora, quantization, scorer, selfcheck, vocabulary
from minirl.models.adapters import SavedAdapter
from minirl.models.families import BACKBONE, CLASSIFIER, is_classifier
from minirl.models.network import Network
from minirl.models.policy import Policy
from minirl.models.saving import Extras, save_model
from minirl.models.scorer import Scorer
from minirl.models.source import GENERATION_CONFIG, HEAD, ModelSource, context_length, quiet_transformers
from minirl.models.vocabulary import TokenUse
from minirl.runtime import AUTOCAST, Runtime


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
        vocabulary.attach(model, ids)
    for layer, (own, rows) in saved.rows.items() if saved else ():
        vocabulary.assign(model.get_submodule(layer), own, rows)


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
    check_quantization(source, settings)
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


_COARSE_LOGITS = 128  # from here on, neighbouring bf16 numbers are a whole nat apart
_AS_IT_IS = TokenUse()


def frozen_dtype(settings: ModelSettings, precision: str, *, reference: bool = False) -> torch.dtype:
    """Autocast would cast float32 weights in every pass. The `reference` keeps them, so that KL starts at 0."""
    half = settings.frozen_precision == "bf16" or precision == "bf16" or (precision in AUTOCAST and not reference)
    return AUTOCAST.get(precision, torch.bfloat16) if half else torch.float32


def _trainable(
    source: ModelSource, kind: str, settings: ModelSettings, runtime: Runtime, tokens: TokenUse, **options: Any
) -> Loaded:
    dtype = frozen_dtype(settings, runtime.precision) if settings.lora.rank else runtime.dtype
    return trainable(source, kind, settings, dtype, runtime.device, tokens, **options)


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
    model, missing, _ = plain(source, families.language_model(source), dtype, runtime.device)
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
    check_quantization(source, settings)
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
    loaded: Loaded, source: ModelSource, tokenizer: Any, runtime: Runtime, ending: Sequence[int] = ()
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


def frozen_classifier(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Loaded:
    """A trained sequence classifier, with its adapters merged if it has some."""
    options: dict[str, Any] = {} if families.has_classifier_weights(source) else {"num_labels": 1}
    model, missing, extras = plain(source, CLASSIFIER, dtype, device, **options)
    if source.base and source.companion(HEAD) and hasattr(model, "score"):
        with source.reading("the head"):
            scorer.ScalarHead(model.score).load(source.folder)
        mark_padding(model, source.tokenizer())
        missing = {name for name in missing if not name.startswith("score.")}
    elif source.base:  # peft keeps a trained head inside the adapter
        kept = source.adapter_config.get("modules_to_save") or ()
        missing = {name for name in missing if name.split(".")[0] not in kept}
    if missing:
        raise InputError(
            f"{source.key}: {source.name} has no trained weights for {min(missing)}, so its scores would be random"
        )
    return Loaded(model.requires_grad_(False), missing, extras)


def merge(source: ModelSource, destination: Path) -> None:
    """Write the adapter `source` and its base as one stock model. In float32, since bf16 rounds small changes away."""
    cpu = torch.device("cpu")
    if source.file(HEAD):
        model, _, extras = frozen_classifier(source, torch.float32, cpu)
    else:
        model, _, extras = plain(source, families.language_model(source), torch.float32, cpu)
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
