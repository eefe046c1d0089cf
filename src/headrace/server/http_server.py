"""uvicorn, set up for many long streams."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from types import FrameType
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from headrace.server.head_limit import HeadLimitProtocol
from headrace.server.listener import BACKLOG

logger = logging.getLogger(__name__)

Companion = AbstractAsyncContextManager[None]  # something that runs on the server's loop for as long as it serves

DRAIN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never send on one we closed
_LAST_WORDS_SECONDS = 1  # for the errors of the requests that are cut off to reach their clients


class Drain(NamedTuple):
    """How long running requests may go on once the server is told to stop, and how to fail those that are left."""

    seconds: float = DRAIN_SECONDS
    abort: Callable[[], None] = lambda: None


def create_server(
    app: ASGIApp, companions: Sequence[Companion] = (), tls: ssl.SSLContext | None = None, drain: Drain | None = None
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=HeadLimitProtocol,
        ws="none",
        interface="asgi3",
        lifespan="off",
        backlog=BACKLOG,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl = tls
    return _Server(config, companions, drain or Drain())


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, companions: Sequence[Companion], drain: Drain) -> None:
        super().__init__(config)
        self._companions = companions
        self._running = AsyncExitStack()
        self._drain = drain
        self._hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. uvicorn would cancel the handlers, and leave clients without an answer."""
        self._hurried = self.should_exit
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for companion in self._companions:  # first, so that a healthy HTTP port vouches for them
            await self._running.enter_async_context(companion)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._drain.seconds
        http, companions = asyncio.create_task(super().shutdown(sockets)), asyncio.create_task(self._running.aclose())
        while not (http.done() and companions.done()) and not self._hurried and loop.time() < deadline:
            await asyncio.wait([http, companions], timeout=0.1)
        if requests := len(self.server_state.tasks):
            logger.warning("Stopping now. Requests that are cut off: %d", requests)
        self._drain.abort()
        await asyncio.wait([http, companions], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # their clients neither read nor leave
            connection.transport.abort()
        companions.cancel()
        await http
        with suppress(asyncio.CancelledError):
            await companions
