"""The one way to load a model, `load_model`, with its copies, checks and merges.

`stock_model` is its lower half, and gives what transformers and peft alone would.
"""

import contextlib
import copy
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

import psutil
import torch
from torch import nn

from minirl import console
from minirl.config.job import Uses
from minirl.config.settings import ModelSettings
from minirl.errors import InputError
from minirl.models import experts, families, lora, quantization, selfcheck, sharding, streaming, vocabulary
from minirl.models.families import CLASSIFIER
from minirl.models.fast_layers import use_fast_layers
from minirl.models.layers import all_layers
from minirl.models.network import ImageUse, Network
from minirl.models.policy import Policy
from minirl.models.saving import Extras, processor_files, record_base, save_model, unloaded_tensors
from minirl.models.scorer import Classifier, Embedder, ScalarHead, Scorer
from minirl.models.source import GENERATION_CONFIG, HEAD, ModelSource, Role, context_length, quiet_transformers
from minirl.models.vocabulary import TokenUse
from minirl.runtime import AUTOCAST, Runtime

_TRAINED_ROLES = "policy", "reward", "critic"
_COARSE_LOGITS = 128  # from here on, neighbouring bf16 numbers are a whole nat apart


class _Options(TypedDict, total=False):
    """The keyword arguments of `load_model`, for its overloads."""

    tokenizer: Any
    tokens: TokenUse
    temperature: float
    ending: Sequence[int]
    images: ImageUse | None


@overload
def load_model(
    source: ModelSource,
    role: Literal["policy", "teacher"],
    runtime: Runtime,
    settings: ModelSettings,
    **options: Unpack[_Options],
) -> Policy: ...
@overload
def load_model(
    source: ModelSource,
    role: Literal["reward", "critic"],
    runtime: Runtime,
    settings: ModelSettings,
    **options: Unpack[_Options],
) -> Scorer: ...
@overload
def load_model(
    source: ModelSource,
    role: Literal["classifier"],
    runtime: Runtime,
    settings: ModelSettings,
) -> Classifier: ...
@overload
def load_model(
    source: ModelSource,
    role: Literal["encoder"],
    runtime: Runtime,
    settings: ModelSettings,
) -> Embedder: ...
def load_model(
    source: ModelSource,
    role: Role,
    runtime: Runtime,
    settings: ModelSettings,
    *,
    tokenizer: Any = None,
    tokens: TokenUse = TokenUse(),  # noqa: B008
    temperature: float = 1.0,
    ending: Sequence[int] = (),
    images: ImageUse | None = None,
) -> Policy | Scorer | Classifier | Embedder:
    """Return the model of `source`, ready to run in its `role`.

        policy      a `Policy` that trains
        reward      a `Scorer` that trains, and that transformers can load again as a classifier
        critic      a `Scorer` that trains
        teacher     a frozen `Policy`, which can read all ids below `tokens.size`
        classifier  a frozen reward model, as a `Classifier`
        encoder     a frozen `Embedder`

    `tokenizer` is by default the source's own. `temperature` is a policy's, and `ending` a
    scorer's: the tokens that close a turn of a chat. With `images`, its passes may hold some.
    """
    if role == "encoder":  # it runs once, as it is, and needs none of the steps below
        if source.loads_encoders_whole:
            model, _, _ = stock_model(source, role, torch.float32, runtime.device)
        else:
            model, _ = source.weights(source.auto_class(role), torch.float32, runtime.device)
        return Embedder(model, tokenizer or source.tokenizer())

    # Load the weights. A saved adapter is merged into them, unless LoRA is to continue it.
    trains = role in _TRAINED_ROLES
    with_lora = trains and settings.lora.rank > 0
    trains_in_full = trains and not with_lora
    dtype = runtime.dtype if trains_in_full else frozen_dtype(settings, runtime.precision)
    nf4 = with_lora and settings.quantize == "nf4"
    auto_class = source.auto_class(role)
    shard = settings.shard and runtime.world_size > 1 and _can_be_sharded(source, role)
    model, extras, adapter = stock_model(source, role, dtype, runtime.device, nf4=nf4, shard=shard, merge=not with_lora)
    if trains:
        _report_quantization(source, model, settings)
    if tokenizer is None:
        tokenizer = source.tokenizer()

    # Grow the vocabulary.
    known = vocabulary.size(model)
    if role == "teacher":
        _grow(model, tokens.size)
    elif trains and source.embeddings_needed(model, tokens) > known:
        _grow(model, tokens.size)
        console.note(f"{source.name}: the embeddings grow from {known:,} to the tokenizer's {tokens.size:,} tokens")

    # Settle which weights train. The faster layers are then proved for exactly those gradients.
    if with_lora:
        _add_lora(source, model, adapter, settings)
    if trains:
        source.freeze(model, settings.train_vision)
    else:
        model.requires_grad_(False)
    use_fast_layers(model, source.name, gradients=trains)
    experts.use_grouped_products(model, source.name)

    # Beside LoRA, the rows of new and untrained tokens train too.
    if with_lora:
        new = {*tokens.new, *range(known, vocabulary.size(model))}
        if adapter:
            new |= adapter.tokens
        ids = source.token_rows(model, auto_class, new, tokens.markup)
        if ids:
            vocabulary.attach(model, ids)
        if ids and adapter:
            adapter.assign_token_rows()

    # Wrap the model. Each wrapper proves its fast paths against the model's own forward pass.
    name = source.name
    autocast = runtime.autocast
    if role == "classifier":
        return Classifier(model, tokenizer, name, autocast)
    if role == "teacher":
        teacher = Policy(model, tokenizer, name, autocast, temperature=temperature)
        teacher.take_images(images)
        if known < tokens.size:  # it reads the ids that it has grown by, and never predicts them
            teacher.vocab = known
        return teacher
    if role == "policy":
        policy = Policy(model, tokenizer, name, autocast, temperature=temperature, extras=extras)
        policy.take_images(images)
        _warn_of_coarse_logits(policy)
        return policy
    if auto_class == CLASSIFIER:
        _require_score(source, model)
        if with_lora:  # peft has frozen the head with the rest of the base
            model.score.float().requires_grad_(True)
        _set_pad_token(model, tokenizer)
    scorer = Scorer(model, tokenizer, name, autocast, ending=ending, extras=extras)
    scorer.take_images(images)
    if source.optional_file(HEAD):  # an earlier run's
        with source.reading("the head"):
            scorer.head.load(source.folder)
    return scorer


