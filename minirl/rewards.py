"""Rewards from models and from Python functions."""

import asyncio
import copy
import inspect
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl import plugins
from minirl.batch import Batch
from minirl.data import Renderer, Rows
from minirl.errors import InputError, MinirlError
from minirl.example import Content, Example, as_text
from minirl.learner import Size
from minirl.models import build, kernels, selfcheck
from minirl.models.attention import use_attention
from minirl.models.layouts import pad
from minirl.models.loading import Source, context_length
from minirl.models.scorer import Scorer
from minirl.runtime import Runtime


class Sample(NamedTuple):
    example: Example
    ids: list[int]
    text: str


Reward = Callable[[list[Sample]], Sequence[float | None]]

_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number."""
    *before, rest = re.split(r"####|\\boxed\{", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    numbers = re.findall(_NUMBER, rest)
    return Decimal(re.sub("[$,]", "", numbers[0 if before else -1])) if numbers else None


def exact_answer(completions: list[Content], answer: list[Any]) -> list[float | None]:
    """1 where the completion's final number is that of the `answer` column, and else 0."""
    rewards: list[float | None] = []
    for completion, truth in zip(completions, answer, strict=True):
        wanted = Decimal(str(truth)) if type(truth) in (int, float) else final_number(str(truth))
        if truth is not None and wanted is None:
            raise ValueError(f"the answer {truth!r} holds no number")
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        rewards.append(None if truth is None else float(final_number(text) == wanted))
    return rewards


class FunctionReward:
    """Calls a function with the keywords that it accepts, as TRL does."""

    def __init__(self, reference: str, key: str, rows: Rows) -> None:
        columns = {name for example in rows.take(range(min(len(rows), 1000))) for name in example.columns}
        self.key, self.columns = key, columns
        self.function = exact_answer if reference == "exact_answer" else plugins.attribute(reference, key)
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.accepted = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in named}
        offered = {"prompts", "completions", "completion_ids", *columns}
        if lacking := [p.name for p in named if p.default is p.empty and p.name not in offered]:
            raise InputError(
                f"{key}: {reference} needs `{lacking[0]}`, and the data gives {', '.join(sorted(offered))}"
            )

    def __call__(self, samples: list[Sample]) -> list[float | None]:
        names = sorted(self.columns.union(*(sample.example.columns for sample in samples)))
        arguments: dict[str, Any] = {
            name: [sample.example.columns.get(name) for sample in samples] for name in names
        } | {
            "prompts": [sample.example.source for sample in samples],
            "completions": [
                s.text if isinstance(s.example.source, str) else [{"role": "assistant", "content": s.text}]
                for s in samples
            ],
            "completion_ids": [sample.ids for sample in samples],
        }
        wanted = {  # copies, so that a function that changes them changes nothing else
            name: [copy.deepcopy(value) for value in values]
            for name, values in arguments.items()
            if self.accepted is None or name in self.accepted
        }
        try:
            result = self.function(**wanted)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            raise MinirlError(f"{self.key} raised {plugins.describe(error)}") from error
        try:
            rewards = [None if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError) as error:
            raise MinirlError(f"{self.key} must return a list of numbers or None, not {result!r:.200}") from error
        if len(rewards) != len(samples):
            raise MinirlError(f"{self.key} returned {len(rewards)} rewards for {len(samples)} completions")
        return rewards


