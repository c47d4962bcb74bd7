"""LoRA through peft: adding new adapters, and continuing or merging saved ones.

The adapters live inside the transformers model, and peft's wrapper around it is thrown away.
"""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from minirl.config.settings import LoraSettings
from minirl.errors import InputError, first_line
from minirl.models import families, quantization, sharding, vocabulary

PEFT_PREFIX = "base_model.model."  # before every name in an adapter's file

_A = ".lora_A.weight"
_B = ".lora_B.weight"
# The targets that name the first and the second of a layer's two stacks of experts.
_STACK_TARGETS = (
    {"experts", "gate_up_proj", "gate_proj", "up_proj", "w1", "w3"},
    {"experts", "down_proj", "w2"},
)
_EXPERT_TARGETS = _STACK_TARGETS[0] | _STACK_TARGETS[1]
_ROUTER = re.compile(r"(gate|router)(\.|$)")
# Where the decoder is in an image-text class, now and before transformers 5, and in a text class.
_DECODERS = "model.language_model", "language_model.model", "model"
_WITHIN_LAYER = re.compile(r"\.(base_layer\.|lora_|token_adapter\.|weight$|bias$)")


@contextlib.contextmanager
def using_peft() -> Iterator[Any]:
    """Yield the peft module, with its needless warnings off and its import errors explained."""
    quantization.import_bitsandbytes()
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "fan_in_fan_out|The PEFT config's `base_model|All adapters are already merged"
        )
        try:
            yield peft
        except ImportError as error:  # it looks for quantisers, even where no layer needs one
            raise InputError(
                f"peft {peft.__version__} refuses a package that is installed beside it: "
                f"{first_line(error)} Run `pip install --upgrade peft`, or uninstall that package"
            ) from error


# Which layers get adapters


def matching(names: Iterable[str], targets: list[str]) -> set[str]:
    """Return the `names` that end in one of the `targets`, which is how peft matches them."""
    endings = tuple(f".{target}" for target in targets)
    return {name for name in names if f".{name}".endswith(endings)}


def targeted_layers(model: Any, modules: dict[str, Any], targets: list[str]) -> set[str]:
    """Return the names of the `modules` that the user's `targets` pick."""
    ends = _embedding_and_heads(model)
    for target in targets:
        found = matching(modules, [target])
        if not found:
            raise InputError(f"model.lora.targets: the model has no layer named {target} that text passes through")
        if any(id(modules[name]) in ends for name in found):
            raise InputError(f"model.lora.targets: {target} is the embedding or the head, which take no adapters")
    return matching(modules, targets)


def linear_layers(model: Any, modules: dict[str, Any]) -> dict[str, list[str]]:
    """Return the linear `modules` other than heads, each with the names of its classes.

    Those are the layer's own class, and then those of the modules around it, from the inside out.
    """
    from transformers.pytorch_utils import Conv1D

    def classes(name: str) -> list[str]:
        own = type(model.get_submodule(name)).__name__
        around = classes(name.rpartition(".")[0]) if name else []
        return [own, *around]

    ends = _embedding_and_heads(model)
    found = {}
    for name, module in modules.items():
        if isinstance(module, nn.Linear | Conv1D) and id(module) not in ends:
            found[name] = classes(name)
    return found


def _embedding_and_heads(model: Any) -> set[int]:
    score = getattr(model, "score", None)
    return {id(model.get_input_embeddings()), id(model.get_output_embeddings()), id(score)}


def text_layers(model: Any, targets: list[str], *, with_mlps: bool = True) -> set[str]:
    """Return the layers of the text part that `targets` name, or by default its linear layers.

    Without `with_mlps`, the default in a mixture of experts is its attention alone.
    """
    modules = families.text_modules(model)
    if targets:
        if with_mlps and families.experts(model):  # a name may stand for nothing but a stack
            linear = linear_layers(model, modules)
            targets = [name for name in targets if name not in _EXPERT_TARGETS or matching(linear, [name])]
        return targeted_layers(model, modules, targets)
    fused = families.has_fused_experts(model)
    # peft would adapt experts of another form by building a second copy of them in every pass.
    only_attention = fused and not (with_mlps and families.experts(model))
    chosen = set()
    for name, (own_class, *around) in linear_layers(model, modules).items():
        if "Grouped" in own_class:
            continue  # it is several matrices
        if name.endswith((".out_proj", ".dt_proj")) and re.search("Mamba|Mixer", around[0]):
            continue  # Mamba reads these layers' weights, and never calls them
        in_attention = re.search("Attention|DeltaNet|MLA", " ".join(around))
        if only_attention and (name.endswith(".gate_proj") or not in_attention):
            continue
        if fused and not in_attention and _ROUTER.search(name):
            continue  # a small change to a router sends tokens to other experts
        chosen.add(name)
    return chosen


