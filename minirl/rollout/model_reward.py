"""A reward from a sequence classifier."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from minirl import console
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, Message, as_text, joined, transcript
from minirl.data.batch import Batch, Example
from minirl.data.prepare import without_old_turns
from minirl.errors import InputError
from minirl.models import fast_layers, load, selfcheck, vocabulary
from minirl.models.attention import use_attention
from minirl.models.network import Autocast
from minirl.models.packing import pad
from minirl.models.scorer import Scorer
from minirl.models.selfcheck import in_float32
from minirl.models.source import ModelSource, context_length
from minirl.rollout.completer import Completion
from minirl.runtime import BatchSize, Runtime


class ModelReward:
    """Scores prompt and completion together, as text rendered anew for the model's own tokenizer."""

    def __init__(
        self,
        source: ModelSource,
        label: str | None,
        dtype: torch.dtype,
        runtime: Runtime,
        size: BatchSize,
        special_tokens: str = "text",
        *,
        truncates: bool = False,
    ) -> None:
        """A text that is longer than the model's context gets no score, unless it `truncates`, and loses its start."""
        self._truncates = truncates
        self._has_declined = False
        self.source, self.runtime, self.size = source, runtime, size
        self.model, self.tokenizer = load.frozen_classifier(source, dtype, runtime.device).model, source.tokenizer()
        fast_layers.use_fast_layers(self.model, source.name, gradients=False)
        config = self.model.config
        self.pad_id = config.get_text_config().pad_token_id
        self.context = context_length(config) or self.tokenizer.model_max_length
        self._has_flattened = False
        self.column = _column(config, label, source)
        # Decoders have a `score` layer and are read at the end. Encoders bring special tokens of their own.
        self.renderer = ChatFormat(self.tokenizer, special_tokens) if hasattr(self.model, "score") else None
        self.scorer = self._fast_scorer(source.name) if self.renderer and config.num_labels == 1 else None

    @torch.no_grad()
    def _fast_scorer(self, name: str) -> Scorer | None:
        """The packed path, if it gives the model's own scores."""
        probe, stock = selfcheck.probe(self.model), self.model.config._attn_implementation
        batch = Batch([self._example(e.prompt, c) for e in probe.examples for c in e.completions], probe.device)

        def own_scores(autocast: Autocast) -> Tensor:
            return torch.cat([self._own(batch.rows([row]), autocast) for row in range(len(batch))])

        def exact() -> Tensor:
            with contextlib.ExitStack() as stack:
                stack.callback(use_attention, self.model, self.model.config._attn_implementation)
                use_attention(self.model, stock)
                stack.enter_context(in_float32(self.model))
                return own_scores(contextlib.nullcontext)

        own = own_scores(self.runtime.autocast)
        passed: list[Scorer] = []

        def check() -> None:
            scorer = Scorer(self.model, self.tokenizer, name, self.runtime.autocast)
            with self.runtime.autocast():
                selfcheck.expect_close(scorer.scores(batch), own, self.model, "has a head of its own kind", exact=exact)
            passed.append(scorer)

        if (reason := selfcheck.failure_of(check)) is not None:
            use_attention(self.model, stock)
            selfcheck.report_fallback(name, reason, "its own forward pass")
        return passed[0] if passed else None

    def _example(self, prompt: list[int], completion: list[int]) -> Example:
        """Within the context, from the end. Trailing pad tokens go, since the model's own forward reads before them."""
        ids = prompt + completion
        if len(ids) > self.context and self._truncates:
            start = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            ids = start + ids[len(ids) - self.context + len(start) :]
        while len(ids) > 1 and ids[-1] == self.pad_id:
            ids = ids[:-1]
        if max(ids) >= vocabulary.size(self.model):
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise InputError(f"{self.source.key}: {self.source.name} has no embedding for its own token {token}")
        return Example(ids[:-1], [ids[-1:]])

    def _render(self, completion: Completion) -> Example:
        prompt, turns, tools = completion.example.source, completion.turns, completion.example.columns.get("tools")
        if not turns or isinstance(prompt, str):
            return self._rendered(prompt, completion.text, tools)
        try:
            return self._rendered(joined(prompt, turns[:-1]), completion.text, tools)
        except InputError as error:  # what the policy wrote must not end the run
            if not self._has_flattened:
                console.warn(f"{self.source.key}: {error}. It reads such an episode as one reply that holds all turns")
            self._has_flattened = True
            return self._rendered(prompt, transcript(turns), tools)

    def _rendered(self, prompt: Content, text: str, tools: Any) -> Example:
        if not (self.renderer and self.tokenizer.chat_template):
            prompt = as_text(prompt)
        if self.renderer:
            return self._example(*self._sequence(self.renderer, prompt, text, tools))
        self.tokenizer.truncation_side = "left"
        options: dict[str, Any] = {"truncation": self._truncates, "split_special_tokens": True, "verbose": False}
        options |= {"max_length": self.context} if self._truncates else {}
        ids = self.tokenizer(f"{prompt}{text}", **options)["input_ids"]
        return Example(ids[:-1], [ids[-1:]])

    def _sequence(self, renderer: ChatFormat, prompt: Content, text: str, tools: Any) -> tuple[list[int], list[int]]:
        """A conversation that is longer than the context loses its oldest turns."""
        if isinstance(prompt, str):
            return renderer.sequence(prompt, text, tools)

        def rendered(turns: list[Message]) -> tuple[list[int], list[int]]:
            asked, answer = renderer.sequence(turns, text, tools)
            return asked, answer + renderer.ending[1:]

        if sum(map(len, whole := rendered(prompt))) <= self.context or not self._truncates:
            return whole
        return rendered(without_old_turns(prompt, lambda turns: sum(map(len, rendered(turns))), self.context))

    def _own(self, batch: Batch, autocast: Autocast | None = None) -> Tensor:
        rows = [e.prompt + e.completions[0] for e in batch.examples]
        groups = [rows] if self.pad_id is not None else [[row] for row in rows]
        with (autocast or self.runtime.autocast)():
            outputs = [self.model(**pad(group, batch.device, fill=self.pad_id or 0)).logits for group in groups]
        logits = torch.cat(outputs).float()
        if logits.shape[1] == 1:
            return logits[:, 0]
        others = logits.index_fill(1, logits.new_tensor([self.column], dtype=torch.long), -torch.inf)
        return logits[:, self.column] - others.logsumexp(1)

    def __call__(self, completions: list[Completion]) -> list[float | None]:
        examples = list(map(self._render, completions))
        fitting = {place: each for place, each in enumerate(examples) if len(each.prompt) < self.context}
        if len(fitting) < len(examples) and not self._has_declined:
            self._has_declined = True
            console.warn(
                f"{self.source.key}: {self.source.name} reads {self.context:,} tokens, and gives no score to a longer "
                "prompt and completion. With data.overlong=truncate, it scores their end"
            )
        scores = self._scores(Batch(list(fitting.values()), self.runtime.device)) if fitting else []
        return list(map(dict(zip(fitting, scores, strict=True)).get, range(len(examples))))

    @torch.no_grad()
    def _scores(self, batch: Batch) -> list[float]:
        padded = self.scorer is None or self.scorer.layout.padded

        def work() -> list[float]:
            scores = torch.zeros(len(batch), device=batch.device)
            for part in batch.split(self.size.value, whole_rows=True, padded=padded):
                scores[part.index] = self.scorer.scores(part) if self.scorer else self._own(part)
            return scores.tolist()

        return self.size.retry_on_oom(work, batch.tokens(padded=padded), max(len(e.prompt) + 1 for e in batch.examples))


def _column(config: Any, label: str | None, source: ModelSource) -> int:
    key, labels = source.key.removesuffix("model") + "label", {name: i for i, name in config.id2label.items()}
    if config.num_labels == 1:
        if label is not None:
            raise InputError(f"{key}: {source.name} has one output, so it takes no label")
        return 0
    if label not in labels:
        raise InputError(f"{key} must name one of the classes of {source.name}: {', '.join(labels)}")
    return labels[label]
