"""The routes, and the form of their errors."""

from functools import partial

import msgspec
from starlette.datastructures import QueryParams
from starlette.routing import Route

from headrace.errors import InvalidRequestError
from headrace.protocols.failures import Failure
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.responses.create import create_response
from headrace.protocols.responses.requests import ResponsesRequest
from headrace.protocols.responses.store import Store
from headrace.registry import Registry

PATH = "/v1/responses"


def routes(registry: Registry) -> list[Route]:
    store = Store()
    create = Endpoint(partial(create_response, registry, store), error_body, ResponsesRequest)
    one = PATH + "/{response_id}"
    return [
        Route(PATH, create, methods=["POST"]),
        Route(one, Endpoint(partial(get_response, store), error_body), methods=["GET"]),
        Route(one, Endpoint(partial(delete_response, store), error_body), methods=["DELETE"]),
    ]


def error_body(failure: Failure) -> object:
    """It also serves as the last event of a stream."""
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    error = {"message": failure.message, "type": kind, "param": failure.param, "code": _code(failure)}
    return {"type": "error", "error": error}


def _code(failure: Failure) -> str | None:
    """Those that clients act on."""
    if failure.overflow:
        return "context_length_exceeded"
    if failure.param == "previous_response_id" and failure.status == 404:
        return "previous_response_not_found"
    return "rate_limit_exceeded" if failure.status == 429 else None


async def get_response(store: Store, exchange: Exchange) -> None:
    if QueryParams(exchange.scope["query_string"]).get("stream") == "true":
        raise InvalidRequestError("stream is not supported for a stored response", "stream")
    stored = store.get(exchange.scope["path_params"]["response_id"])
    await exchange.reply(msgspec.Raw(stored.response))


async def delete_response(store: Store, exchange: Exchange) -> None:
    response_id = exchange.scope["path_params"]["response_id"]
    store.delete(response_id)
    await exchange.reply({"id": response_id, "object": "response", "deleted": True})
