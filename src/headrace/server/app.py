"""The app: each protocol's routes, and the server's own. Only requests that have passed `Guard` may reach it."""

import time
from functools import cache, partial

from starlette.exceptions import HTTPException
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace import __version__
from headrace.protocols.anthropic import routes as anthropic
from headrace.protocols.failures import Failure
from headrace.protocols.fastchat import routes as fastchat
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.ollama import routes as ollama
from headrace.protocols.openai import routes as openai
from headrace.protocols.responses import routes as responses
from headrace.protocols.triton import routes as triton
from headrace.receipt import arrival_time
from headrace.registry import Registry
from headrace.server import monitor
from headrace.server.openapi import describe
from headrace.server.refusals import refuse


def routes(registry: Registry) -> list[Route]:
    health = Endpoint(partial(_health, registry), openai.error_body)
    document = cache(lambda: describe(table))
    openapi = Endpoint(lambda exchange: exchange.reply(document()), openai.error_body)
    table: list[Route] = [
        # These need no key, so they come first: no other route's pattern can take their paths.
        Route("/health", health, methods=["GET"]),
        Route("/ping", health, methods=["GET", "POST"]),
        *triton.health_routes(registry),
        *openai.routes(registry),
        *responses.routes(registry),
        *anthropic.routes(registry),
        *triton.routes(registry),
        *ollama.routes(registry),
        *fastchat.routes(registry),
        *monitor.routes(registry),
        Route("/version", Endpoint(_version, openai.error_body), methods=["GET"]),
        Route("/openapi.json", openapi, methods=["GET"]),
    ]
    return table


def create_app(registry: Registry) -> ASGIApp:
    # A bare router: Starlette's application would wrap `send` in two more calls for every token.
    router = Router(routes(registry), redirect_slashes=False)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        arrival_time.set(time.monotonic())
        scope["app"] = app  # the router then raises for a request that no route takes, and leaves the answer to us
        try:
            await router(scope, receive, send)
        except HTTPException as error:
            await _refuse_route(scope, send, error)

    return app


async def _health(registry: Registry, exchange: Exchange) -> None:
    await registry.check_health()
    await exchange.reply()


async def _version(exchange: Exchange) -> None:
    await exchange.reply({"version": __version__})


async def _refuse_route(scope: Scope, send: Send, error: HTTPException) -> None:
    path = scope["path"][:200]
    if error.headers:
        methods = error.headers["Allow"]
        failure = Failure(405, f"the route {path!r} takes {methods}, not {scope['method']}")
        await refuse(scope, send, failure, (b"allow", methods.encode()))
    else:
        await refuse(scope, send, Failure(404, f"there is no route {path!r}"))