class ModelReward:
    """Scores prompt and completion together, as text rendered anew for the model's own tokenizer."""

    def __init__(self, source: Source, label: str | None, dtype: torch.dtype, runtime: Runtime, size: Size) -> None:
        self.runtime, self.size = runtime, size
        self.model, self.tokenizer = build.frozen_classifier(source, dtype, runtime.device), source.tokenizer()
        kernels.use_fast_kernels(self.model)
        config = self.model.config
        self.pad_id = config.get_text_config().pad_token_id
        self.context = context_length(config) or self.tokenizer.model_max_length
        self.column = _column(config, label, source)
        # Decoders have a `score` layer and are read at the end. Encoders bring special tokens of their own.
        self.renderer = Renderer(self.tokenizer) if hasattr(self.model, "score") else None
        self.scorer = self._fast_scorer(source.name) if self.renderer and config.num_labels == 1 else None

    @torch.no_grad()
    def _fast_scorer(self, name: str) -> Scorer | None:
        """The packed path, if it gives the model's own scores."""
        probe, stock = selfcheck.probe(self.model), self.model.config._attn_implementation
        batch = Batch([self._example(e.prompt, c) for e in probe.examples for c in e.completions], probe.device)
        own = torch.cat([self._own(batch.rows([row])) for row in range(len(batch))])
        passed: list[Scorer] = []

        def check() -> None:
            scorer = Scorer(self.model, self.tokenizer, name, self.runtime.autocast)
            with self.runtime.autocast():
                selfcheck.expect(scorer.scores(batch), own, self.model, "has a head of its own kind")
            passed.append(scorer)

        if (reason := selfcheck.why_not(check)) is not None:
            use_attention(self.model, stock)
            selfcheck.report(name, reason, "its own forward pass")
        return passed[0] if passed else None

    def _example(self, prompt: list[int], completion: list[int]) -> Example:
        """Within the context, from the end. Trailing pad tokens go, since the model's own forward reads before them."""
        ids = prompt + completion
        if len(ids) > self.context:
            start = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            ids = start + ids[len(ids) - self.context + len(start) :]
        while len(ids) > 1 and ids[-1] == self.pad_id:
            ids = ids[:-1]
        return Example(ids[:-1], [ids[-1:]])

    def _render(self, sample: Sample) -> Example:
        prompt, text = sample.example.source, sample.text
        if not (self.renderer and self.tokenizer.chat_template):
            prompt = as_text(prompt)
        if self.renderer:
            prompt_ids, ids = self.renderer.sequence(prompt, text, sample.example.columns.get("tools"))
            return self._example(prompt_ids, ids if isinstance(prompt, str) else ids + self.renderer.ending[1:])
        self.tokenizer.truncation_side = "left"
        options = {"truncation": True, "max_length": self.context, "split_special_tokens": True}
        ids = self.tokenizer(f"{prompt}{text}", **options)["input_ids"]
        return Example(ids[:-1], [ids[-1:]])

    def _own(self, batch: Batch) -> Tensor:
        rows = [e.prompt + e.completions[0] for e in batch.examples]
        groups = [rows] if self.pad_id is not None else [[row] for row in rows]
        with self.runtime.autocast():
            outputs = [self.model(**pad(group, batch.device, fill=self.pad_id or 0)).logits for group in groups]
        logits = torch.cat(outputs).float()
        if logits.shape[1] == 1:
            return logits[:, 0]
        others = logits.index_fill(1, logits.new_tensor([self.column], dtype=torch.long), -torch.inf)
        return logits[:, self.column] - others.logsumexp(1)

    @torch.no_grad()
    def __call__(self, samples: list[Sample]) -> list[float]:
        batch = Batch([self._render(sample) for sample in samples], self.runtime.device)
        padded = self.scorer is None or self.scorer.layout.padded

        def work() -> list[float]:
            scores = torch.zeros(len(batch), device=batch.device)
            for part in batch.split(self.size.value, whole_rows=True, padded=padded):
                scores[part.index] = self.scorer.scores(part) if self.scorer else self._own(part)
            return scores.tolist()

        return self.size.fit(work, batch.tokens(padded=padded), max(len(e.prompt) + 1 for e in batch.examples))


def _column(config: Any, label: str | None, source: Source) -> int:
    key, labels = source.key.removesuffix("model") + "label", {name: i for i, name in config.id2label.items()}
    if config.num_labels == 1:
        if label is not None:
            raise InputError(f"{key}: {source.name} has one output, so it takes no label")
        return 0
    if label not in labels:
        raise InputError(f"{key} must name one of the classes of {source.name}: {', '.join(labels)}")
    return labels[label]


def rate(name: str, reward: Reward, samples: list[Sample]) -> list[float]:
    """The rewards, with NaN where one was declined with None."""
    rewards = reward(samples)
    for value, sample in zip(rewards, samples, strict=True):
        if value is not None and not math.isfinite(value):
            raise MinirlError(f"rewards.{name} gave {value} for {sample.text!r:.200}. A function declines with None")
    return [math.nan if value is None else value for value in rewards]