def stock_model(
    source: ModelSource,
    role: Role,
    dtype: torch.dtype,
    device: torch.device,
    *,
    nf4: bool = False,
    shard: bool = False,
    merge: bool = True,
) -> tuple[Any, Extras, lora.SavedAdapter | None]:
    """Return the transformers model for `role`, its checkpoint's extras, and an unmerged adapter.

    If the source is an adapter, it is merged into the model. Without `merge`, it is returned for
    the caller to continue.
    """
    auto_class = source.auto_class(role)
    if source.base and merge:
        _check_quantization(source)
    options: dict[str, Any] = {}
    if auto_class == CLASSIFIER:
        has_own_labels = role == "classifier" and families.has_classifier_weights(source.config())
        if not has_own_labels:
            options["num_labels"] = 1
    model, report = source.weights(auto_class, dtype, device, nf4=nf4, shard=shard, **options)
    files = processor_files(source)
    # Under LoRA only adapters are saved, so the base's unloaded tensors need no room.
    tensors = unloaded_tensors(source, model, report) if merge else {}

    adapter = None
    if source.base:
        adapter = source.adapter(model)
        _grow(model, adapter.vocabulary_size())
        _take_generation_config(source, model)
    if adapter and merge:
        with lora.using_peft(), source.reading("the adapter"):
            model = adapter.merge(dtype)
        adapter = None

    missing = set(report["missing_keys"])
    if role == "classifier" and source.base:
        missing -= _load_adapters_head(source, model, missing)
    _check_missing(source, role, missing)
    return model, Extras(files, tensors), adapter


def frozen_dtype(settings: ModelSettings, precision: str, *, reference: bool = False) -> torch.dtype:
    """Return the dtype of weights that do not train.

    That is half precision under autocast, which would else cast them in every pass. The `reference`
    keeps the policy's float32 all the same, so that the KL divergence starts at exactly 0.
    """
    asked_for_half = settings.frozen_precision == "bf16" or precision == "bf16"
    if asked_for_half or (precision in AUTOCAST and not reference):
        return AUTOCAST.get(precision, torch.bfloat16)
    return torch.float32


