"""LoRA through peft. The adapters live inside the transformers model, with no wrapper around it."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from minirl import console
from minirl.config.settings import LoraSettings
from minirl.errors import InputError, first_line
from minirl.models import families, vocabulary
from minirl.models.adapters import SavedAdapter
from minirl.models.quantization import import_bitsandbytes
from minirl.models.source import ModelSource

_PLAIN = ".lora_A.weight", ".lora_B.weight"
_EXPERT_MATRICES = "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"


@contextlib.contextmanager
def _peft() -> Iterator[Any]:
    import_bitsandbytes()
    import peft

    with warnings.catch_warnings():  # all are as meant
        warnings.filterwarnings("ignore", "fan_in_fan_out|The PEFT config's `base_model")
        try:
            yield peft
        except ImportError as error:  # it looks for quantisation libraries, even where no layer needs them
            raise InputError(
                f"peft {peft.__version__} refuses a package that is installed beside it: {first_line(error)} "
                "Run `pip install --upgrade peft`, or uninstall that package"
            ) from error


def read(source: ModelSource, model: Any) -> SavedAdapter | None:
    if source.base is None:
        return None
    with _peft():
        return SavedAdapter(source, model)


def add(model: Any, source: ModelSource, settings: LoraSettings) -> None:
    """New adapters, which add nothing yet. `peft_config` on the model tells that it has some."""
    with _peft() as peft:
        experts = _of_experts(model, settings.targets)
        others = [target for target in settings.targets if target not in experts]
        layers = _targets(model, others, format_1=source.pins.format_1) if others or not experts else set()
        targets = _named(model, layers)
        if experts:  # peft takes their names for the parameters that they were fused into
            targets = [*(sorted(layers) if isinstance(targets, str) else targets), *experts]
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.new_alpha(), target_modules=targets)
        try:
            wrapped = peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"model.lora: {first_line(error)}") from error
        own = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        if peft.set_peft_model_state_dict(wrapped, own).unexpected_keys and not source.pins.format_1:
            raise InputError(
                f"model.lora: peft renames the adapters of {type(model).__name__} wrongly as it loads them, so they "
                "could not be used again. Set model.lora.rank=0"
            )
    _keep(model, wrapped, source)


def resume(model: Any, source: ModelSource, saved: SavedAdapter, settings: LoraSettings) -> None:
    """The adapters of `source`, to train on. Its token rows are left to the caller."""
    others = [name for name in saved.weights if not name.endswith(_PLAIN) and not source.pins.format_1]
    _check_continues(model, saved, settings, source)
    wrapped = _wrapped(model, source, saved)
    trained = (name.replace(".default", "") for name, weight in model.named_parameters() if weight.requires_grad)
    if others := [name for name in trained if not name.endswith(_PLAIN)] + others:
        raise InputError(
            f"{source.key}: the adapter trains {others[0]}, and only plain LoRA can be continued. "
            "With model.lora.rank=0 it is merged first"
        )
    assert source.base is not None
    _keep(model, wrapped, source.base)


def merged(model: Any, source: ModelSource, saved: SavedAdapter) -> Any:
    for layer, (ids, rows) in saved.rows.items():
        vocabulary.assign(model.get_submodule(layer), ids, rows)
    wrapped = _wrapped(model, source, saved)
    # A run of format 2 that started from such an adapter has trained a tied model, and goes on with that.
    untied = not (source.pins.format_2 and source.key == "model.name") and _untie_if_adapted(model)
    with source.reading("the adapter"):
        model = wrapped.merge_and_unload().requires_grad_(True)
    if untied:
        _tie_if_equal(model)
    vars(model).pop("peft_config", None)
    return model.eval()


def _untie_if_adapted(model: Any) -> bool:
    """Give a tied head its own matrix if either end has an adapter, which merging would put into both."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or not any(isinstance(end, BaseTunerLayer | AuxiliaryTrainingWrapper) for end in ends):
        return False
    shared = {id(weight) for weight in ends[0].parameters()}
    tied = [layer for layer in ends[1].modules() if id(layer._parameters.get("weight")) in shared]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    return bool(tied)


