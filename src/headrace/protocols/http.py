"""One HTTP request and its reply, whole or streamed, straight on ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from headrace.limits import MAX_BODY_BYTES
from headrace.protocols.failures import BodyTooLargeError, Failure, to_failure
from headrace.protocols.long_json import encode_in_turns
from headrace.receipt import note_failure
from headrace.registry import Lease, Model

encode_json = msgspec.json.Encoder().encode

BODY_SEND = "headrace.body_send"  # in a scope: the `send` beneath the wrappers that only look at a reply's head


class StreamFormat(NamedTuple):
    """How a protocol frames the JSON events of a stream."""

    content_type: bytes
    prefix: bytes
    suffix: bytes
    ending: bytes = b""  # after the last event, even if that is an error

    def event(self, value: object) -> bytes:
        return self.prefix + encode_json(value) + self.suffix

    async def long_event(self, value: object) -> bytes:
        """For a value that holds log probabilities."""
        return b"".join([self.prefix, *await encode_in_turns(value), self.suffix])


class Exchange:
    """What a handler reads from and writes to. It either calls `reply`, or `start_stream` and then `write`."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.scope = scope
        self.headers = Headers(scope=scope)
        self.body = b""
        self.stream: StreamFormat | None = None
        self.leases = ExitStack()
        self._reply_headers: list[tuple[bytes, bytes]] = []
        self._send = send
        self._body_send: Send = scope.get(BODY_SEND, send)

    def hold(self, lease: Lease) -> Model:
        """Keep a model until the handler has ended."""
        return self.leases.enter_context(lease)

    def report_unenforced(self, keywords: Sequence[str]) -> None:
        """Name what the request's schemas say and its answer is not held to. Call it before the reply begins."""
        if keywords:
            listed = ", ".join(quote(keyword, safe="$") for keyword in keywords)
            self._reply_headers = [(b"x-headrace-unenforced", listed.encode())]

    async def reply(self, value: object = None, status: int = 200, extra: Sequence[tuple[bytes, bytes]] = ()) -> None:
        """Send `value` as JSON, or an empty body for None, with any `extra` headers."""
        pieces = [b""] if value is None else await encode_in_turns(value)
        headers = [(b"content-length", b"%d" % sum(map(len, pieces))), *self._reply_headers, *extra]
        if value is not None:
            headers.append((b"content-type", b"application/json"))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        for piece in pieces[:-1]:
            await self.write(piece)
        await self._send({"type": "http.response.body", "body": pieces[-1]})

    async def reply_text(self, text: str) -> None:
        body = text.encode()
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"text/plain; charset=utf-8")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def start_stream(self, stream: StreamFormat) -> None:
        self.stream = stream
        headers = [
            (b"content-type", stream.content_type),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
            *self._reply_headers,
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def write(self, events: bytes) -> Awaitable[None]:
        """Send framed events. This waits while the client is not reading, and its mailbox merges meanwhile."""
        return self._body_send({"type": "http.response.body", "body": events, "more_body": True})


@dataclass(frozen=True)
class Endpoint:
    """A handler as an ASGI app. It cancels the handler if the client leaves, and reports what the handler raises."""

    handler: Callable[[Exchange], Awaitable[None]]
    error_body: Callable[[Failure], object]
    request_type: object = None  # of the JSON body, for /openapi.json

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, send)
        try:
            exchange.body = await _read_body(exchange.headers, receive)
            with exchange.leases:
                await _until_disconnect(self.handler(exchange), receive)
        except ClientDisconnect:
            return
        except Exception as error:
            failure = to_failure(error)
            note_failure(failure.status)
            if exchange.stream:
                await exchange.write(exchange.stream.event(self.error_body(failure)))
            else:
                await exchange.reply(self.error_body(failure), failure.status, failure.headers)
        if exchange.stream:
            await send({"type": "http.response.body", "body": exchange.stream.ending})


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    declared = int(headers.get("content-length", 0))
    body = bytearray()
    more = True
    while max(declared, len(body)) <= MAX_BODY_BYTES:
        if not more:
            return bytes(body)
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        more = message.get("more_body", False)
    raise BodyTooLargeError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """One watcher a request, asleep until the client leaves: nothing is polled between tokens."""
    worker = asyncio.current_task()
    assert worker is not None

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        worker.cancel()

    watcher = asyncio.create_task(watch())
    try:
        await work
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