def expert_stacks(model: Any, targets: list[str]) -> set[str]:
    """Return the names of the stacks of experts that `targets` pick, which by default is all."""
    chosen = set()
    for path, module in families.experts(model).items():
        for name, naming in zip(families.expert_stacks(module), _STACK_TARGETS, strict=True):
            if not targets or naming.intersection(targets):
                chosen.add(f"{path}.{name}")
    return chosen


def expert_rank(model: Any, rank: int) -> int:
    """Return each expert's rank. Together, those that a token passes through then have `rank`."""
    return max(rank // families.experts_per_token(model.config), 1)


def image_layers(model: Any, which: str) -> set[str]:
    """Return the linear layers of the image parts that `model.train_vision` names."""
    found = set(linear_layers(model, families.image_modules(model, which)))
    if which != "none" and not found:
        raise InputError(f"model.train_vision={which} has no linear layer for LoRA to adapt in this model")
    # torch's own attention reads its layers' weights, and never calls them.
    return {
        name for name in found if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention)
    }


def _target_modules(model: Any, layers: set[str], parts: int) -> str | list[str]:
    """Return peft's `target_modules` for exactly these layers, by their names' last `parts` if that can be.

    A list of whole names will not do, since peft shortens a long one to the names' last parts.
    """
    modules = dict(model.named_modules())
    endings = sorted({_last_part(name, parts) for name in layers})
    if matching(modules, endings) == layers:
        return endings
    any_number = {re.sub(r"(?<=\.)\d+\b", r"\\d+", re.escape(name)) for name in layers}
    pattern = "|".join(sorted(any_number))
    if {name for name in modules if re.fullmatch(pattern, name)} == layers:
        return pattern
    return "|".join(sorted(map(re.escape, layers)))


def _last_part(name: str, parts: int = 1) -> str:
    return ".".join(name.split(".")[-parts:])


# Adapters inside a model


def add(model: Any, settings: LoraSettings, layers: set[str], stacks: Iterable[str] = ()) -> set[str]:
    """Add new adapters, which change no output yet. Return the layers whose adapters peft would not load again.

    It applies a family's renamings of checkpoints to adapters too, and some of them then go wrong.
    """
    with using_peft() as peft, quantization.unpacked_shapes(model):
        parameters = sorted({_last_part(name, 2) for name in stacks})
        config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.new_alpha(),
            # peft takes a bare `gate_proj` for the experts' too, and gives those another rank.
            target_modules=_target_modules(model, layers, 2 if parameters else 1),
            target_parameters=parameters or None,
            rank_pattern=dict.fromkeys(parameters, expert_rank(model, settings.rank)),
        )
        try:
            wrapped = peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(f"model.lora: {first_line(error)}") from error
        state = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        reloaded = peft.set_peft_model_state_dict(wrapped, state)
    _unwrap(model, wrapped)
    return {_layer_of(name.removeprefix(PEFT_PREFIX)) for name in reloaded.missing_keys if ".lora_" in name}


def _unwrap(model: Any, wrapped: Any) -> None:
    """Take the adapters' config from peft's wrapper, and undo its switch to training mode."""
    model.peft_config = wrapped.peft_config
    model.eval()


def has_adapters(model: Any) -> bool:
    return "peft_config" in vars(model)


def _adapted_layers(model: Any) -> dict[str, Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, BaseTunerLayer)}


def switch_off(model: Any) -> None:
    """Make the model compute as its base does, without the adapters' cost."""
    for layer in _adapted_layers(model).values():
        layer.enable_adapters(False)


def merge_in_place(model: Any) -> None:
    """Fold the adapters and token rows into the weights. The model can be saved, but not run."""
    for layer in reversed(_adapted_layers(model).values()):
        layer.merge()
    remove(model)
    vocabulary.merge(model)


def remove(model: Any) -> None:
    """Take the adapters out of the model."""
    for name, layer in reversed(_adapted_layers(model).items()):  # experts have one wrapper inside another
        model.set_submodule(name, layer.get_base_layer())
    del model.peft_config


# Adapters from a folder


def _layer_of(tensor_name: str) -> str:
    """Return the name of the model's layer that one of an adapter's tensors belongs to."""
    return _WITHIN_LAYER.split(tensor_name)[0]


