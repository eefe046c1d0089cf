"""uvicorn, set up for many long streams."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import uvicorn
from starlette.types import ASGIApp

from headrace.server.listener import BACKLOG

Companion = AbstractAsyncContextManager[None]  # something that runs on the server's loop for as long as it serves

DRAIN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never send on one we closed


def create_server(
    app: ASGIApp, companions: Sequence[Companion] = (), tls: ssl.SSLContext | None = None
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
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
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    config.load()
    config.ssl = tls
    return _Server(config, companions)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, companions: Sequence[Companion]) -> None:
        super().__init__(config)
        self._companions = companions
        self._running = AsyncExitStack()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for companion in self._companions:  # first, so that a healthy HTTP port vouches for them
            await self._running.enter_async_context(companion)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), self._running.aclose())