def _tie_if_equal(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight.equal(embedding.weight):
        head.weight = embedding.weight
        return
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def merge_in_place(model: Any) -> None:
    """For a model that is about to be saved, and not run again."""
    for name, layer in _adapted_layers(model).items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    vocabulary.merge(model)
    del model.peft_config


def _wrapped(model: Any, source: ModelSource, saved: SavedAdapter) -> Any:
    config, layers = saved.config, dict(model.named_modules())
    config.inference_mode = False
    if config.task_type != "SEQ_CLS" or model.get_output_embeddings() is not None:
        config.task_type = None
    # A short name could match layers of another part too, or a whole name those of another class.
    whole_names = saved.layers and saved.layers <= set(layers) and not getattr(config, "target_parameters", None)
    if whole_names and not source.pins.format_1:
        config.target_modules, config.exclude_modules = saved.layers, None
        config.layers_to_transform = config.layers_pattern = None
    with _peft() as peft, source.reading("the adapter"):
        wrapped = peft.get_peft_model(model, config)
        unplaced = saved.load_into(wrapped)
    lacking = [a[:-8] + "B.weight" for a in saved.weights if a.endswith(_PLAIN[0])]
    lacking += [b[:-8] + "A.weight" for b in saved.weights if b.endswith(_PLAIN[1])]
    if not saved.weights or (lacking := [name for name in lacking if name not in saved.weights]):
        raise InputError(f"{source.key}: the adapter {source.name} lacks {lacking[0] if lacking else 'weights'}")
    if unplaced:
        cause = f"{len(unplaced):,} tensors of the adapter {source.name} match nothing in {type(model).__name__}"
        if not source.pins.format_1:
            raise InputError(f"{source.key}: {cause}, such as {unplaced[0]}. Was it made for another model?")
        console.warn(f"{cause}. This run began without them, and goes on so. A new run would load them or stop")
    return wrapped


def _keep(model: Any, wrapped: Any, base: ModelSource) -> None:
    model.peft_config = wrapped.peft_config
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = base.location, base.commit
    model.eval()


def has_fused_experts(model: Any) -> bool:
    return any(p.dim() == 3 and "expert" in name for name, p in model.named_parameters())


def _of_experts(model: Any, targets: list[str]) -> list[str]:
    """Return the targets that name only the matrices of experts, which transformers 5 no longer has as layers."""
    layers = dict(model.named_modules())
    fused = [name for name in targets if name in _EXPERT_MATRICES and not _matching(layers, [name])]
    return fused if has_fused_experts(model) else []


def _targets(model: Any, wanted: list[str], *, format_1: bool) -> set[str]:
    """The whole names of the layers to adapt. Format 1 chose among those of the image part too."""
    from transformers.pytorch_utils import Conv1D

    layers = dict(model.named_modules()) if format_1 else families.text_modules(model)
    ends = {id(model.get_output_embeddings()), id(getattr(model, "score", None)), id(model.get_input_embeddings())}
    for target in wanted:
        if not (found := _matching(layers, [target])):
            raise InputError(f"model.lora.targets: the model has no layer named {target} that text passes through")
        if any(id(layers[name]) in ends for name in found):
            raise InputError(f"model.lora.targets: {target} is the embedding or the head, which take no adapters")
    if wanted:
        return _matching(layers, wanted)

    def owners(name: str) -> list[str]:
        """The classes of a layer and of the modules around it, from the inside."""
        return [type(model.get_submodule(name)).__name__, *(owners(name.rpartition(".")[0]) if name else ())]

    linear = {n: owners(n) for n, m in layers.items() if isinstance(m, nn.Linear | Conv1D) and id(m) not in ends}
    fused = has_fused_experts(model)  # peft would adapt those by building a second copy of them in every pass
    if format_1:
        inside = [name.rpartition(".")[2] for name, classes in linear.items() if "Attention" in classes[1]]
        return _matching(linear, inside) if fused else set(linear)
    return {
        name
        for name, (own, *around) in linear.items()
        if "Grouped" not in own  # it is several matrices
        and not (name.endswith((".out_proj", ".dt_proj")) and re.search("Mamba|Mixer", around[0]))  # never called
        # In a mixture of experts, peft takes any `gate_proj` for the experts'.
        and not (fused and (name.endswith(".gate_proj") or not re.search("Attention|DeltaNet|MLA", " ".join(around))))
    }


def _named(model: Any, layers: set[str]) -> str | list[str]:
    """By their last names if no other layer has one, and else as a pattern: peft shortens a long list to those."""
    endings = sorted({name.rpartition(".")[2] for name in layers})
    every = dict(model.named_modules())
    if _matching(every, endings) == layers:
        return endings
    pattern = "|".join(sorted({re.sub(r"(?<=\.)\d+\b", r"\\d+", re.escape(name)) for name in layers}))
    exact = set(filter(re.compile(pattern).fullmatch, every)) == layers
    return pattern if exact else "|".join(sorted(map(re.escape, layers)))


def _matching(layers: dict[str, Any], targets: list[str]) -> set[str]:
    return {name for name in layers if any(f".{name}".endswith(f".{target}") for target in targets)}


def _check_continues(model: Any, saved: SavedAdapter, settings: LoraSettings, source: ModelSource) -> None:
    config, text = saved.config, families.text_modules(model)
    if config.peft_type != "LORA":
        return
    own = {
        "rank": config.r,
        "alpha": config.lora_alpha,
        "targets": sorted({n.rpartition(".")[2] for n in saved.layers}),
    }
    same = {"rank": settings.rank == config.r}
    same["alpha"] = not settings.fixes_alpha or settings.alpha == config.lora_alpha
    same["targets"] = set(settings.targets) in (set(), set(config.target_modules or ())) or (
        _matching(text, [*settings.targets, *["experts"] * bool(_of_experts(model, settings.targets))])
        == saved.layers & set(text)
    )
    for key in (key for key in own if not same[key]):
        raise InputError(
            f"model.lora.{key}: {source.name} is an adapter with {key} {own[key]}, and training continues it. "
            "For new adapters on top of it, merge it first with `minirl export`"
        )


def has_adapters(model: Any) -> bool:
    return "peft_config" in vars(model)


def _adapted_layers(model: Any) -> dict[str, Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def switch_off(model: Any) -> None:
    for layer in _adapted_layers(model).values():
        layer.enable_adapters(False)