class SavedAdapter:
    """An adapter in peft's format, read for one `model`, in which it is then resumed or merged.

    It may have been made on another class of the family, such as the text-only one, so its tensors
    are renamed for this class. `key` and `name` are those of its source, for messages. Call
    `resume` and `merge` inside `using_peft`.
    """

    def __init__(self, model: Any, config: Any, tensors: dict[str, Tensor], key: str, name: str) -> None:
        self.model = model
        self.config = config
        self.key = key
        self.name = name
        self._module_names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._decoder = families.decoder_path(model) or model.base_model_prefix

        self.weights: dict[str, Tensor] = {}
        is_scorer = model.get_output_embeddings() is None
        for saved_name, tensor in tensors.items():
            own_name = self.rename(saved_name.removeprefix(PEFT_PREFIX))
            if not (is_scorer and own_name.startswith("lm_head.")):
                self.weights[own_name] = tensor.clone()
        self.rows = self._take_token_rows()

    def rename(self, name: str) -> str:
        """Return the name that a saved tensor has in the model, or `name` if it fits nowhere."""
        candidates = [name]
        for decoder in _DECODERS:
            if name.startswith(f"{decoder}."):
                candidates.append(self._decoder + name.removeprefix(decoder))
        candidates.append(name.removeprefix("language_model."))
        candidates.append(name.removeprefix(f"{self.model.base_model_prefix}."))  # of a bare backbone
        candidates.append(f"model.{name}")
        candidates.append(f"model.{name}".replace(".vision_model", ""))
        for candidate in candidates:
            if _layer_of(candidate) in self._module_names:
                return candidate
        return name

    def _take_token_rows(self) -> dict[str, tuple[list[int], Tensor]]:
        """Return the ids and rows of trainable tokens by layer, and hide them from peft."""
        indices: Any = getattr(self.config, "trainable_token_indices", None)
        if indices:
            self.config.trainable_token_indices = None

        def ids_in(layer: str) -> list[int]:
            if not isinstance(indices, dict):
                return indices
            for key, ids in indices.items():
                if _last_part(key) == _last_part(layer):
                    return ids
            return next(iter(indices.values()), [])

        rows = {}
        for name in list(self.weights):
            layer = _layer_of(name)
            if name.endswith(vocabulary.ROWS_NAME) and layer in self._module_names:
                rows[layer] = ids_in(layer), self.weights.pop(name)
        return rows

    @property
    def layers(self) -> set[str]:
        """The names of the layers that it adapts."""
        return {_layer_of(name) for name in self.weights if ".lora_" in name}

    @property
    def tokens(self) -> set[int]:
        """The tokens that it has rows for."""
        return {token for ids, _ in self.rows.values() for token in ids}

    def vocabulary_size(self) -> int:
        """Return the number of embeddings that the model must have to take this adapter."""
        embedding = self.model.get_input_embeddings()
        layer = next(name for name, module in self.model.named_modules() if module is embedding)
        size = max(self.tokens, default=-1) + 1
        for name in f"{layer}.weight", f"{layer}.base_layer.weight":
            if name in self.weights:  # peft saves the whole matrix of an embedding that has grown
                size = max(size, len(self.weights[name]))
        return size

    def assign_token_rows(self) -> None:
        for layer, (ids, rows) in self.rows.items():
            vocabulary.assign(self.model.get_submodule(layer), ids, rows)

    def resume(self, settings: LoraSettings) -> None:
        """Put the adapters into the model, to train on. The token rows are left to the caller."""
        self._check_settings(settings)
        wrapped = self._inject()
        trained = []
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                trained.append(name.replace(".default", ""))
        self.check_plain(trained)
        _unwrap(self.model, wrapped)

    def check_plain(self, trained: list[str]) -> None:
        """Refuse an adapter that trains or holds more than LoRA's two matrices."""
        self.refuse_all_but_lora([*trained, *self.weights])

    def refuse_all_but_lora(self, names: list[str]) -> None:
        for name in names:
            if not name.endswith((_A, _B)):
                raise InputError(
                    f"{self.key}: the adapter trains {name}, and only plain LoRA can be continued. "
                    "With model.lora.rank=0 it is merged first"
                )

    def _check_settings(self, settings: LoraSettings) -> None:
        """Refuse settings that ask for other adapters than these, since they would be ignored."""
        config = self.config
        if config.peft_type != "LORA":
            return

        def refusal(setting: str, own: object) -> InputError:
            return InputError(
                f"model.lora.{setting}: {self.name} is an adapter with {setting} {own}, "
                "and training continues it. "
                "For new adapters on top of it, merge it first with `minirl export`"
            )

        if settings.rank != config.r:
            raise refusal("rank", config.r)
        if settings.fixes_alpha and settings.alpha != config.lora_alpha:
            raise refusal("alpha", config.lora_alpha)
        if not self._has_targets(settings.targets):
            raise refusal("targets", sorted({_last_part(name) for name in self.layers}))

    def _has_targets(self, targets: list[str]) -> bool:
        """Return whether `targets` are unset, or pick the text layers that this adapter adapts."""
        if not targets or set(targets) == set(self.config.target_modules or ()):
            return True
        picked = text_layers(self.model, targets)
        picked |= {name.rpartition(".")[0] for name in expert_stacks(self.model, targets)}
        return picked == self.layers & set(families.text_modules(self.model))

    def merge(self, dtype: torch.dtype) -> Any:
        """Return the model with the adapter folded into its weights, unpacked to `dtype` first."""
        self.model = quantization.dequantized(self.model, dtype)
        self.assign_token_rows()
        wrapped = self._inject()
        untied = self.untie_head()
        for layer in _adapted_layers(self.model).values():
            with sharding.gathered(layer, changes=True):
                layer.merge()
        model = wrapped.merge_and_unload().requires_grad_(True)
        if untied:
            _tie_head_if_equal(model)
        vars(model).pop("peft_config", None)
        return model.eval()

    def untie_head(self) -> bool:
        """Give a tied head its own matrix if it or the embedding is adapted. Return whether so.

        Merging into a shared matrix would put the adapter of one into both.
        """
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        embedding = self.model.get_input_embeddings()
        head = self.model.get_output_embeddings()
        adapted = BaseTunerLayer | AuxiliaryTrainingWrapper
        if head is None or not (isinstance(embedding, adapted) or isinstance(head, adapted)):
            return False
        shared = {id(weight) for weight in embedding.parameters()}
        tied = [layer for layer in head.modules() if id(layer._parameters.get("weight")) in shared]
        for layer in tied:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
        return bool(tied)

    def _inject(self) -> Any:
        """Put adapters with the saved weights into the model, and return peft's wrapper."""
        import peft

        config = self.config
        config.inference_mode = False
        is_scorer = self.model.get_output_embeddings() is None
        if not (config.task_type == "SEQ_CLS" and is_scorer):
            config.task_type = None
        self.target_saved_layers()
        with quantization.unpacked_shapes(self.model):
            wrapped = peft.get_peft_model(self.model, config)
        state = {PEFT_PREFIX + name: tensor for name, tensor in self.weights.items()}
        unmatched = peft.set_peft_model_state_dict(wrapped, state).unexpected_keys

        self._check_complete()
        if unmatched:
            self.report_unmatched(
                f"{len(unmatched):,} tensors of the adapter {self.name} match nothing in {type(self.model).__name__}",
                example=unmatched[0].removeprefix(PEFT_PREFIX).replace(".default", ""),
            )
        return wrapped

    def target_saved_layers(self) -> None:
        """Make the config name exactly the layers that the adapter has tensors for.

        Its own short names could match layers of another part, and its whole names could be those
        of another class.
        """
        config = self.config
        layers = self.layers
        all_found = layers and layers <= set(dict(self.model.named_modules()))
        if all_found and not getattr(config, "target_parameters", None):
            config.target_modules = layers
            config.exclude_modules = None
            config.layers_to_transform = None
            config.layers_pattern = None

    def _check_complete(self) -> None:
        """Refuse an adapter that is empty or has half of a pair, where peft would draw the rest."""
        if not self.weights:
            raise InputError(f"{self.key}: the adapter {self.name} lacks weights")
        for half, other_half in (_A, _B), (_B, _A):
            for name in self.weights:
                partner = name.removesuffix(half) + other_half
                if name.endswith(half) and partner not in self.weights:
                    raise InputError(f"{self.key}: the adapter {self.name} lacks {partner}")

    def report_unmatched(self, cause: str, example: str) -> None:
        """Refuse an adapter with tensors that peft found no place for, and would silently drop."""
        raise InputError(f"{self.key}: {cause}, such as {example}. Was it made for another model?")


def _tie_head_if_equal(model: Any) -> None:
    """Tie the head to the embedding again if they are still equal, and else record they are not."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head.weight.equal(embedding.weight):
        head.weight = embedding.weight
        return
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
