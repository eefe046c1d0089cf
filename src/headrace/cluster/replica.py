"""A replica: a whole server with its own engine, called through Ray and not through a socket."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from copy import copy

from ray import serve
from starlette.types import ASGIApp, Message

from headrace.cluster.loopback import keep_to_loopback
from headrace.cluster.settings import Settings
from headrace.cluster.wire import Piece, Reply, Request
from headrace.engine.messages import Ready
from headrace.errors import ConfigError
from headrace.llm.async_llm import is_healthy
from headrace.protocols.fastchat.heartbeat import heartbeat
from headrace.receipt import current_receipt
from headrace.registry import Model, Registry, Slot
from headrace.registry.adapters import adapter_model
from headrace.server import monitor
from headrace.server.app import create_app
from headrace.tenants import current_tenant
from headrace.tenants.usage import Bill, current_bill

_BILLING_SECONDS = 0.25  # how often the gateway hears what a whole reply has used, since its client may leave


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray Serve awaits it
        keep_to_loopback()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("headrace").setLevel(logging.INFO)
        slot = Slot(settings.engine, settings.chat_template)
        self._llm = slot.load()
        self._pinned = list(settings.engine.pin_prompt or ())
        name = serve.get_replica_context().replica_id.unique_id
        model = Model(slot, settings.names)
        adapters = [adapter_model(model, [adapter], source) for adapter, source in settings.adapters]
        registry = Registry([model, *adapters], force_include_usage=settings.force_include_usage, replica=name)
        await registry.start()
        self._app = create_app(registry)
        monitor.log_load(registry)
        self._companions = AsyncExitStack()
        if settings.fastchat:  # all register the gateway, so it stays listed while any of them lives
            await self._companions.enter_async_context(heartbeat(registry, *settings.fastchat))

    async def info(self) -> Ready:
        return self._llm.info

    async def pin(self, texts: list[str]) -> str | None:
        """Gives the reason if they cannot be pinned."""
        if texts != self._pinned:
            try:
                replace = await self._llm.prepare_pins(texts)
            except ConfigError as error:
                return str(error)
            replace()
            self._pinned = texts
        return None

    async def check_health(self) -> None:
        """Ray Serve replaces a replica for which this keeps raising."""
        await self._llm.check_health()

    async def stream(self, request: Request) -> AsyncIterator[Piece]:
        """The first piece comes at once, to say that the request has arrived. Cancelling this aborts the request."""
        name = serve.get_replica_context().replica_id.unique_id
        yield Piece(declined_by=None if await is_healthy(self._llm) else name)
        bill = Bill()
        told = None
        async with aclosing(_run(self._app, request, bill)) as batches:
            async for messages in batches:
                if not messages and not bill.input_tokens:
                    continue
                status = messages[0].get("status") if messages else None
                # A request under which the engine died is not passed on: it may be what killed it.
                full = status in (429, 503) and await is_healthy(self._llm)
                news = None
                if request.receipt != told:
                    news = told = copy(request.receipt)
                yield Piece(messages, name if full else None, bill, news)

    async def reply(self, request: Request) -> Reply:
        start, *rest = [message async for messages in _run(self._app, request, Bill()) for message in messages]
        body = b"".join(message["body"] for message in rest)
        return Reply(serve.get_replica_context().rank.rank, start["status"], start["headers"], body)

    async def __del__(self) -> None:
        if hasattr(self, "_companions"):  # Ray Serve also calls this when the model did not load
            await self._companions.aclose()
            self._llm.shutdown()


async def _run(app: ASGIApp, request: Request, bill: Bill) -> AsyncGenerator[list[Message], None]:
    """The reply's ASGI messages, as many at a time as are ready. While it is silent, an empty list now and then."""
    arriving: asyncio.Queue[Message] = asyncio.Queue()  # its client never leaves: the task is cancelled instead
    arriving.put_nowait({"type": "http.request", "body": request.body})
    ready: list[Message] = []
    changed = asyncio.Event()
    loop = asyncio.get_running_loop()

    async def send(message: Message) -> None:
        ready.append(message)
        changed.set()

    async def answer() -> None:
        current_tenant.set(request.tenant)
        current_bill.set(bill)
        current_receipt.set(request.receipt)
        await app(request.scope, arriving.get, send)

    task = asyncio.create_task(answer())
    task.add_done_callback(lambda _: changed.set())
    try:
        while ready or not task.done():
            silence = loop.call_later(_BILLING_SECONDS, changed.set)
            await changed.wait()
            silence.cancel()
            changed.clear()
            if ready or not task.done():
                messages = ready.copy()
                ready.clear()
                yield messages
        task.result()
    finally:
        task.cancel()
