"""The routes of a worker. The gateway reads a failure from the body, so its status is 200."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.routing import Route

from headrace.protocols.failures import Failure, to_failure
from headrace.protocols.fastchat.conversation import describe_conversation
from headrace.protocols.fastchat.embeddings import EmbeddingsRequest, get_embeddings
from headrace.protocols.fastchat.generate import (
    FRAMES,
    GenerateRequest,
    PromptRequest,
    count_tokens,
    generate,
    generate_stream,
    hold_named_or_first,
)
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.parsing import parse_body
from headrace.receipt import note_failure
from headrace.registry import Registry

__all__ = ["FRAMES", "error_body", "routes", "status"]

Handler = Callable[[Registry, Exchange], Awaitable[None]]

_CODES_BY_STATUS = {400: 40302, 404: 40301, 413: 40303, 429: 42901}
_CONTEXT_OVERFLOW = 40303
_OVERLOADED = 42903
_INTERNAL = 50001


def routes(registry: Registry) -> list[Route]:
    def post(path: str, handler: Handler, request_type: object = None) -> Route:
        endpoint = Endpoint(partial(_failing_with_200, handler, registry), error_body, request_type)
        return Route(path, endpoint, methods=["POST"])

    return [
        post("/worker_generate_stream", generate_stream, GenerateRequest),
        post("/worker_generate", generate, GenerateRequest),
        post("/count_token", count_tokens, PromptRequest),
        post("/worker_get_status", _report_status),
        post("/model_details", _describe_model),
        post("/worker_get_conv_template", _describe_conversation),
        post("/worker_get_embeddings", get_embeddings, EmbeddingsRequest),
    ]


def status(registry: Registry) -> dict[str, Any]:
    return {"model_names": registry.names, "speed": 1, "queue_length": registry.visible_load()}


def error_body(failure: Failure) -> object:
    if failure.overloaded:
        code = _OVERLOADED
    elif failure.overflow:
        code = _CONTEXT_OVERFLOW
    else:
        code = _CODES_BY_STATUS.get(failure.status, _INTERNAL)
    return {"text": failure.message, "error_code": code}


async def _report_status(registry: Registry, exchange: Exchange) -> None:
    await registry.refresh()
    await exchange.reply(status(registry))


async def _describe_model(registry: Registry, exchange: Exchange) -> None:
    name = await parse_body(exchange.body or b"{}", lambda fields: fields.get("model"))
    model = await hold_named_or_first(registry, exchange, name)
    await exchange.reply({"context_length": model.llm.info.max_model_len})


async def _describe_conversation(registry: Registry, exchange: Exchange) -> None:
    await exchange.reply({"conv": describe_conversation()})


async def _failing_with_200(handler: Handler, registry: Registry, exchange: Exchange) -> None:
    try:
        await handler(registry, exchange)
    except Exception as error:
        if exchange.stream:
            raise
        failure = to_failure(error)
        note_failure(failure.status)
        await exchange.reply(error_body(failure))