# The steps of loading


def _can_be_sharded(source: ModelSource, role: Role) -> bool:
    """Return False for a frozen model that is quantised or names no layers. A trained one is refused then."""
    if role in _TRAINED_ROLES:
        return True
    is_packed = quantization.method(source.config()) not in (None, quantization.MXFP4, "fp8")
    return not is_packed and bool(all_layers(skeleton(source, source.auto_class(role))))


def _grow(model: Any, rows: int) -> None:
    with quiet_transformers():
        vocabulary.grow(model, rows)


def _take_generation_config(source: ModelSource, model: Any) -> None:
    """Give the model the stop tokens that its adapter was trained with."""
    import transformers

    if model.can_generate() and source.optional_file(GENERATION_CONFIG):
        with source.reading("the generation config"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)


def _load_adapters_head(source: ModelSource, model: Any, missing: set[str]) -> set[str]:
    """Load a classifier's head from beside its adapter. Return which `missing` weights it has."""
    if source.optional_file(HEAD) and hasattr(model, "score"):
        with source.reading("the head"):
            ScalarHead(model.score).load(source.folder)
        _set_pad_token(model, source.tokenizer())
        return {name for name in missing if name.startswith("score.")}
    # peft keeps a trained head inside the adapter, so merging has loaded it.
    saved_whole = source.adapter_config.get("modules_to_save") or ()
    return {name for name in missing if name.split(".")[0] in saved_whole}


def _check_missing(source: ModelSource, role: Role, missing: set[str]) -> None:
    """Refuse a model whose files lack weights, which transformers has drawn at random."""
    if role in _TRAINED_ROLES:  # a scorer's head may be new
        missing = {name for name in missing if not name.startswith("score.")}
    if role == "encoder":  # an embedding is made of the hidden states alone
        missing = {name for name in missing if not name.startswith("pooler.")}
    if not missing:
        return
    first = min(missing)
    if role == "classifier":
        raise source.error(f"has no trained weights for {first}, so its scores would be random")
    if role in ("teacher", "encoder"):
        raise source.error(f"has no weights for {first}, so its output would be random")
    raise source.error(f"has no weights for {first}, so it is not a model to train")


def _report_quantization(source: ModelSource, model: Any, settings: ModelSettings) -> None:
    """Tell the user where a model that trains has more bits than they may expect."""
    method = quantization.method(source.config())
    is_packed = quantization.has_packed_experts(model)
    if method in quantization.DEQUANTIZED_ON_LOAD and not is_packed:
        console.note(f"{source.name} is quantised with {method}. It is dequantised, and is saved so")
    if settings.quantize == "nf4" and families.has_fused_experts(model) and not is_packed:
        console.warn(f"model.quantize: the experts of {source.name} are left as they are")


def _add_lora(source: ModelSource, model: Any, adapter: lora.SavedAdapter | None, settings: ModelSettings) -> None:
    """Continue the saved `adapter` if there is one, and else add new adapters."""
    if adapter:
        with lora.using_peft(), source.reading("the adapter"):
            adapter.resume(settings.lora)
    else:
        source.add_adapters(model, settings)
    record_base(model, source.base or source)


def _warn_of_coarse_logits(policy: Policy) -> None:
    """Warn where the model's own head rounds its logits. The tiled head keeps them in float32."""
    if policy.logit_transform is not None or not policy.is_half():
        return
    size = policy.logit_size()
    if size >= _COARSE_LOGITS:
        console.warn(
            f"{policy.name} has logits of about {size:,.0f}, which its own head rounds too "
            "coarsely in half precision to give its log-probs. "
            "Set model.precision=fp32 and leave model.frozen_precision at auto"
        )


def _require_score(source: ModelSource, model: Any) -> None:
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise source.error("is not a causal model with a linear `score` head")


