"""The account of a source's rows: what was read, changed and left out."""

from dataclasses import dataclass, field

from minirl.data.rendering import Tokens


@dataclass
class RowCounts:
    """Source rows by what became of them. It is cached as JSON, so all its keys are strings."""

    layout: str = ""
    read: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    first: dict[str, int] = field(default_factory=dict)  # each reason's first row
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # histograms of lengths before truncation
    cut: int = 0  # tokens of running text that were truncated or dropped
    unshown: int = 0  # rows that were dropped since the chat template leaves a part of them out
    added: list[int] = field(default_factory=list)  # the tokenizer's added tokens that the rows hold
    largest: int = 0  # the highest id in them
    calls: bool = False  # whether any row has a tool call

    def add(self, reason: str) -> None:
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        self.first.setdefault(reason, self.read)

    def measure(self, tokens: Tokens) -> None:
        lengths = [len(completion) for completion in tokens.completions]
        sizes = {"prompt": len(tokens.prompt)}
        if lengths:
            sizes |= {"completion": max(lengths), "together": len(tokens.prompt) + max(lengths)}
        if len(lengths) == 2:
            sizes["difference"] = lengths[0] - lengths[1]
        for name, size in sizes.items():
            histogram = self.sizes.setdefault(name, {})
            histogram[str(size)] = histogram.get(str(size), 0) + 1

    def lines(self) -> list[str]:
        lines = [
            f"  {self.reasons[reason]:,} {reason} (first: row {row})" for reason, row in sorted(self.first.items())
        ]
        if self.cut:
            total = sum(int(size) * count for size, count in self.sizes["together"].items())
            share = f"{self.cut:,} of the text's {total:,} tokens ({self.cut / total:.0%})"
            return [*lines, f"  {share} are cut. data.overlong=auto keeps them all"]
        long = any(reason.endswith(" tokens") or "truncat" in reason for reason in self.reasons)
        return lines + ["  a higher data.max_length keeps more, up to the model's context"] * long
