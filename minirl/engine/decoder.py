"""Ways to get the next token's logits. The engine takes the fastest that passes its check."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minirl.data.batch import Batch, Example, to_device
from minirl.engine.graphs import Graphs
from minirl.models.policy import NextToken, Policy
from minirl.models.selfcheck import expect_close, probe
from minirl.models.source import context_length

PREFILL_TOKENS = 1024  # per forward pass on a CPU, and eight times as many elsewhere

# From the model's output and a uniform number for each row, to tensors with an entry for each row.
Draw = Callable[[NextToken, Tensor], list[Tensor]]


def prefill_tokens(device: torch.device) -> int:
    return PREFILL_TOKENS * (1 if device.type == "cpu" else 8)


@dataclass(eq=False)
class _TokenRow:
    tokens: list[int]


class Decoder:
    """Feeds the whole sequence again for each token. It is slow, and right for any causal model.

    A row stands for the tokens that were fed to one sequence. What it holds is each decoder's own affair.
    """

    description = "without a cache"
    admits_midway = True  # whether rows can join others that have begun
    steps_per_sync = 1  # above 1, ended rows are fed until the host hears of it
    runs_ahead = False  # whether further steps are launched before the host has read the last ones' tokens
    probe_tokens = 0  # added to the prompts of its check

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        """`steps` is the most tokens that a row will sample, if that is known. Only paged decoders use `graphs`."""
        self.policy = policy
        self.device = policy.model.device
        self.graphs = graphs

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        """So many rows for each prompt, and what follows each prompt."""
        rows = [[_TokenRow(list(prompt)) for _ in range(count)] for prompt, count in zip(prompts, copies, strict=True)]
        return rows, self._whole(prompts)

    def extend(self, rows: list[Any], tokens: list[list[int]]) -> NextToken:
        """Feeds each row its own tokens."""
        for row, more in zip(rows, tokens, strict=True):
            row.tokens += more
        return self._whole([row.tokens for row in rows])

    def select(self, rows: list[Any], steps: int) -> None:
        """The rows that the next `steps` calls of `step` feed."""
        self.rows = rows

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        """Feed one token to each selected row, and return what `draw` makes of the output."""
        return draw(self.extend(self.rows, tokens[:, None].tolist()), uniforms)

    def rewind(self, row: Any, steps: int) -> None:
        """Forgets a row's last tokens. Needed only where `steps_per_sync` is above 1."""

    def release(self, row: Any) -> None:
        """The row will not be fed again."""

    def unshared(self, row: Any) -> Any:
        """For measuring: in place of a new row, one that costs as much as if it shared none of its tokens."""
        return row

    def close(self) -> None:
        """Free the cache now. After compiling, the decoder is in a cycle that would hold them."""
        vars(self).clear()

    def _whole(self, sequences: list[list[int]]) -> NextToken:
        # The layout reads the place that predicts a completion's first token, and does not feed that token.
        batch, short = Batch([Example(tokens, [[0]]) for tokens in sequences], self.device), self.policy.short
        layout = self.policy.layout(batch, short=short and short + 1)
        return self.policy.next_token(layout.inputs, layout.gather)


@torch.no_grad()
def check_decoder(policy: Policy, kind: type[Decoder], graphs: Graphs | None = None) -> None:
    """Uneven rows share a prompt, step, leave, come back extended and join. All must equal a whole forward pass."""
    short, long = probe(policy.model).examples
    (a, b, c), more = short.completions[0], long.completions[1][:2]
    length = min(kind.probe_tokens, (context_length(policy.model.config) or 2**30) - 16)
    filler = [(11 + 5 * i) % len(policy.model.get_input_embeddings().weight) for i in range(length)]
    shared = filler + long.prompt
    alone = filler[::-1] + short.prompt
    wholes = [[*shared, b, c], [*alone, c, a]]
    with contextlib.closing(kind(policy, graphs=graphs)) as decoder:

        def step(rows: list[Any], tokens: list[int]) -> list[Tensor]:
            decoder.select(rows, 1)
            fed = to_device(tokens, decoder.device)
            return decoder.step(fed, lambda output, _: list(output), fed.float())

        ((first, second), (third,)), _ = decoder.start([shared, alone], [2, 1])
        step([first, second, third], [a, b, c])
        found = [step([second, third], [c, a])]
        if decoder.admits_midway:
            decoder.release(second)
            decoder.extend([first], [more])
            found.append(step([third, first], [b, c]))
            wholes += [[*wholes[1], b], [*shared, a, *more, c]]
    if graphs is not None and graphs.failure is not None:
        raise graphs.failure

    def whole() -> NextToken:
        return Decoder(policy).start(wholes, [1] * len(wholes))[1]

    def exact(place: int) -> Tensor:
        with policy.in_float32():
            return whole()[place]

    for place, own in enumerate(whole()):
        ours = torch.cat([output[place] for output in found])
        expect_close(ours, own, policy.model, "gives other results from its cache", exact=partial(exact, place))
