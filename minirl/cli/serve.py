"""`minirl serve`: the endpoint that agents train through, for a model that is only to be used."""

import argparse
import asyncio
import contextlib
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np

from minirl import calls, console, seeds
from minirl.allocation import tune_allocators
from minirl.chat.messages import turn
from minirl.cli.named_model import NamedModel
from minirl.config.settings import MAX_AUTO_LENGTH
from minirl.endpoint.dialogue import Dialogue, ServedModel
from minirl.endpoint.protocol import Answer, OnText, Refusal, Reply, Request
from minirl.endpoint.server import Server, is_loopback
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.errors import InputError, MinirlError
from minirl.rollout.collect import Collector
from minirl.train.setup import image_use

_REMEMBERED_REPLIES = 1024  # that a request can extend with their own tokens
_KEPT_CACHES = 8  # of conversations between their turns. Nothing says when one is over
_GREEDY_BELOW = 1e-3  # a lower temperature could overflow the logits


def main(args: argparse.Namespace) -> None:
    if not 0 <= args.port < 2**16:
        raise InputError("--port must be from 0 to 65535")
    if args.api_key == "":
        raise InputError("--api-key is empty")
    if args.api_key is None and not is_loopback(args.host):
        raise InputError(f"--host {args.host} may be reached from other machines, so it needs --api-key")
    tune_allocators()
    with contextlib.ExitStack() as reading:
        model = NamedModel(args, reading)
        if not model.chat.tokenizer.chat_template:
            raise InputError(f"{args.model} has no chat template, so it cannot answer conversations")
        largest_token = max(model.chat.prompt([turn("user", "Hello")]) + model.chat.end_ids)
        collector = model.plain_collector(
            model.source, model.new_tokens(), largest_token, image_use(model.chat, is_certain=False)
        )

    server = Server(Path(args.model).resolve().name)
    server.answers[args.api_key] = _answering(model, collector)

    async def serve() -> None:
        async with server.listening(args.host, args.port) as base_url:
            console.show(base_url)
            console.note("that is the client's base_url. Ctrl-C stops the server")
            await asyncio.Event().wait()

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), collector.generator.session():
            calls.run(serve())
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _answering(model: NamedModel, collector: Collector) -> Answer:
    served = ServedModel(collector.generator, model.chat, collector.turn_end_ids(), model.context, lambda: _KEPT_CACHES)
    dialogue = Dialogue(served, model.template_options, _REMEMBERED_REPLIES)
    run_params = collector.params()

    async def answer(request: Request, on_text: OnText | None) -> Reply:
        begun = dialogue.begin(request)
        rng = np.random.RandomState() if request.seed is None else seeds.generator(request.seed % 2**32)
        draws = uniforms(1, min(dialogue.room(begun), MAX_AUTO_LENGTH), rng)[0]
        try:
            return await dialogue.answer(begun, request, _as_asked(run_params, request), draws, on_text)
        except MinirlError as error:  # such as a lack of memory, which other requests may not meet
            console.warn(f"a request failed: {error}")
            raise Refusal(str(error), code="server_error", status=500) from error

    return answer


def _as_asked(params: SamplingParams, request: Request) -> SamplingParams:
    if request.temperature < _GREEDY_BELOW or request.top_p == 0:
        return replace(params, top_k=1)
    top_k = request.top_k if request.top_k > 0 else None
    return replace(params, temperature=request.temperature, top_p=request.top_p, top_k=top_k)
