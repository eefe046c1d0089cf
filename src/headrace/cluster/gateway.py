"""The app in front of the replicas. It only passes requests on: keys, origins and routes are the replicas' business."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.types import Receive, Scope, Send

from headrace.cluster.affinity import prefix_blocks
from headrace.cluster.merge import MERGES
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings
from headrace.cluster.wire import Piece, Reply, Request
from headrace.errors import EngineDeadError
from headrace.protocols.failures import Failure, plain_error
from headrace.protocols.fastchat import worker as fastchat
from headrace.protocols.http import Endpoint, Exchange, StreamFormat
from headrace.protocols.ollama.answer import LINES
from headrace.protocols.openai import routes as openai
from headrace.protocols.openai.answer import EVENTS
from headrace.protocols.triton import routes as triton
from headrace.server.auth import Keys

PATIENCE_SECONDS = 10  # for a replica to take a request; Ray would wait for ever
_MOST_TRIES = 3  # each costs a replica the work of tokenising, just when all are busy
_NO_REPLICA = "no replica is ready"

# By the start of a path: how to tell a client that its replica is gone, which the replica cannot do.
_FAILURE_FORMS: dict[str, tuple[Callable[[Failure], object], StreamFormat]] = {
    "/v2": (plain_error, triton.EVENTS),
    "/api": (plain_error, LINES),
    "/worker": (fastchat.error_body, fastchat.FRAMES),
    "": (openai.error_body, EVENTS),
}


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Replica], settings: Settings, root_path: str = "") -> None:
        self._replicas = replicas
        self._stream = replicas.options(method_name="stream", stream=True)
        self._tries = min(settings.replicas, _MOST_TRIES)
        self._keys = Keys(settings.api_keys) if settings.api_keys else None
        self._root_path = root_path
        self._running: set[asyncio.Task[Any]] = set()

    def abort(self) -> None:
        """Fail the requests that are running."""
        while self._running:
            self._running.pop().cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, root_path = scope["path"], scope.get("root_path") or self._root_path
        if path == root_path or path.startswith(f"{root_path}/"):
            path = path.removeprefix(root_path) or "/"
        error_body, stream = next(form for start, form in _FAILURE_FORMS.items() if path.startswith(start))
        if path in MERGES and scope["method"] == "GET":
            handler = partial(self._ask_all, send)
        else:
            handler = partial(self._ask_one, stream, send)
        await Endpoint(handler, error_body)({**scope, "path": path}, receive, send)

    async def _ask_one(self, stream: StreamFormat, send: Send, exchange: Exchange) -> None:
        # A stranger's prompts must not push others out of the router's memory.
        known = not self._keys or self._keys.tenant_of(exchange.headers.get("authorization", ""))
        request = Request.of(exchange.scope, exchange.body, prefix_blocks(exchange.body) if known else ())
        started = False

        async def pass_on(piece: Piece) -> None:
            nonlocal started
            for message in piece.messages:
                started = True
                await send(message)

        try:
            with self._reporting_failures():
                while declined_by := await self._try(request, pass_on):
                    request = request._replace(avoid=(*request.avoid, declined_by))
        except Exception:
            exchange.stream = stream if started else None  # so that the error is the stream's last event
            raise

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        """Ray's errors, and `abort`, become ours."""
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        try:
            yield
        except RayActorError:
            raise EngineDeadError("the replica that ran this request has ended") from None
        except (asyncio.TimeoutError, RayServeException):
            raise EngineDeadError(_NO_REPLICA) from None
        except asyncio.CancelledError:
            if task in self._running:  # its client has left
                raise
            raise EngineDeadError("the server is shutting down") from None
        finally:
            self._running.discard(task)

    async def _try(self, request: Request, pass_on: Callable[[Piece], Awaitable[None]]) -> str | None:
        """Gives the replica that declined, if another is worth a try. The last one's refusal is the reply."""
        response = self._stream.remote(request)
        assert isinstance(response, DeploymentResponseGenerator)
        try:
            piece: Piece | None = await asyncio.wait_for(anext(response), PATIENCE_SECONDS)
            while piece is not None:
                if piece.declined_by and len(request.avoid) + 1 < self._tries:
                    response.cancel()
                    return piece.declined_by
                await pass_on(piece)
                piece = await anext(response, None)
        except BaseException:
            response.cancel()
            raise
        return None

    async def _ask_all(self, send: Send, exchange: Exchange) -> None:
        results = []
        with suppress(TimeoutError, RayServeException):
            asked = self._replicas.broadcast("reply", Request.of(exchange.scope, b""))
            results = await asked.results_async(timeout_s=PATIENCE_SECONDS, return_exceptions=True)
        if not (replies := sorted(result for result in results if isinstance(result, Reply))):
            raise EngineDeadError(_NO_REPLICA)
        good = [reply for reply in replies if reply.status == 200]
        reply = good[0]._replace(body=MERGES[exchange.scope["path"]](good)) if good else replies[0]
        headers = [*{**dict(reply.headers), b"content-length": b"%d" % len(reply.body)}.items()]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})
