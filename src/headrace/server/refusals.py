"""Errors for requests that reach no handler, in the form of the protocol that the path belongs to."""

from collections.abc import Callable
from typing import NamedTuple

from starlette.types import Scope, Send

from headrace.protocols.anthropic import routes as anthropic
from headrace.protocols.failures import Failure, plain_error
from headrace.protocols.fastchat import routes as fastchat
from headrace.protocols.http import Exchange, StreamFormat
from headrace.protocols.named_events import NAMED_EVENTS
from headrace.protocols.ollama.answer import LINES
from headrace.protocols.openai import routes as openai
from headrace.protocols.openai.answer import EVENTS
from headrace.protocols.responses import routes as responses
from headrace.protocols.triton import routes as triton
from headrace.server.paths import is_worker_route


class ErrorForm(NamedTuple):
    """How a protocol's clients expect an error: as a whole reply, or as the last event of a stream."""

    body: Callable[[Failure], object]
    stream: StreamFormat


def is_anthropic_route(path: str) -> bool:
    return path.startswith(anthropic.PATH)


def error_form(path: str) -> ErrorForm:
    if is_anthropic_route(path):
        return ErrorForm(anthropic.error_body, NAMED_EVENTS)
    if path.startswith(responses.PATH):
        return ErrorForm(responses.error_body, NAMED_EVENTS)
    if path == "/v2/rerank":  # Cohere's version 2, and not Triton's
        return ErrorForm(openai.error_body, EVENTS)
    if is_worker_route(path):
        return ErrorForm(fastchat.error_body, fastchat.FRAMES)
    match path.removeprefix("/").partition("/")[0]:
        case "v2":
            return ErrorForm(plain_error, triton.EVENTS)
        case "api":
            return ErrorForm(plain_error, LINES)
        case _:
            return ErrorForm(openai.error_body, EVENTS)


async def refuse(scope: Scope, send: Send, failure: Failure, *headers: tuple[bytes, bytes]) -> None:
    """Answer in the form of the path's protocol, without reading the request's body."""
    body = error_form(scope["path"]).body(failure)
    await Exchange(scope, send).reply(body, failure.status, [*failure.headers, *headers])
