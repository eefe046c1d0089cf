"""The HTTP port: uvicorn, set up for many long streams, on a thread that answers while the model still loads."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import uvicorn
import uvloop
from starlette.types import ASGIApp

from headrace.server.access import Access
from headrace.server.connection import CHECK_SECONDS, PATIENCE_SECONDS, Connection
from headrace.server.listener import BACKLOG
from headrace.server.loading import Loading
from headrace.server.paths import under_root
from headrace.server.reception import Reception

logger = logging.getLogger(__name__)

Companion = AbstractAsyncContextManager[None]  # something that runs on the server's loop for as long as it serves

DRAIN_SECONDS = 10
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never send on one we closed
_LAST_WORDS_SECONDS = 1  # for the errors of the requests that are cut off to reach their clients
_SIGNAL_SECONDS = 0.25  # a signal that lands on another thread is handled only when the main one wakes


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    access: Access = field(default_factory=Access)
    root_path: str = ""
    tls: ssl.SSLContext | None = None
    keep_alive_seconds: int = KEEP_ALIVE_SECONDS
    drain_seconds: float = DRAIN_SECONDS  # how long running requests may go on once the server is told to stop


class Service(NamedTuple):
    """What a server offers once its model has loaded."""

    app: ASGIApp
    companions: Sequence[Companion] = ()
    abort: Callable[[], None] | None = None  # fails the requests that outlast the drain
    reloads: Mapping[str, Callable[[], None]] = {}  # what SIGHUP reads again, each on a thread of its own


class HttpServer:
    """Answers from the start of its `with` block to the end. The thread that made it is free to load the model."""

    def __init__(self, listener: socket.socket, settings: HttpSettings) -> None:
        self._listener = listener
        self._loading = Loading()
        reception = Reception(self._loading, settings.access)
        self._server = _Uvicorn(under_root(settings.root_path, reception), settings)
        self._loop: futures.Future[asyncio.AbstractEventLoop] = futures.Future()
        self._ended: futures.Future[None] = futures.Future()

    def __enter__(self) -> "HttpServer":
        threading.Thread(target=self._run, name="http", daemon=True).start()
        self._loop.result()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._ended.done():
            self._loop.result().call_soon_threadsafe(self._give_up)
            self.wait()

    def open(self, service: Service) -> None:
        async def start() -> None:
            self._server.abort = service.abort
            for companion in service.companions:  # first, so that a healthy HTTP port vouches for them
                await self._server.companions.enter_async_context(companion)
            self._loading.open(service.app)

        self.run(start())

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """On the server's loop, from another thread, which waits for it."""
        _wait_for(asyncio.run_coroutine_threadsafe(work, self._loop.result()))

    def stop(self) -> None:
        """Begin the drain, or end it if it has begun. A signal handler may call this."""
        self._server.hurried = self._server.should_exit
        self._server.should_exit = True

    def wait(self) -> None:
        """Block until the server has stopped."""
        _wait_for(self._ended)

    def _give_up(self) -> None:
        self._loading.give_up()
        self._server.hurried = True
        self._server.should_exit = True

    def _run(self) -> None:
        try:
            uvloop.run(self._serve())
        except BaseException as error:
            self._ended.set_exception(error)
            if not self._loop.done():
                self._loop.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await self._server.serve([self._listener])


def _wait_for(outcome: futures.Future[None]) -> None:
    while not outcome.done():
        futures.wait([outcome], _SIGNAL_SECONDS)
    outcome.result()


class _Uvicorn(uvicorn.Server):
    """Closes stalled connections, and drains so that every client gets an answer: uvicorn would cancel handlers."""

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,
        )
        super().__init__(config)
        self.companions = AsyncExitStack()
        self.abort: Callable[[], None] | None = None
        self.hurried = False
        self._settings = settings

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # we listen ourselves, since uvicorn has no setting for the handshake's time
        tls = self._settings.tls
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self.config, self.server_state, self.lifespan.state),
                sock=listener,
                backlog=BACKLOG,
                ssl=tls,
                ssl_handshake_timeout=PATIENCE_SECONDS if tls else None,
            )
            self.servers.append(server)
        self._stall_watch = asyncio.create_task(self._close_stalled_connections())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._settings.drain_seconds
        http = asyncio.create_task(super().shutdown(sockets))
        companions = asyncio.create_task(self.companions.aclose())
        while not (http.done() and companions.done()) and not self.hurried and loop.time() < deadline:
            await asyncio.wait([http, companions], timeout=0.1)

        if self.server_state.tasks:
            logger.warning("Stopping now. Requests that are cut off: %d", len(self.server_state.tasks))
        if self.abort:
            self.abort()
        await asyncio.wait([http, companions], timeout=_LAST_WORDS_SECONDS)

        for connection in list(self.server_state.connections):  # their clients neither read nor leave
            connection.transport.abort()
        self._stall_watch.cancel()
        companions.cancel()
        await http
        with suppress(asyncio.CancelledError):
            await companions

    async def _close_stalled_connections(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            now = asyncio.get_running_loop().time()
            for connection in list(self.server_state.connections):
                cast(Connection, connection).close_if_stalled(now)
