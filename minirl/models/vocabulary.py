"""A few rows of the embedding and the head that train beside LoRA, while the two matrices stay frozen.

They are named as peft's trainable tokens, so peft loads them. Its layers would copy both matrices in every pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minirl.errors import InputError
from minirl.models.source import quiet_transformers

# Of the typical distance of a row from the mean row. SmolLM2's chat tokens are 0.03 from their twins in the base
# model, and 0.14 or more in the instruction-tuned one.
_NEAR = 0.1
_BLOCK = 8192


@dataclass(frozen=True)
class TokenUse:
    """What a run asks of a model's embeddings."""

    largest: int = 0  # the highest id that it will meet
    size: int = 0  # the tokenizer's
    new: frozenset[int] = frozenset()  # known to be new to the model
    markup: frozenset[int] = frozenset()  # a chat template's, which may be


def size(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


@torch.no_grad()
def grow(model: Any, rows: int) -> None:
    """Each new row is the mean of the others, so a new token starts with the mean logit."""
    if rows <= size(model):
        return
    before = {name: len(weight) for name, weight in model.named_parameters() if weight.dim()}
    with quiet_transformers():
        model.resize_token_embeddings(rows, mean_resizing=False)
    for name, weight in model.named_parameters():
        if weight.dim() and len(weight) > before.get(name, len(weight)):
            weight[before[name] :] = weight[: before[name]].mean(0, dtype=torch.float32)


@torch.no_grad()
def untrained(model: Any, candidates: frozenset[int]) -> set[int]:
    """The tokens whose rows pretraining left as they were made, or moved all alike because it never met them."""
    if not (ids := sorted(candidates)):
        return set()
    embedding = model.get_input_embeddings().weight
    head = getattr(model.get_output_embeddings(), "weight", embedding)
    norms = torch.cat([block.float().norm(dim=1) for block in embedding.split(_BLOCK)])
    found = norms[ids] < _NEAR * norms.median()
    known = [id for id in ids if id < len(head)]
    found[: len(known)] |= _has_twin(head, known)
    return {id for id, is_untrained in zip(ids, found.tolist(), strict=True) if is_untrained}


def _has_twin(table: Tensor, ids: list[int]) -> Tensor:
    """Whether each of these rows is all but the same as another row or as the mean row."""
    mean = table.mean(0, dtype=torch.float32)
    rows = table[ids].float() - mean
    nearest, spread, places = rows.norm(dim=1), [], torch.tensor(ids, device=table.device)[:, None]
    for start in range(0, len(table), _BLOCK):
        block = table[start : start + _BLOCK].float() - mean
        itself = places == torch.arange(start, start + len(block), device=table.device)
        nearest = nearest.minimum(torch.cdist(rows, block).masked_fill(itself, torch.inf).amin(1))
        spread.append(block.norm(dim=1))
    return nearest < _NEAR * torch.cat(spread).median()


NAME = "token_adapter.trainable_tokens_delta"


class TokenRows(nn.Module):
    """Whole rows, in float32, that stand in for those of `weight`."""

    index: Tensor
    places: Tensor  # for every token, its place among the rows, or -1

    def __init__(self, weight: Tensor, ids: list[int]) -> None:
        super().__init__()
        self.ids, index = ids, torch.tensor(ids, device=weight.device)
        places = index.new_full((len(weight),), -1).index_copy(0, index, torch.arange(len(ids), device=weight.device))
        self.register_buffer("index", index, persistent=False)
        self.register_buffer("places", places, persistent=False)
        self.trainable_tokens_delta = nn.Parameter(weight.detach()[index].float())

    @property
    def rows(self) -> nn.Parameter:
        return self.trainable_tokens_delta


def of(layer: Any) -> TokenRows | None:
    return getattr(layer, "token_adapter", None)


def _embed(layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    places = layer.token_adapter.places[args[0]]
    rows = nn.functional.embedding(places.clamp(min=0), layer.token_adapter.rows).to(output.dtype)
    scale = getattr(layer, "embed_scale", 1)
    return torch.where(
        places[..., None] < 0, output, rows * (scale.to(rows.dtype) if torch.is_tensor(scale) else scale)
    )


def _project(layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    adapter, (hidden,) = layer.token_adapter, args
    bias = None if layer.bias is None else layer.bias[adapter.index]
    logits = nn.functional.linear(hidden, adapter.rows.to(hidden.dtype), bias)
    return output.index_copy(-1, adapter.index, logits.to(output.dtype))


@torch.no_grad()
def attach(model: Any, ids: list[int]) -> None:
    """The model computes what it did. `ids` are in rising order."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapter = TokenRows(embedding.weight, ids)
    before = embedding(adapter.index)
    embedding.token_adapter = adapter
    embedding.register_forward_hook(_embed)
    plain_head = head is None or (type(head) is nn.Linear and len(head.weight) == len(embedding.weight))
    if not plain_head or not torch.allclose(before, embedding(adapter.index), rtol=0.02):
        raise InputError(
            f"model.lora: the new or untrained tokens need rows of their own, which the embedding and the head of "
            f"{type(model).__name__} cannot take. Set model.lora.rank=0"
        )
    if head is not None:
        head.token_adapter = adapter if head.weight is embedding.weight else TokenRows(head.weight, ids)
        head.register_forward_hook(_project)


def peft_indices(model: Any) -> list[int] | dict[str, list[int]] | None:
    """As `trainable_token_indices` in an adapter's config. A list is for the embedding, and a head tied to it."""
    found = {name.rpartition(".")[0]: each.ids for name, each in model.named_modules() if isinstance(each, TokenRows)}
    return found if len(found) > 1 else next(iter(found.values()), None)


@torch.no_grad()
def assign(layer: Any, ids: list[int], rows: Tensor) -> None:
    """Into the layer's own rows if it has some, and else into its matrix."""
    adapter = of(layer)
    target, places = (layer.weight, ids) if adapter is None else (adapter.rows, adapter.places[ids])
    target[places] = rows.to(target)


def merge(model: Any) -> None:
    """For a model that is about to be saved, and not run again."""
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        if (adapter := of(layer)) is not None:
            del layer.token_adapter
            assign(layer, adapter.ids, adapter.rows)
