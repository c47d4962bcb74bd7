"""The reward that a sequence classifier gives."""

import contextlib
from typing import Any

import torch

from minirl import console, images
from minirl.allocation import BatchSize
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, Message, as_text, joined, transcript
from minirl.data.batch import Batch, Example
from minirl.data.prepare import without_old_turns
from minirl.errors import InputError
from minirl.models import vocabulary
from minirl.models.network import ImageUse
from minirl.models.scorer import Classifier
from minirl.models.source import ModelSource, context_length
from minirl.rollout.trajectory import Trajectory


class RewardModel:
    """Scores a prompt and its completion together, as text rendered for the model's own tokenizer.

    A text that is longer than the model's context gets no score. If it `truncates`, the text loses
    its start instead.
    """

    def __init__(
        self,
        source: ModelSource,
        classifier: Classifier,
        label: str | None,
        size: BatchSize,
        special_tokens: str = "text",
        *,
        truncates: bool = False,
        processor_options: dict[str, Any] | None = None,
    ) -> None:
        config = classifier.model.config
        self.source = source
        self.classifier = classifier
        self._size = size
        self._truncates = truncates
        self._tokenizer = classifier.tokenizer
        self._pad_id = config.get_text_config().pad_token_id
        self._context = context_length(config) or self._tokenizer.model_max_length
        self._column = _label_column(config, label, source)
        # A decoder is read at its end token. An encoder brings special tokens of its own.
        is_decoder = hasattr(classifier.model, "score")
        self._chat = (
            ChatFormat(self._tokenizer, special_tokens, source.processor_loader(processor_options or {}))
            if is_decoder
            else None
        )
        self._has_tried_images = False
        self._warn_once = console.WarnOnce()

    def __call__(self, trajectories: list[Trajectory]) -> list[float | None]:
        sequences = [self._tokenise(trajectory) for trajectory in trajectories]
        fitting = [place for place, ids in enumerate(sequences) if len(ids) <= self._context]
        if len(fitting) < len(sequences):
            self._warn_once(
                "length",
                f"{self.source.key}: {self.source.name} reads {self._context:,} tokens, and gives no score to a "
                "longer prompt and completion. With data.overlong=truncate, it scores their end",
            )
        scores = self._scores([sequences[place] for place in fitting]) if fitting else []
        by_place = dict(zip(fitting, scores, strict=True))
        return [by_place.get(place) for place in range(len(sequences))]

    @torch.no_grad()
    def _scores(self, sequences: list[list[int]]) -> list[float]:
        classifier = self.classifier
        batch = Batch([Example(ids[:-1], [ids[-1:]]) for ids in sequences], classifier.model.device)

        def score() -> list[float]:
            scores = torch.zeros(len(batch), device=batch.device)
            for part in batch.split(self._size.value, whole_rows=True, padded=classifier.padded):
                scores[part.index] = classifier.scores(part, self._column)
            return scores.tolist()

        whole = batch.tokens(padded=classifier.padded)
        return self._size.retry_on_oom(score, whole, max(map(len, sequences)))

    def _tokenise(self, trajectory: Trajectory) -> list[int]:
        prompt = self._readable(trajectory.source)
        turns = self._readable(trajectory.turns or [])
        tools = trajectory.row.columns.get("tools")
        if not turns or isinstance(prompt, str):
            return self._encode(prompt, trajectory.text, tools)
        try:
            return self._encode(joined(prompt, turns[:-1]), trajectory.text, tools)
        except InputError as error:  # what the policy wrote must not end the run
            outcome = "It reads such an episode as one reply that holds all turns"
            self._warn_once("turns", f"{self.source.key}: {error}. {outcome}")
            return self._encode(prompt, transcript(turns), tools)

    def _readable(self, content: Any) -> Any:
        """Return a conversation as it is if the model can be shown its images, and else without them."""
        if not images.pictures_of(content):
            return content
        scorer = self.classifier.packed
        if scorer is not None and self._chat is not None and not self._has_tried_images:
            self._has_tried_images = True
            with contextlib.suppress(InputError):
                scorer.take_images(ImageUse(self._chat.processor, is_certain=True))
        if scorer is not None and scorer.tower is not None:
            return content
        self._warn_once(
            "images", f"{self.source.key}: {self.source.name} cannot read images, and scores the text without them"
        )
        return [message | {"content": message["content"].replace(images.MARK, "")} for message in content]

    def _encode(self, prompt: Content, reply: str, tools: Any) -> list[int]:
        if self._chat is None:
            return self._encode_for_encoder(as_text(prompt) + reply)
        if isinstance(prompt, str) or not self._tokenizer.chat_template:
            asked, answered = self._chat.sequence(as_text(prompt), reply, tools)
            ids = asked + answered
        else:
            ids = self._encode_chat(self._chat, prompt, reply, tools)

        if len(ids) > self._context and self._truncates and not images.image_tokens(ids):
            start = ids[:1] if ids[0] == self._tokenizer.bos_token_id else []
            ids = start + ids[len(ids) - self._context + len(start) :]
        # The model's own forward reads its score before any padding at the end.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids = ids[:-1]
        if max(ids) >= vocabulary.size(self.classifier.model):
            token = self._tokenizer.convert_ids_to_tokens(max(ids))
            raise InputError(f"{self.source.key}: {self.source.name} has no embedding for its own token {token}")
        return ids

    def _encode_chat(self, chat: ChatFormat, prompt: list[Message], reply: str, tools: Any) -> list[int]:
        """Return a conversation's tokens. One that is too long loses its oldest turns, if it may."""

        def encode(messages: list[Message]) -> list[int]:
            asked, answered = chat.sequence(messages, reply, tools)
            return asked + answered + chat.ending[1:]

        ids = encode(prompt)
        if len(ids) <= self._context or not self._truncates:
            return ids
        return encode(without_old_turns(prompt, lambda turns: len(encode(turns)), self._context))

    def _encode_for_encoder(self, text: str) -> list[int]:
        self._tokenizer.truncation_side = "left"
        encoding = self._tokenizer(
            text,
            truncation=self._truncates,
            max_length=self._context if self._truncates else None,
            split_special_tokens=True,
            verbose=False,
        )
        return encoding["input_ids"]


def _label_column(config: Any, label: str | None, source: ModelSource) -> int:
    """Return which of the model's outputs stands for `label`."""
    key = source.key.removesuffix("model") + "label"
    if config.num_labels == 1:
        if label is not None:
            raise InputError(f"{key}: {source.name} has one output, so it takes no label")
        return 0
    columns = {name: column for column, name in config.id2label.items()}
    if label not in columns:
        raise InputError(f"{key} must name one of the classes of {source.name}: {', '.join(columns)}")
    return columns[label]
