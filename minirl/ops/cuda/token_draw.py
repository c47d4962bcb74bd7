"""Drawing a token from each row of logits, in one kernel that sorts nothing.

The settings are read from a tensor, so one CUDA graph serves every temperature, top-k and top-p.

A token's *weight* is its probability divided by the likeliest token's. Top-k and top-p both keep
the tokens whose weight reaches some cutoff, and a search finds that cutoff without a sort.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096
_LOWEST = tl.constexpr(-1e30)  # finite, so that a tile of impossible tokens gives no NaN


@triton.jit
def _weights(
    logits: tl.tensor,
    tokens: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple:
    """Return the weights of `tokens` and their logarithms, given the largest logit `top`."""
    logs = (tl.load(logits + tokens, mask=tokens < VOCAB, other=-float("inf")) - top) * inv_temp
    return tl.exp(logs), logs


@triton.jit
def _find_cutoff(
    logits: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    cutoff: tl.tensor,
    need: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return the largest weight that `need` tokens reach, but no less than `cutoff`.

    With `BY_MASS`, `need` is instead a share of the mass that lies at or above `cutoff`.

    The weights lie between 0 and 1, where floats are ordered as their 30 low bits are. Each pass
    over the row tries eight candidates, and so settles three bits.
    """
    found = tl.zeros([], tl.int32)
    for shift in range(27, -1, -3):
        candidates = found + (tl.arange(0, 8) << shift)
        bounds = tl.maximum(candidates.to(tl.float32, bitcast=True), cutoff)[:, None]
        amounts = tl.zeros([8, TILE], tl.float32)
        for start in range(0, VOCAB, TILE):
            weights, _ = _weights(logits, start + tl.arange(0, TILE)[None, :], top, inv_temp, VOCAB)
            amounts += tl.where(weights >= bounds, weights if BY_MASS else 1.0, 0.0)
        totals = tl.sum(amounts, 1)
        if BY_MASS and shift == 27:  # the very first candidate is 0, so its total is the whole mass
            need *= tl.max(totals)
        found = tl.max(tl.where(totals >= need, candidates, found))
    return tl.maximum(found.to(tl.float32, bitcast=True), cutoff)


@triton.jit
def _inverse_cdf(weights: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the first place where the weights' sum passes `target`, or else the last above 0."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), places, last))


@triton.jit
def draw_tokens(
    logits: tl.tensor,
    uniforms: tl.tensor,
    settings: tl.tensor,
    noise: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The kernel of `draw`, with one program for each row."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    uniform = tl.load(uniforms + row)
    inv_temp = 1 / tl.load(settings)
    top_k = tl.load(settings + 1)
    top_p = tl.load(settings + 2)
    windows = tl.load(settings + 3)
    in_tile = tl.arange(0, TILE)
    tiles = tl.arange(0, TILES)

    # One pass gives each tile's largest logit, and its sums of w (the mass) and of w log w (the
    # moment), with the weights w measured from that logit.
    tops = tl.full([TILES], _LOWEST, tl.float32)
    masses = tl.zeros([TILES], tl.float32)
    moments = tl.zeros([TILES], tl.float32)
    for start in range(0, VOCAB, TILE):
        scores = tl.load(logits + start + in_tile, mask=start + in_tile < VOCAB, other=-float("inf"))
        tile_top = tl.maximum(tl.max(scores), _LOWEST)
        logs = (scores - tile_top) * inv_temp
        weights = tl.exp(logs)
        this = tiles == start // TILE
        tops = tl.where(this, tile_top, tops)
        masses = tl.where(this, tl.sum(weights), masses)
        moments = tl.where(this, tl.sum(weights * tl.where(weights > 0, logs, 0.0)), moments)
    top = tl.max(tops)
    shifts = (tops - top) * inv_temp
    masses *= tl.exp(shifts)
    mass = tl.sum(masses)
    moment = tl.sum(tl.where(masses > 0, moments * tl.exp(shifts) + masses * shifts, 0.0))

    # Top-k applies first, and top-p to what it keeps. A top-k of 1 keeps only the weight 1.
    cutoff = tl.where(top_k == 1, 1.0, 0.0)
    if (top_k > 1) & (top_k < VOCAB):
        cutoff = _find_cutoff(logits, top, inv_temp, cutoff, top_k, False, VOCAB, TILE // 2)
    if (top_k != 1) & (top_p < 1):
        cutoff = _find_cutoff(logits, top, inv_temp, cutoff, top_p, True, VOCAB, TILE // 2)

    if windows > 0:  # Gumbel-max, with the window of the noise that `uniform` picks
        noise += tl.minimum(uniform * windows, windows - 1).to(tl.int32)
        best_scores = tl.full([TILE], -float("inf"), tl.float32)
        best_tokens = tl.zeros([TILE], tl.int32)
        for start in range(0, VOCAB, TILE):
            weights, logs = _weights(logits, start + in_tile, top, inv_temp, VOCAB)
            allowed = (weights >= cutoff) & (weights > 0)
            noisy = logs + tl.load(noise + start + in_tile, mask=allowed, other=-float("inf"))
            best_tokens = tl.where(noisy > best_scores, start + in_tile, best_tokens)
            best_scores = tl.maximum(best_scores, noisy)
        token = tl.min(tl.where(best_scores == tl.max(best_scores), best_tokens, VOCAB - 1))
    else:  # the inverse CDF, first over the tiles and then within one
        if cutoff > 0:
            for start in range(0, VOCAB, TILE):
                kept, _ = _weights(logits, start + in_tile, top, inv_temp, VOCAB)
                masses = tl.where(tiles == start // TILE, tl.sum(tl.where(kept >= cutoff, kept, 0.0)), masses)
        target = uniform * tl.sum(masses)
        tile = _inverse_cdf(masses, target, TILES)
        target -= tl.sum(tl.where(tiles < tile, masses, 0.0))
        weights, _ = _weights(logits, tile * TILE + in_tile, top, inv_temp, VOCAB)
        token = tile * TILE + _inverse_cdf(tl.where(weights >= cutoff, weights, 0.0), target, TILE)

    tl.store(results + 3 * row, token.to(tl.float32))
    tl.store(results + 3 * row + 1, (tl.load(logits + token) - top) * inv_temp - tl.log(mass))
    tl.store(results + 3 * row + 2, tl.log(mass) - moment / mass)


def draw(logits: Tensor, uniforms: Tensor, settings: Tensor, noise: Tensor) -> Tensor:
    """Return [rows, 3] in float32: a token from each row, its log-prob, and the row's entropy.

    `settings` has the temperature, top-k (0 for none), top-p, and the number of places in the
    Gumbel `noise` at which a row's window can start. Where that is 0, tokens are drawn by the
    inverse CDF.
    """
    rows, vocab = logits.shape
    results = logits.new_empty(rows, 3, dtype=torch.float32)
    tile = min(_TILE, max(32, triton.next_power_of_2(vocab)))
    tiles = triton.next_power_of_2(triton.cdiv(vocab, tile))
    logits = logits.contiguous()
    uniforms = uniforms.contiguous()
    draw_tokens[(rows,)](logits, uniforms, settings, noise, results, vocab, tile, tiles, num_warps=16)
    return results
