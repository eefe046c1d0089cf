"""The app in front of the replicas. It passes on the requests that `Guard` has admitted, each with its tenant."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.types import Receive, Scope, Send

from headrace.cluster.affinity import holder_of, prefix_blocks
from headrace.cluster.merge import Merge, merge_for
from headrace.cluster.replica import Replica
from headrace.cluster.wire import Piece, Reply, Request
from headrace.errors import EngineDeadError
from headrace.protocols.http import Endpoint, Exchange, StreamFormat
from headrace.server.refusals import error_form
from headrace.tenants import current_tenant
from headrace.tenants.usage import current_bill

PATIENCE_SECONDS = 10  # for a replica to take a request; Ray would wait for ever
_MOST_TRIES = 3  # each costs a replica the work of tokenising, just when all are busy
_NO_REPLICA = "no replica is ready"


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Replica], count: int) -> None:
        self._replicas = replicas
        self._stream = replicas.options(method_name="stream", stream=True)
        self._tries = min(count, _MOST_TRIES)
        self._running: set[asyncio.Task[Any]] = set()

    def abort(self) -> None:
        """Fail the requests that are running."""
        while self._running:
            self._running.pop().cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        form = error_form(scope["path"])
        merge = merge_for(scope["path"]) if scope["method"] == "GET" else None
        handler = partial(self._ask_all, merge, send) if merge else partial(self._ask_one, form.stream, send)
        await Endpoint(handler, form.body)(scope, receive, send)

    async def _ask_one(self, stream: StreamFormat, send: Send, exchange: Exchange) -> None:
        blocks = prefix_blocks(exchange.body, current_tenant.get().name)
        holder = holder_of(exchange.scope["path"], exchange.body)
        request = Request.of(exchange.scope, exchange.body, blocks, holder)
        started = False
        ended = False

        async def pass_on(piece: Piece) -> None:
            nonlocal started, ended
            if piece.bill:
                current_bill.get().catch_up(piece.bill)
            if piece.receipt:
                request.receipt.catch_up(piece.receipt)
            for message in piece.messages:
                started = True
                ended = "body" in message and not message.get("more_body")
                await (exchange.write(message["body"]) if message.get("more_body") else send(message))

        try:
            with self._reporting_failures():
                declined_by = await self._try(request, pass_on)
                while declined_by:
                    request = request._replace(avoid=(*request.avoid, declined_by))
                    declined_by = await self._try(request, pass_on)
        except asyncio.CancelledError:
            if not ended:
                current_bill.get().abort()
            raise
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
                if piece.declined_by and not request.holder and len(request.avoid) + 1 < self._tries:
                    response.cancel()
                    return piece.declined_by
                await pass_on(piece)
                piece = await anext(response, None)
        except BaseException:
            response.cancel()
            raise
        return None

    async def _ask_all(self, merge: Merge, send: Send, exchange: Exchange) -> None:
        results = []
        with suppress(TimeoutError, RayServeException):
            asked = self._replicas.broadcast("reply", Request.of(exchange.scope, b""))
            results = await asked.results_async(timeout_s=PATIENCE_SECONDS, return_exceptions=True)
        replies = sorted(result for result in results if isinstance(result, Reply))
        if not replies:
            raise EngineDeadError(_NO_REPLICA)
        good = [reply for reply in replies if reply.status == 200]
        reply = good[0]._replace(body=merge(good)) if good else replies[0]
        headers = dict(reply.headers)
        headers[b"content-length"] = b"%d" % len(reply.body)
        await send({"type": "http.response.start", "status": reply.status, "headers": list(headers.items())})
        await send({"type": "http.response.body", "body": reply.body})
