"""Ways to get the next token's logits. The engine takes the fastest that passes its check."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minirl.core.batch import Batch, to_device
from minirl.core.example import Example
from minirl.models.attention import Unsupported
from minirl.models.policy import NextToken, Policy
from minirl.models.selfcheck import expect_close, probe

PREFILL_TOKENS = 1024  # per forward pass on a CPU, and eight times as many elsewhere


def prefill_tokens(device: torch.device) -> int:
    return PREFILL_TOKENS * (1 if device.type == "cpu" else 8)


@dataclass(eq=False)
class _TokenRow:
    tokens: list[int]


class Decoder:
    """Feeds the whole sequence again for each token. It is slow, and right for any causal model.

    A row stands for the tokens that were fed to one sequence. What it holds is each decoder's own affair.
    """

    description = "sampling without a cache"
    admits_midway = True  # whether rows can join others that have begun
    steps_per_sync = 1  # above 1, ended rows are fed until the host hears of it
    capture_failure: Unsupported | None = None  # why it has gone on without a CUDA graph

    def __init__(self, policy: Policy, steps: int | None = None) -> None:
        """`steps` is the most tokens that a row will sample, if that is known."""
        self.policy, self.device = policy, policy.model.device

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

    def step(self, tokens: Tensor) -> NextToken:
        """Feeds one token to each selected row. The result is valid until the next step."""
        return self.extend(self.rows, tokens[:, None].tolist())

    def rewind(self, row: Any, steps: int) -> None:
        """Forgets a row's last tokens. Needed only where `steps_per_sync` is above 1."""

    def release(self, row: Any) -> None:
        """The row will not be fed again."""

    def unshared(self, row: Any) -> Any:
        """For measuring: in place of a new row, one that costs as much as if it shared none of its tokens."""
        return row

    def close(self) -> None:
        """Free the cache and the graph now. After compiling, the decoder is in a cycle that would hold them."""
        vars(self).clear()

    def _whole(self, sequences: list[list[int]]) -> NextToken:
        # The layout reads the place that predicts a completion's first token, and does not feed that token.
        layout = self.policy.layout(Batch([Example(tokens, [[0]]) for tokens in sequences], self.device))
        return self.policy.next_token(layout.inputs, layout.gather)


@torch.no_grad()
def check_decoder(policy: Policy, kind: type[Decoder]) -> None:
    """Uneven rows share a prompt, step, leave, come back extended and join. All must equal a whole forward pass."""
    short, long = probe(policy.model).examples
    (a, b, c), more = short.completions[0], long.completions[1][:2]
    wholes = [[*long.prompt, b, c], [*short.prompt, c, a]]
    with contextlib.closing(kind(policy)) as decoder:

        def step(rows: list[Any], tokens: list[int]) -> NextToken:
            decoder.select(rows, 1)
            return NextToken(*(x.clone() for x in decoder.step(to_device(tokens, decoder.device))))

        ((first, second), (third,)), _ = decoder.start([long.prompt, short.prompt], [2, 1])
        step([first, second, third], [a, b, c])
        found = [step([second, third], [c, a])]
        if decoder.admits_midway:
            decoder.release(second)
            decoder.extend([first], [more])
            found.append(step([third, first], [b, c]))
            wholes += [[*wholes[1], b], [*long.prompt, a, *more, c]]
        if decoder.capture_failure is not None:
            raise decoder.capture_failure
    own = Decoder(policy).start(wholes, [1] * len(wholes))[1]
    for ours, theirs in zip(zip(*found, strict=True), own, strict=True):
        expect_close(torch.cat(ours), theirs, policy.model, "gives other results from its cache")
