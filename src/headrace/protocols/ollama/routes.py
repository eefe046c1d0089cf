"""The routes under /api."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.responses import PlainTextResponse
from starlette.routing import Route

from headrace.protocols.failures import UnsupportedError, plain_error
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.ollama import listings
from headrace.protocols.ollama.chat import chat
from headrace.protocols.ollama.embed import EmbeddingsRequest, EmbedRequest, embed, embeddings
from headrace.protocols.ollama.generate import generate
from headrace.protocols.ollama.pull import PullRequest, pull
from headrace.protocols.ollama.requests import ChatRequest, GenerateRequest
from headrace.registry import Registry

API_VERSION = "0.24.0"  # of Ollama, not ours: clients choose features by it
_NO_CLOUD = {"cloud": {"disabled": True, "source": "config"}}
_REFUSED = ("push", "create", "copy", "delete", "blobs/{digest}")
_REASON = "other programs share the stores of models, so this server only adds what it pulls"


def routes(registry: Registry) -> list[Route]:
    listings.begin_reading_cards(registry)
    return [
        Route("/", PlainTextResponse("Ollama is running"), methods=["GET"]),
        _route("chat", partial(chat, registry), "POST", ChatRequest),
        _route("generate", partial(generate, registry), "POST", GenerateRequest),
        _route("embed", partial(embed, registry), "POST", EmbedRequest),
        _route("embeddings", partial(embeddings, registry), "POST", EmbeddingsRequest),
        _route("pull", partial(pull, registry), "POST", PullRequest),
        _route("show", partial(listings.show, registry), "POST", listings.ShowRequest),
        _route("tags", partial(listings.list_models, registry), "GET"),
        _route("ps", partial(listings.list_running, registry), "GET"),
        _route("version", lambda exchange: exchange.reply({"version": API_VERSION}), "GET"),
        _route("status", lambda exchange: exchange.reply(_NO_CLOUD), "GET"),
        *map(_absent, _REFUSED),
    ]


def _route(path: str, handler: Callable[[Exchange], Awaitable[None]], method: str, body: object = None) -> Route:
    return Route(f"/api/{path}", Endpoint(handler, plain_error, body), methods=[method])


def _absent(path: str) -> Route:
    endpoint = Endpoint(_refuse, plain_error)
    return Route(f"/api/{path}", endpoint, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)


async def _refuse(exchange: Exchange) -> None:
    raise UnsupportedError(f"{exchange.scope['path'][:200]} is not supported: {_REASON}")
