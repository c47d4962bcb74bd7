"""A reward from a sequence classifier."""

from typing import Any

import torch

from minirl import console
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, Message, as_text, joined, transcript
from minirl.config.settings import ModelSettings
from minirl.data.batch import Batch, Example
from minirl.data.prepare import without_old_turns
from minirl.errors import InputError
from minirl.models import load, vocabulary
from minirl.models.source import ModelSource, context_length
from minirl.rollout.completer import Completion
from minirl.runtime import BatchSize, Runtime


class ModelReward:
    """Scores prompt and completion together, as text rendered anew for the model's own tokenizer."""

    def __init__(
        self,
        source: ModelSource,
        label: str | None,
        settings: ModelSettings,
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
        self.classifier = load.load_model(source, "classifier", runtime, settings)
        self.model = self.classifier.model
        self.tokenizer = self.classifier.tokenizer
        config = self.model.config
        self.context = context_length(config) or self.tokenizer.model_max_length
        self._has_flattened = False
        self.column = _column(config, label, source)
        # Decoders have a `score` layer and are read at the end. Encoders bring special tokens of their own.
        self.renderer = ChatFormat(self.tokenizer, special_tokens) if hasattr(self.model, "score") else None

    def _example(self, prompt: list[int], completion: list[int]) -> Example:
        """Within the context, from the end. Trailing pad tokens go, since the model's own forward reads before them."""
        ids = prompt + completion
        if len(ids) > self.context and self._truncates:
            start = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            ids = start + ids[len(ids) - self.context + len(start) :]
        example = self.classifier.example(ids)
        ids = example.prompt + example.completions[0]
        if max(ids) >= vocabulary.size(self.model):
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise InputError(f"{self.source.key}: {self.source.name} has no embedding for its own token {token}")
        return example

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
        padded = self.classifier.padded

        def work() -> list[float]:
            scores = torch.zeros(len(batch), device=batch.device)
            for part in batch.split(self.size.value, whole_rows=True, padded=padded):
                scores[part.index] = self.classifier.scores(part, self.column)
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
