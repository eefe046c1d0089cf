"""What a request's path tells before any model is at hand: what the route is for, and whose protocol it is."""

import re
from collections.abc import Callable
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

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

METRICS = "/metrics"
DIAGNOSTICS = "/diagnostics"
OVERVIEW = "/overview"
LIVE = "/live"

_HEALTH = re.compile(r"/health|/ping|/v2/health/(live|ready)|/v2/models/.+/ready")
_WORKER = re.compile(r"/worker_\w+|/count_token|/model_details")
_CHANGING_MODELS = ("/api/pull", "/v2/repository/models/", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
# Of the routes that take a POST, those that run no model. Any other counts against a quota.
_FREE = re.compile(
    r"/ping|/(de)?tokenize|/v1/messages/count_tokens|/api/show|/api/pull|/v2/repository/.+"
    r"|/worker_get_(status|conv_template)|/count_token|/model_details|/v1/(un)?load_lora_adapter"
)


class ErrorForm(NamedTuple):
    """How a protocol's clients expect an error: as a whole reply, or as the last event of a stream."""

    body: Callable[[Failure], object]
    stream: StreamFormat


def is_health_check(scope: Scope) -> bool:
    if scope["method"] in ("GET", "HEAD"):
        return bool(_HEALTH.fullmatch(scope["path"]))
    return (scope["method"], scope["path"]) == ("POST", "/ping")


def changes_models(scope: Scope) -> bool:
    path: str = scope["path"]
    return scope["method"] == "POST" and path.startswith(_CHANGING_MODELS)


def is_metered(scope: Scope) -> bool:
    return scope["method"] == "POST" and not _FREE.fullmatch(scope["path"])


def is_polled(path: str) -> bool:
    """Whether probes, Prometheus or the page ask for it every few seconds."""
    return path in (LIVE, METRICS, OVERVIEW) or bool(_HEALTH.fullmatch(path))


def is_worker_route(path: str) -> bool:
    return bool(_WORKER.fullmatch(path))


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


def under_root(root_path: str, app: ASGIApp) -> ASGIApp:
    """Takes the prefix off the paths that have it, so a proxy may strip it or not."""

    async def rooted(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == root_path or path.startswith(f"{root_path}/"):
            path = path.removeprefix(root_path) or "/"
        await app({**scope, "path": path, "root_path": ""}, receive, send)

    return rooted if root_path else app
