"""Requests that this process makes of an app, with no socket."""

import asyncio

from starlette.types import ASGIApp, Message, Scope


async def ask(app: ASGIApp, scope: Scope, body: bytes = b"") -> tuple[int, bytes]:
    """The reply's status and its whole body."""
    arriving: asyncio.Queue[Message] = asyncio.Queue()
    arriving.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, arriving.get, send)
    head, *pieces = sent
    return head["status"], b"".join(piece["body"] for piece in pieces)
