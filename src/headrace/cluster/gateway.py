"""The app in front of the replicas. It only passes requests on: keys, origins and routes are the replicas' business."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.types import Receive, Scope, Send

from headrace.cluster.affinity import prefix_blocks
from headrace.cluster.merge import MERGES
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings
from headrace.cluster.wire import Reply, Request
from headrace.errors import EngineDeadError
from headrace.protocols.failures import Failure, plain_error
from headrace.protocols.http import Endpoint, Exchange, StreamFormat
from headrace.protocols.openai import routes as openai
from headrace.protocols.openai.answer import EVENTS
from headrace.server.auth import Keys

_RETRY_SECONDS = 0.2
_ASK_ALL_SECONDS = 5

# By the start of a path: how to tell a client that its replica is gone, which the replica cannot do.
_FAILURE_FORMS: dict[str, tuple[Callable[[Failure], object], StreamFormat]] = {
    "/v2": (plain_error, EVENTS._replace(ending=b"")),
    "/api": (plain_error, StreamFormat(b"", b"", b"\n")),
    "/worker": (lambda failure: {"text": failure.message, "error_code": 50001}, StreamFormat(b"", b"", b"\0")),
    "": (openai.error_body, EVENTS),
}


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Replica], settings: Settings) -> None:
        self._replicas = replicas
        self._stream = replicas.options(method_name="stream", stream=True)
        self._keys = Keys(settings.api_keys) if settings.api_keys else None
        self._root_path = settings.root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path.startswith(f"{self._root_path}/"):
            path = path.removeprefix(self._root_path)
        error_body, stream = next(form for start, form in _FAILURE_FORMS.items() if path.startswith(start))
        if path in MERGES and scope["method"] == "GET":
            handler = partial(self._ask_all, path, send)
        else:
            handler = partial(self._ask_one, stream, send)
        await Endpoint(handler, error_body)(scope, receive, send)

    async def _ask_one(self, stream: StreamFormat, send: Send, exchange: Exchange) -> None:
        # A stranger's prompts must not push others out of the router's memory.
        known = not self._keys or self._keys.accept(exchange.headers.get("authorization", ""))
        request = Request.of(exchange.scope, exchange.body, prefix_blocks(exchange.body) if known else ())
        while True:
            response = self._stream.remote(request)
            assert isinstance(response, DeploymentResponseGenerator)
            started = False
            try:
                async for messages in response:
                    started = True
                    for message in messages:
                        await send(message)
                return
            except EngineDeadError:  # it never began, and Ray is about to take that replica away
                await asyncio.sleep(_RETRY_SECONDS)
            except RayActorError:
                exchange.stream = stream if started else None
                raise EngineDeadError("the replica that ran this request has ended") from None
            except asyncio.CancelledError:
                response.cancel()
                raise

    async def _ask_all(self, path: str, send: Send, exchange: Exchange) -> None:
        results = []
        with suppress(TimeoutError, RayServeException):
            asked = self._replicas.broadcast("reply", Request.of(exchange.scope, b""))
            results = await asked.results_async(timeout_s=_ASK_ALL_SECONDS, return_exceptions=True)
        if not (replies := sorted(result for result in results if isinstance(result, Reply))):
            raise EngineDeadError("no replica is ready")
        good = [reply for reply in replies if reply.status == 200]
        reply = good[0]._replace(body=MERGES[path](good)) if good else replies[0]
        headers = [*{**dict(reply.headers), b"content-length": b"%d" % len(reply.body)}.items()]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})