def _set_pad_token(model: Any, tokenizer: Any) -> None:
    """Name a pad token in a classifier's config only if no text can end in it.

    transformers reads a score at the last token that is not padding, and minirl trains the score
    at the very last token. So neither the end token nor one of the template's may count as padding.
    """
    pad = tokenizer.pad_token_id
    is_distinct = pad not in (None, tokenizer.eos_token_id)
    in_template = str(tokenizer.pad_token) in str(tokenizer.chat_template)
    usable = is_distinct and not in_template and pad < vocabulary.size(model)
    model.config.get_text_config().pad_token_id = pad if usable else None


# What is made of a loaded model


def add_end_tokens(model: Any, ends: list[int]) -> None:
    """Add `ends` to the model's stop tokens, so that it ends its turns outside minirl too."""
    known = model.generation_config.eos_token_id
    if known is None:
        known = []
    elif isinstance(known, int):
        known = [known]
    if set(ends) - set(known):
        model.generation_config.eos_token_id = list(dict.fromkeys([*known, *ends]))


def frozen_copy(policy: Policy, source: ModelSource, settings: ModelSettings, runtime: Runtime) -> Policy:
    """Return a copy that never trains. The policy must still have the weights of its `source`."""
    if lora.has_adapters(policy.model):
        model = policy.copy_model()
        if source.base is None:  # new adapters add nothing yet
            lora.switch_off(model)
    else:
        model = policy.copy_model(frozen_dtype(settings, runtime.precision, reference=True))
    return policy.with_model(model.requires_grad_(False))


def critic_like(policy: Policy) -> Scorer:
    """Return a critic that starts as a copy of the policy."""
    model = policy.copy_model()
    if not lora.has_adapters(model):  # an adapter's names are those of the whole class
        model = model.base_model
    critic = Scorer(model, policy.tokenizer, policy.name, policy.autocast, layout=policy.layout)
    critic.tower = policy.tower
    return critic


def is_large(model: Any) -> bool:
    """Return whether the model would take over half of the host's memory in float32."""
    return 4 * sum(weight.numel() for weight in model.parameters()) > psutil.virtual_memory().total / 2


def fitting_in_memory(source: ModelSource, scratch: Path) -> contextlib.AbstractContextManager:
    """Return a context for loading the model on the host, in which a large one lies on the disk of `scratch`."""
    role: Role = "classifier" if source.is_classifier() else "policy"
    if is_large(skeleton(source, source.auto_class(role))):
        return streaming.mapped_as_read(scratch)
    return contextlib.nullcontext()


def merge(source: ModelSource, destination: Path) -> None:
    """Write the adapter `source` and its base as one stock model.

    It is merged in float32, since bf16 would round small changes away.
    """
    role: Role = "classifier" if source.file(HEAD) else "policy"
    with fitting_in_memory(source, destination):
        model, extras, _ = stock_model(source, role, torch.float32, torch.device("cpu"))
    state = model.state_dict() | extras.tensors
    # transformers copies the weights that it saves under other names, so a large model goes a layer at a time.
    pieces = sharding.by_layer(state) if is_large(model) else [list(state)]
    first, *more = [{name: state[name] for name in names} for names in pieces]
    save_model(model, first, destination, more)
    source.tokenizer().save_pretrained(destination)
    extras.write_files(destination)
    generation_config = source.file(GENERATION_CONFIG)
    if generation_config:
        shutil.copyfile(generation_config, destination / GENERATION_CONFIG)


def merge_from_memory(scorer: Network, destination: Path) -> None:
    """Write a loaded model that is neither quantised nor sharded, as `merge` would.

    What has become of its base's files since it was loaded then does not matter.
    """
    # deepcopy takes these in place of the weights, so the device never holds a second copy.
    on_cpu = {}
    for weight in scorer.model.parameters():
        on_cpu[id(weight)] = nn.Parameter(weight.detach().to("cpu", torch.float32, copy=True))
    model = copy.deepcopy(scorer.model, on_cpu).cpu()
    lora.merge_in_place(model)
    save_model(model, model.state_dict(), destination)
    scorer.tokenizer.save_pretrained(destination)
    scorer.extras.write_files(destination)


# What can be known and checked without weights


