"""The routes, and the form of their errors."""

from functools import partial

from starlette.routing import Route

from headrace.chat.events import End, parts_of
from headrace.learning.recipe import labeller_of
from headrace.protocols.anthropic.conversation import read_conversation
from headrace.protocols.anthropic.message import Message
from headrace.protocols.anthropic.requests import CountRequest, MessagesRequest
from headrace.protocols.anthropic.stream import stream_message
from headrace.protocols.body import hold_to_generate, read_request
from headrace.protocols.failures import Failure
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.parsing import off_loop_if_large
from headrace.protocols.turn import admitted_reply
from headrace.registry import Registry

PATH = "/v1/messages"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def routes(registry: Registry) -> list[Route]:
    create = Endpoint(partial(create_message, registry), error_body, MessagesRequest)
    count = Endpoint(partial(count_tokens, registry), error_body, CountRequest)
    return [Route(PATH, create, methods=["POST"]), Route(f"{PATH}/count_tokens", count, methods=["POST"])]


def error_body(failure: Failure) -> object:
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    message = failure.message
    if failure.overflow:
        message = f"prompt is too long: {message}"  # at these words Claude Code shortens its history
    return {"type": "error", "error": {"type": kind, "message": message}}


async def create_message(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, MessagesRequest)
    request.model = _served_name(registry, request.model)
    model = await hold_to_generate(registry, exchange, request)
    params = request.sampling_params(model.llm)
    conversation = await off_loop_if_large(len(exchange.body), partial(read_conversation, request))
    prompt = await conversation.prompt(model.llm, labeller=labeller_of(registry, model, request.priority))
    async with admitted_reply(exchange, model.llm, request, prompt, params) as reply:
        message = Message(reply, model.names[0], request.max_tokens, model.llm.info.max_model_len)
        if request.stream:
            await stream_message(exchange, reply, message)
            return
        *events, end = await reply.events()
    assert isinstance(end, End)
    await exchange.reply(message.json(parts_of(events), end))


async def count_tokens(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, CountRequest)
    model = exchange.hold(await registry.lease(_served_name(registry, request.model)))
    conversation = await off_loop_if_large(len(exchange.body), partial(read_conversation, request))
    await exchange.reply({"input_tokens": len(await conversation.token_ids(model.llm))})


def _served_name(registry: Registry, name: str | None) -> str | None:
    """None is the first model. Claude Code asks for Anthropic's in its side requests, whichever it was told to use."""
    if not name or (name.startswith("claude-") and name not in registry.names):
        return None
    return name
