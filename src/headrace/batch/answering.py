"""From one line of a batch to its result, which does not depend on what ran before it or beside it."""

import asyncio
import json
import uuid
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from starlette.types import ASGIApp

from headrace.batch.lines import Line
from headrace.errors import EngineDeadError
from headrace.protocols.failures import Failure
from headrace.protocols.openai.routes import error_body
from headrace.server.own_requests import ask

_SEEDED_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_RANKING_URLS = ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
_URLS = (*_SEEDED_URLS, "/v1/decisions", "/v1/embeddings", "/classify", *_RANKING_URLS)
_UNAVAILABLE = 503
_ATTEMPTS = 300  # long enough for a large model to be loaded again
_RETRY_SECONDS = 1.0


class _Reply(NamedTuple):
    status: int
    body: Any


async def answer(app: ASGIApp, line: Line, index: int, seed: int) -> bytes:
    reply = _refusal(line) or await _persist(app, line.url, _settled_body(line, index, seed))
    failed = reply.status != 200
    if not failed:
        _drop_cache_counts(reply.body)
    return msgspec.json.encode(
        {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": line.custom_id,
            "response": {"status_code": reply.status, "request_id": f"req_{uuid.uuid4().hex}", "body": reply.body},
            "error": reply.body["error"] if failed else None,
        }
    )


def _refusal(line: Line) -> _Reply | None:
    if line.url not in _URLS:
        known = ", ".join(_URLS)
        return _Reply(404, error_body(Failure(404, f"a batch cannot call {line.url[:200]!r} (only {known})", "url")))
    if line.body.get("stream"):
        return _Reply(400, error_body(Failure(400, "a request in a batch cannot stream", "stream")))
    return None


def _settled_body(line: Line, index: int, seed: int) -> dict[str, Any]:
    body = dict(line.body)
    if line.url == "/v1/responses":
        body["store"] = False  # nobody could ask for it
    if line.url in _SEEDED_URLS and body.get("seed") in (None, -1):
        own_seed = blake2b(b"%d %d" % (seed, index), digest_size=7).digest()
        body["seed"] = int.from_bytes(own_seed, "big")
    return body


def _drop_cache_counts(body: dict[str, Any]) -> None:
    """They would tell the order of the work, and where a run was interrupted."""
    usage = body.get("usage") or {}
    for name in ("prompt_tokens_details", "input_tokens_details"):
        details = usage.get(name) or {}
        for count in details.keys() & {"cached_tokens", "cache_write_tokens"}:
            details[count] = 0


async def _persist(app: ASGIApp, url: str, body: dict[str, Any]) -> _Reply:
    """A lost engine is no result of the request's."""
    data = json.dumps(body).encode()  # unlike msgspec, it keeps the -Infinity that bans a token
    for _ in range(_ATTEMPTS):
        reply = await _post(app, url, data)
        if reply.status != _UNAVAILABLE:
            return reply
        await asyncio.sleep(_RETRY_SECONDS)
    raise EngineDeadError(f"{reply.body['error']['message']}; the same command goes on from here")


async def _post(app: ASGIApp, url: str, data: bytes) -> _Reply:
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": headers}
    status, body = await ask(app, scope, data)
    return _Reply(status, msgspec.json.decode(body))
