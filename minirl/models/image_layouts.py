"""What some families change in a pass with images: Qwen-VL its positions, and Gemma its attention."""

from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from minirl.data.batch import to_device
from minirl.models.attention import AttentionOptions, attend_both_ways
from minirl.models.packing import FlashPacked, Layout, Packed, PlacedImage


def grid_positions(inputs: dict[str, Any], images: list[PlacedImage]) -> Tensor:
    """Return [3, B, L]: each token's time, row and column.

    Text has its position as all three. An image's tokens count their rows and columns from the
    position at which it begins, and the text after it goes on from the larger of the two.
    """
    ids = inputs["input_ids"]
    plain = inputs.get("position_ids")
    if plain is None:
        plain = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    changes = torch.zeros(3, *ids.shape, dtype=torch.long, device="cpu")
    for row, start, reach, token in images:
        assert token.grid is not None
        rows, columns = token.grid
        stop = start + rows * columns
        index = torch.arange(rows * columns, device="cpu")
        changes[:, row, start:stop] += torch.stack([0 * index, index // columns, index % columns]) - index
        changes[:, row, stop:reach] -= token.shift
    return plain + to_device(changes, ids.device)


def two_way(base: type[Layout], *, only_windowed: bool) -> type[Layout]:
    """Return a packed layout in which the tokens of an image all see each other.

    Gemma 3 has that in every layer, and Gemma 4 in those with a sliding window.
    """

    class TwoWay(base):  # type: ignore[valid-type, misc]
        description = f"{base.description} and two-way attention in images"

        @torch.compiler.disable
        def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            kind: Any = Packed if self.images else base  # flash attention is causal throughout
            return kind.attend(self, q, k, v, options)

        def attend_segment(self, number: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            out = super().attend_segment(number, q, k, v, options)
            if only_windowed and options.window is None:
                return out
            spans = self.spans[number]
            return attend_both_ways(out, q, k, v, options, spans) if spans else out

        def _arrange(self, rows: Any) -> list[list[int]]:
            places = super()._arrange(rows)
            image_id = int(self.images[0].token) if self.images else None
            edges = accumulate(self.sizes)
            self.spans = [
                _runs_of(image_id, self.tokens[stop - size : stop])
                for stop, size in zip(edges, self.sizes, strict=True)
            ]
            return places

    if base is FlashPacked:
        TwoWay.without_flash = two_way(Packed, only_windowed=only_windowed)
    return TwoWay


def _runs_of(id: int | None, tokens: list[int]) -> list[tuple[int, int]]:
    """Return where each unbroken run of `id` starts and stops."""
    runs = []
    start = 0
    for is_image, run in groupby(tokens, lambda token: token == id):
        stop = start + len(list(run))
        if is_image:
            runs.append((start, stop))
        start = stop
    return runs
