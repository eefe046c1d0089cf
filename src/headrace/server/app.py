"""The app: each protocol's routes, and the server's own."""

import time
from collections.abc import Sequence

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace import __version__
from headrace.delivery.arrival import arrival_time
from headrace.protocols.failures import Failure
from headrace.protocols.fastchat import worker as fastchat
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.ollama import routes as ollama
from headrace.protocols.openai import routes as openai
from headrace.protocols.triton import routes as triton
from headrace.registry import Registry
from headrace.server import monitor
from headrace.server.auth import Keys, require_key
from headrace.server.cors import Cors, with_cors


def create_app(
    registry: Registry,
    api_keys: Sequence[str] = (),
    *,
    open_worker_routes: bool = False,
    cors: Cors | None = None,
    root_path: str = "",
) -> ASGIApp:
    async def health(exchange: Exchange) -> None:
        for llm in registry.engines:
            await llm.check_health()
        await exchange.reply()

    guarded = [
        *openai.routes(registry),
        *triton.routes(registry),
        *ollama.routes(registry),
        Route("/version", Endpoint(_version, openai.error_body), methods=["GET"]),
    ]
    unguarded = [
        Route("/health", Endpoint(health, openai.error_body), methods=["GET"]),
        Route("/ping", Endpoint(health, openai.error_body), methods=["GET", "POST"]),
        *triton.health_routes(registry),
    ]
    (unguarded if open_worker_routes else guarded).extend(fastchat.routes(registry))
    for route in monitor.routes(registry):
        (unguarded if route.path == "/metrics" else guarded).append(route)

    # Bare routers: Starlette's application would wrap `send` in two more calls for every token.
    app: ASGIApp = Router(guarded, redirect_slashes=False, default=Endpoint(_not_found, openai.error_body))
    app = Router(unguarded, redirect_slashes=False, default=require_key(app, Keys(api_keys)) if api_keys else app)
    app = _timed(with_cors(app, cors or Cors()))
    return _under(root_path, app) if root_path else app


def _timed(app: ASGIApp) -> ASGIApp:
    async def timed(scope: Scope, receive: Receive, send: Send) -> None:
        arrival_time.set(time.monotonic())
        await app(scope, receive, send)

    return timed


def _under(root_path: str, app: ASGIApp) -> ASGIApp:
    """Routes then match with the prefix or without it, so a proxy may strip it or not."""

    async def rooted(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "root_path": root_path}, receive, send)

    return rooted


async def _version(exchange: Exchange) -> None:
    await exchange.reply({"version": __version__})


async def _not_found(exchange: Exchange) -> None:
    await exchange.reply(openai.error_body(Failure(404, f"there is no route {exchange.scope['path'][:200]!r}")), 404)