def skeleton(source: ModelSource, auto_class: str, **options: Any) -> Any:
    """Return the model on the meta device, with shapes and no numbers."""
    import transformers

    loader = getattr(transformers, auto_class)
    trust = source.trust_remote_code
    with source.reading("the shape"), torch.device("meta"):
        return loader.from_config(source.config(), trust_remote_code=trust, **options)


def embeddings(source: ModelSource) -> float:
    """Return how many tokens the model has embeddings for, or infinity if its config cannot say."""
    if source.base:  # an adapter may bring more
        return math.inf
    return getattr(source.config().get_text_config(), "vocab_size", None) or math.inf


def check_kind(source: ModelSource, settings: ModelSettings, uses: Uses) -> str:
    """Check a run's starting model as far as its config shows, and return its auto class."""
    _check_quantization(source, settings)
    source.check_causal()
    if settings.train_vision != "none" and source.processor_loader({}) is None:
        raise InputError(f"model.train_vision: {source.name} reads text alone")
    is_scorer = uses.reward_model or source.is_classifier()
    return source.auto_class("reward" if is_scorer else "policy")


def check_all(source: ModelSource, settings: ModelSettings, uses: Uses) -> None:
    """Check, for `minirl check`, also what a run would find out only as it loads the model."""
    auto_class = check_kind(source, settings, uses)
    model = skeleton(source, auto_class)
    if auto_class == CLASSIFIER:
        _require_score(source, model)
    # Without numbers, a pass ends in a RuntimeError where it first looks at one. An input that the
    # model lacks is missed before that.
    ids = torch.ones((1, 8), dtype=torch.long, device="meta")
    with (
        contextlib.suppress(RuntimeError),
        selfcheck.text_alone(f"{source.key}: {source.name}"),
        quiet_transformers(),
        torch.no_grad(),
    ):
        model.eval()(input_ids=ids, use_cache=False)
    if settings.lora.rank and source.base is None:
        source.add_adapters(model, settings)


def check_vocabulary(source: ModelSource, tokenizer: Any, max_length: int, may_lack: Sequence[str] = ()) -> None:
    """Refuse a model that cannot read the rows of the policy's `tokenizer`. It may know more."""
    differing = tokenizer.get_vocab().items() - source.tokenizer().get_vocab().items()
    lacking = [(token_id, token) for token, token_id in differing if token not in may_lack]
    if lacking:
        token_id, token = min(lacking)
        raise source.error(
            "has another vocabulary than the policy, so it cannot read its tokens. "
            f"They first differ at token {token_id}, {token!r}"
        )
    context = context_length(source.config())
    if context is not None and context < max_length:
        raise source.error(f"takes {context} tokens, and data.max_length is {max_length}")


def check_critic(source: ModelSource, tokenizer: Any, max_length: int, settings: ModelSettings) -> None:
    """Refuse a critic that cannot train, or cannot read the policy's tokens as the policy does."""
    _check_quantization(source, settings)
    check_vocabulary(source, tokenizer, max_length, settings.add_tokens)
    template = source.tokenizer().chat_template
    if template and tokenizer.chat_template and template != tokenizer.chat_template:
        raise source.error("has another chat template than the policy")


def _check_quantization(source: ModelSource, settings: ModelSettings | None = None) -> None:
    """Refuse a checkpoint that cannot train under `settings` or, without them, take a merge."""
    method = quantization.method(source.config())
    if method is None:
        return
    quantised = f"{(source.base or source).name} is quantised with {method}"
    if method not in (quantization.FOUR_BITS, *quantization.DEQUANTIZED_ON_LOAD):
        raise InputError(
            f"{source.key}: {quantised}, which minirl cannot train or merge adapters into. "
            "Start from the unquantised model, with model.quantize=nf4 if it is too large"
        )
    if settings is None:
        return
    if method in quantization.DEQUANTIZED_ON_LOAD and not (method == quantization.INT8 and settings.shard):
        if settings.quantize != "none" and method != quantization.MXFP4:
            raise InputError(f"model.quantize: {quantised} already")
    elif settings.shard:
        raise InputError(f"model.shard: {quantised}, and such weights cannot be sharded")
    elif not settings.lora.rank and source.base is None:  # merging an adapter would dequantise it
        raise InputError(f"{source.key}: {quantised}, and such weights cannot train. Set model.lora.rank")
