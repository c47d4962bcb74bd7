"""The HTTP side of the endpoint. It is the only code that needs aiohttp, which is an extra."""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from minirl.chat.messages import Message
from minirl.endpoint import protocol
from minirl.endpoint.protocol import Answer, Json, Refusal, Request
from minirl.errors import InputError

try:
    from aiohttp import web
except ImportError as error:
    raise InputError("the endpoint needs minirl's extra `agents`. In the clone, run pip install '.[agents]'") from error

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 32 * 2**20
_OPEN_FILES = 10_240  # the most that macOS allows
_SHUTDOWN_SECONDS = 0.1  # that a request may go on for, once the server stops


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Gives each request to the function that its key stands for.

    The function under the key None answers everyone on this machine.
    """

    def __init__(self, model_name: str, on_refusal: Callable[[str | None, Refusal], None] | None = None) -> None:
        """`on_refusal` is told of a refused request, with its key, if that was a good one."""
        self.answers: dict[str | None, Answer] = {}
        self._model = {"id": model_name, "object": "model", "created": 0, "owned_by": "minirl"}
        self._on_refusal = on_refusal

    @contextlib.asynccontextmanager
    async def listening(self, host: str = LOOPBACK, port: int = 0) -> AsyncIterator[str]:
        """Serve inside, and give the base URL. Port 0 is any that is free."""
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A request is cancelled when its client hangs up, which frees its place in the batch.
        runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, backlog=1024).start()
            except OSError as error:
                raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
            name = f"[{host}]" if ":" in host else host
            yield f"http://{name}:{runner.addresses[0][1]}/v1"
        finally:
            await runner.cleanup()

    def for_local_clients(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which many clients of this process, or of its children, can connect."""
        _allow_many_sockets()
        return _without_proxy()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        try:
            key = self._key_of(http)
        except Refusal as refusal:
            return web.json_response(refusal.body(), status=refusal.status)
        try:
            return await self._route(http, self.answers[key])
        except Refusal as refusal:
            if self._on_refusal is not None:
                self._on_refusal(key, refusal)
            return web.json_response(refusal.body(), status=refusal.status)

    def _key_of(self, http: web.Request) -> str | None:
        if None in self.answers:
            # A web page can make a browser send requests to loopback, and under a name of its own.
            hosts = [http.url.host or ""]
            if "Origin" in http.headers:
                hosts.append(http.headers["Origin"].partition("//")[2].rsplit(":", 1)[0].strip("[]"))
            if not all(map(is_loopback, hosts)):
                raise Refusal("Without a key, only this machine is served", code="invalid_api_key", status=403)
            return None
        given = http.headers.get("Authorization", "").partition(" ")[2].encode(errors="replace")
        for key in self.answers:
            if key is not None and hmac.compare_digest(key.encode(), given):
                return key
        raise Refusal("The API key is wrong, or its episode is over", code="invalid_api_key", status=401)

    async def _route(self, http: web.Request, answer: Answer) -> web.StreamResponse:
        path = http.path.replace("//", "/").rstrip("/")
        if http.method == "GET" and path == "/v1/models":
            return web.json_response({"object": "list", "data": [self._model]})
        if http.method == "GET" and path.startswith("/v1/models/"):
            return web.json_response(self._model)
        if http.method != "POST" or path != "/v1/chat/completions":
            served = "POST /v1/chat/completions and GET /v1/models"
            raise Refusal(f"minirl serves {served}, and not {http.method} {path:.100}", code="unknown_url", status=404)

        request = protocol.read_request(await _body(http))
        if request.stream:
            return await _stream(http, request, answer)
        return web.json_response(protocol.completion(request, await answer(request, None)))


async def _body(http: web.Request) -> bytes:
    if (http.content_length or 0) <= MAX_REQUEST_BYTES:
        with contextlib.suppress(web.HTTPRequestEntityTooLarge):
            return await http.read()
    raise Refusal(f"A request may have at most {MAX_REQUEST_BYTES:,} bytes", code="request_too_large", status=413)


async def _stream(http: web.Request, request: Request, answer: Answer) -> web.StreamResponse:
    """Send a reply as server-sent events. They begin with its text, so a refusal has its status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    chunks = protocol.Chunks(request)

    async def send(events: list[Json]) -> None:
        if not response.prepared:
            await response.prepare(http)
            events = [chunks.first(), *events]
        for event in events:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

    texts: asyncio.Queue[Message | None] = asyncio.Queue()
    with contextlib.suppress(ConnectionError):
        async with _running(answer(request, texts.put_nowait)) as answering:
            answering.add_done_callback(lambda _: texts.put_nowait(None))
            while (message := await texts.get()) is not None:
                await send(chunks.up_to(message))
            try:
                await send(chunks.last(await answering))
            except Refusal as refusal:
                if not response.prepared:
                    raise
                await send([refusal.body()])
        await response.write(b"data: [DONE]\n\n")
    return response


@contextlib.asynccontextmanager
async def _running(awaitable: Awaitable[Any]) -> AsyncIterator[asyncio.Future[Any]]:
    """Give a task that does not outlast the block."""
    task = asyncio.ensure_future(awaitable)
    try:
        yield task
    finally:
        task.cancel()


@contextlib.contextmanager
def _without_proxy() -> Iterator[None]:
    """Keep clients from sending their requests for loopback, and their keys, to a proxy."""
    before = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    exempt = before["no_proxy"] or before["NO_PROXY"]
    if exempt != "*":
        os.environ.update(dict.fromkeys(before, f"{exempt},127.0.0.1" if exempt else "127.0.0.1"))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _allow_many_sockets() -> None:
    """Each running agent takes two, and macOS allows a process 256 files unless it asks for more."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard >= 0 else _OPEN_FILES, hard))
