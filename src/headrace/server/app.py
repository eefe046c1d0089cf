"""The app: each protocol's routes, and the server's own."""

from collections.abc import Sequence

from starlette.routing import Route, Router
from starlette.types import ASGIApp

from headrace import __version__
from headrace.protocols.failures import Failure
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.openai import routes as openai
from headrace.protocols.served_model import ServedModel
from headrace.server.auth import require_key


def create_app(model: ServedModel, api_keys: Sequence[str] = ()) -> ASGIApp:
    async def health(exchange: Exchange) -> None:
        await model.llm.check_health()
        await exchange.reply()

    routes = [
        *openai.routes(model),
        Route("/health", Endpoint(health, openai.error_body), methods=["GET"]),
        Route("/version", Endpoint(_version, openai.error_body), methods=["GET"]),
    ]
    # A bare router: Starlette's application would wrap `send` in two more calls for every token.
    router = Router(routes, redirect_slashes=False, default=Endpoint(_not_found, openai.error_body))
    return require_key(router, api_keys, open_paths={"/health"}) if api_keys else router


async def _version(exchange: Exchange) -> None:
    await exchange.reply({"version": __version__})


async def _not_found(exchange: Exchange) -> None:
    await exchange.reply(openai.error_body(Failure(404, f"there is no route {exchange.scope['path'][:200]!r}")), 404)
