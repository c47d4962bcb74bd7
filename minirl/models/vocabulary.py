"""Tokens that a model has no embeddings for, or has never been trained on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minirl.models.pretrained import quiet_transformers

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
