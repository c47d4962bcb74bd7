"""Tokens that a model lacks or was never trained on: growing its embeddings, and training rows.

Under LoRA the embedding and the head stay frozen, so such tokens could never be learned. Their rows
therefore train beside the adapters, as `TokenRows`. These are named as peft's trainable tokens, so
that peft loads them. peft's own layers are not used, since they copy both matrices in every pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minirl.errors import InputError

ROWS_NAME = "token_adapter.trainable_tokens_delta"  # the rows' name inside a layer, as in peft

# Rows count as alike within this share of the typical distance of a row from the mean row.
# SmolLM2's chat tokens are 0.03 from their twins in the base model, and 0.14 or more in the
# instruction-tuned one.
_NEAR = 0.1
_BLOCK = 8192  # rows that are cast to float32 at once


@dataclass(frozen=True)
class TokenUse:
    """What a run asks of a model's embeddings."""

    largest: int = 0  # the highest id that the model will meet
    size: int = 0  # the size of the tokenizer's vocabulary
    new: frozenset[int] = frozenset()  # ids that are known to be new to the model
    markup: frozenset[int] = frozenset()  # a chat template's ids, which may be untrained


def size(model: Any) -> int:
    """Return the number of tokens that the model has embeddings for."""
    return model.get_input_embeddings().weight.shape[0]


@torch.no_grad()
def grow(model: Any, rows: int) -> None:
    """Give the embedding and the head at least `rows` rows.

    Each new row is the mean of the others, so a new token starts with the mean logit.
    """
    if rows <= size(model):
        return
    lengths = {name: len(weight) for name, weight in model.named_parameters() if weight.dim()}
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, weight in model.named_parameters():
        known = lengths.get(name)
        if known is not None and len(weight) > known:
            weight[known:] = weight[:known].mean(0, dtype=torch.float32)


@torch.no_grad()
def untrained(model: Any, candidates: frozenset[int]) -> set[int]:
    """Return those of the `candidates` that pretraining never met.

    Such a token's embedding has stayed or decayed near zero. In the head, all such rows got the
    same gradient, and so have moved alike.
    """
    ids = sorted(candidates)
    if not ids:
        return set()
    embedding = model.get_input_embeddings().weight
    norms = torch.cat([block.float().norm(dim=1) for block in embedding.split(_BLOCK)])
    flags = norms[ids] < _NEAR * norms.median()

    head = getattr(model.get_output_embeddings(), "weight", embedding)
    in_head = [token for token in ids if token < len(head)]
    flags[: len(in_head)] |= _has_twin(head, in_head)
    return {token for token, flag in zip(ids, flags.tolist(), strict=True) if flag}


def _has_twin(table: Tensor, ids: list[int]) -> Tensor:
    """Return whether each of the rows `ids` is nearly the same as another row, or the mean row."""
    mean = table.mean(0, dtype=torch.float32)
    rows = table[ids].float() - mean
    row_ids = torch.tensor(ids, device=table.device)[:, None]
    nearest = rows.norm(dim=1)
    distances_from_mean = []
    for start in range(0, len(table), _BLOCK):
        block = table[start : start + _BLOCK].float() - mean
        is_itself = row_ids == torch.arange(start, start + len(block), device=table.device)
        distances = torch.cdist(rows, block).masked_fill(is_itself, torch.inf)
        nearest = nearest.minimum(distances.amin(1))
        distances_from_mean.append(block.norm(dim=1))
    return nearest < _NEAR * torch.cat(distances_from_mean).median()


class TokenRows(nn.Module):
    """Trainable rows, in float32, that stand in for the rows `ids` of a frozen `weight`."""

    index: Tensor  # `ids`, on the device
    places: Tensor  # for every token, its place among the rows, or -1

    def __init__(self, weight: Tensor, ids: list[int]) -> None:
        super().__init__()
        self.ids = ids
        index = torch.tensor(ids, device=weight.device)
        numbers = torch.arange(len(ids), device=weight.device)
        places = index.new_full((len(weight),), -1).index_copy(0, index, numbers)
        self.register_buffer("index", index, persistent=False)
        self.register_buffer("places", places, persistent=False)
        # Despite peft's name for them, these are whole rows and no differences.
        self.trainable_tokens_delta = nn.Parameter(weight.detach()[index].float())

    @property
    def rows(self) -> nn.Parameter:
        return self.trainable_tokens_delta


def of(layer: Any) -> TokenRows | None:
    """Return the trainable rows of an embedding or a head, if it has some."""
    return getattr(layer, "token_adapter", None)


@torch.no_grad()
def attach(model: Any, ids: list[int]) -> None:
    """Give the tokens `ids`, in rising order, trainable rows. The model computes what it did."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    adapter = TokenRows(embedding.weight, ids)
    before = embedding(adapter.index)
    embedding.token_adapter = adapter
    embedding.register_forward_hook(_replace_embeddings)

    is_linear = type(head) is nn.Linear
    plain_head = head is None or (is_linear and len(head.weight) == len(embedding.weight))
    if not plain_head or not torch.allclose(before, embedding(adapter.index), rtol=0.02):
        raise InputError(
            "model.lora: the new or untrained tokens need rows of their own, which the embedding "
            f"and the head of {type(model).__name__} cannot take. Set model.lora.rank=0"
        )
    if head is not None:
        tied = head.weight is embedding.weight
        head.token_adapter = adapter if tied else TokenRows(head.weight, ids)
        head.register_forward_hook(_replace_logits)


def _replace_embeddings(layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    """Return the embedding's output with the trainable rows in place of the frozen ones."""
    adapter = layer.token_adapter
    places = adapter.places[args[0]]
    rows = nn.functional.embedding(places.clamp(min=0), adapter.rows).to(output.dtype)
    scale = getattr(layer, "embed_scale", 1)  # Gemma's embedding scales what it looks up
    if torch.is_tensor(scale):
        scale = scale.to(rows.dtype)
    return torch.where(places[..., None] < 0, output, rows * scale)


def _replace_logits(layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    """Return the head's output with the trainable rows' logits in place of the frozen ones'."""
    adapter = layer.token_adapter
    (hidden,) = args
    bias = None if layer.bias is None else layer.bias[adapter.index]
    logits = nn.functional.linear(hidden, adapter.rows.to(hidden.dtype), bias)
    return output.index_copy(-1, adapter.index, logits.to(output.dtype))


@torch.no_grad()
def assign(layer: Any, ids: list[int], rows: Tensor) -> None:
    """Write `rows` into the layer's trainable rows if it has some, and else into its matrix."""
    adapter = of(layer)
    if adapter is None:
        layer.weight[ids] = rows.to(layer.weight)
    else:
        adapter.rows[adapter.places[ids]] = rows.to(adapter.rows)


def merge(model: Any) -> None:
    """Write the trainable rows into their matrices. The model can then be saved, but not run."""
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        adapter = of(layer)
        if adapter is not None:
            del layer.token_adapter
            assign(layer, adapter.ids, adapter.rows)


def peft_indices(model: Any) -> list[int] | dict[str, list[int]] | None:
    """Return `trainable_token_indices` for an adapter's config.

    peft takes a list for the embedding and a head that is tied to it, and else a list by layer.
    """
    by_layer = {}
    for name, module in model.named_modules():
        if isinstance(module, TokenRows):
            by_layer[name.rpartition(".")[0]] = module.ids
    if len(by_layer) > 1:
        return by_layer
    return next(iter(by_layer.values()), None)
