"""A `Generator` that says what it is told to. Pass it as `generator=` to `train` or to `Setup`."""

import asyncio
import contextlib

import numpy as np

from minirl.engine.generator import Sample


class ScriptedGenerator:
    """Answers each request with a text or a list of tokens.

    `script` is a list with the answer for each turn of an episode, of which the last one repeats.
    Or it is a function `script(context, turn)`, where `context` is the decoded text so far.

    A text gets `end`, or else the tokenizer's end token. Tokens are taken as they are. An answer is
    cut at its first stop and at the request's limit, as a sample would be. Each token has `logp`.
    """

    def __init__(self, script, *, end=None, logp=-1.0):
        self.script = script
        self.end = end
        self.logp = logp
        self.contexts = []  # the tokens of each request, in order
        self.kept = set()  # the caches that have been neither used nor released
        self.in_session = False

    @contextlib.contextmanager
    def session(self):
        self.in_session = True
        try:
            yield
        finally:
            self.in_session = False

    async def generate(self, tokens, params, draws, cached=None, *, keep=False, on_tokens=None):
        assert self.in_session
        self.contexts.append(list(tokens))
        turn = 0
        if cached is not None:
            turn = cached.cache.turn + 1
            self.release(cached)
        await asyncio.sleep(0)  # the other episodes get their turn, as they would under the engine

        answer = self._answer(tokens, turn, params.tokenizer)[: len(draws)]
        stops = [end for end in range(1, len(answer) + 1) if params.stops(answer[:end], 0)]
        if stops:
            answer = answer[: stops[0]]
        if on_tokens is not None:
            on_tokens(answer)

        scores = np.zeros((len(answer), 3), np.float32)
        scores[:, 0] = self.logp
        cache = _Cache(turn)
        if keep:
            self.kept.add(cache)
        return Sample(answer, scores, bool(stops), cache)

    def release(self, sample):
        self.kept.discard(sample.cache)

    def _answer(self, tokens, turn, tokenizer):
        if callable(self.script):
            answer = self.script(tokenizer.decode(tokens), turn)
        else:
            answer = self.script[min(turn, len(self.script) - 1)]
        if not isinstance(answer, str):
            return list(answer)
        end = tokenizer.eos_token if self.end is None else self.end
        return tokenizer.encode(answer + end, add_special_tokens=False)


class _Cache:
    def __init__(self, turn):
        self.turn = turn
