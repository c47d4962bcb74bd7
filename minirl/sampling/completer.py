"""The one way from prompts and settings to completions with their text, for rollouts, comparisons and the CLI."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from minirl.config.settings import RolloutSettings
from minirl.core.errors import InputError
from minirl.core.example import Example
from minirl.data import Renderer
from minirl.models.policy import Policy
from minirl.sampling.drawing import SamplingParams
from minirl.sampling.engine import Engine
from minirl.sampling.scheduler import Request


class Completion(NamedTuple):
    example: Example
    ids: list[int]
    text: str


class Completer:
    def __init__(self, engine: Engine, settings: RolloutSettings) -> None:
        model, s = engine.policy.model, settings
        if any(token >= model.get_input_embeddings().weight.shape[0] for token in s.stop_token_ids):
            raise InputError("rollout.stop_token_ids holds an id beyond the model's vocabulary")
        self.engine, self._tokenizer, self._end_ids = engine, engine.policy.tokenizer, end_ids(engine.policy)
        stop_ids = self._end_ids + s.stop_token_ids
        self.params = SamplingParams(
            s.max_new_tokens, s.temperature, s.top_k, s.top_p, stop_ids, s.stop, self._tokenizer
        )

    def __call__(
        self, examples: list[Example], draws: Tensor, *, entropy: bool = False
    ) -> tuple[list[Completion], list[Request]]:
        params = replace(self.params, return_entropy=entropy)
        requests = self.engine.complete([example.prompt for example in examples], draws, params)
        pairs = zip(examples, requests, strict=True)
        return [Completion(e, request.tokens, self._text(e, request.tokens)) for e, request in pairs], requests

    def _text(self, example: Example, ids: list[int]) -> str:
        """Plain text is decoded after its prompt, since some tokenizers drop a space at the start."""

        def decode(ids: list[int]) -> str:
            return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        context = example.prompt[-4:] if isinstance(example.source, str) else []
        ids = ids[:-1] if ids and ids[-1] in self._end_ids else ids
        before, after = decode(context), decode(context + ids)
        return after.removeprefix(before) if after.startswith(before) else decode(ids)


def end_ids(policy: Policy) -> list[int]:
    """Every token that the tokenizer, its template or the model's configs count as an end."""
    ids = set(Renderer(policy.tokenizer).end_ids)
    for config in policy.model.config.get_text_config(), getattr(policy.model, "generation_config", None):
        named = getattr(config, "eos_token_id", None)
        ids.update(named if isinstance(named, list | tuple) else [] if named is None else [named])
    return sorted(ids)
