"""The one way from prompts and settings to completions with their text, for rollouts, comparisons and the CLI."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, Message, is_prefill, turn
from minirl.config.settings import RolloutSettings
from minirl.data.batch import Example
from minirl.engine.generator import Engine, Sample, generate_all
from minirl.engine.sampling import SamplingParams
from minirl.errors import InputError
from minirl.models.policy import Policy


class Completion(NamedTuple):
    example: Example
    ids: list[int]
    text: str  # of an episode, that of its last turn
    turns: list[Message] | None = None  # an episode's
    environment: Any = None
    reward: float | None = None  # the environment's
    still_thinking: bool = False  # it ends inside its reasoning, which the template or a prefill may have opened

    @property
    def content(self) -> Content:
        """In the form of its prompt."""
        return self.text if isinstance(self.example.source, str) else self.turns or [turn("assistant", self.text)]


class Completer:
    def __init__(self, engine: Engine, settings: RolloutSettings) -> None:
        model, s = engine.policy.model, settings
        if any(token >= model.get_input_embeddings().weight.shape[0] for token in s.stop_token_ids):
            raise InputError("rollout.stop_token_ids holds an id beyond the model's vocabulary")
        self.settings = settings
        self.engine, self._tokenizer, ends = engine, engine.policy.tokenizer, end_ids(engine.policy)
        special = {id for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        self.end_ids = ends + [id for id in s.stop_token_ids if id in special]  # the stops that are no text
        self._chat = ChatFormat(self._tokenizer)
        self.params = SamplingParams(
            s.max_new_tokens, s.temperature, s.top_k, s.top_p, ends + s.stop_token_ids, s.stop, self._tokenizer
        )

    def ending_also_at(self, ids: list[int]) -> "Completer":
        other = copy.copy(self)
        other.end_ids = self.end_ids + ids
        other.params = replace(self.params, stop_token_ids=[*self.params.stop_token_ids, *ids])
        return other

    def __call__(
        self, examples: list[Example], draws: np.ndarray, *, entropy: bool = False
    ) -> tuple[list[Completion], list[Sample]]:
        params = replace(self.params, return_entropy=entropy)
        requests = generate_all(self.engine, [example.prompt for example in examples], params, draws)
        completions = []
        for example, request in zip(examples, requests, strict=True):
            text = self.text(example, request.tokens)
            thinking = self.still_thinking(example, request, text)
            completions.append(Completion(example, request.tokens, text, still_thinking=thinking))
        return completions, requests

    def still_thinking(self, example: Example, request: Sample, text: str) -> bool:
        """Whether the request's last turn, which says `text`, ends inside its reasoning."""
        prefilled = isinstance(example.source, list) and is_prefill(example.source)
        prefill = example.source[-1]["content"] if prefilled else None  # type: ignore[index]
        return self._chat.ends_in_thought(text, example.prompt[-16:], prefill)

    def text(self, example: Example, ids: list[int]) -> str:
        """All but the terminator. Plain text is decoded after its prompt, since some tokenizers drop a first space."""
        return self._chat.decode(ids, self.end_ids, example.prompt if isinstance(example.source, str) else ())


def end_ids(policy: Policy) -> list[int]:
    """Every token that the tokenizer, its template or the model's configs count as an end."""
    return ChatFormat(policy.tokenizer).stop_ids(policy.model.config, getattr(policy.model, "generation_config", None))
