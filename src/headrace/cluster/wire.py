"""What passes between the gateway and a replica."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.types import Message, Scope

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


class Request(NamedTuple):
    scope: dict[str, Any]
    body: bytes
    blocks: Sequence[int] = ()  # of its prompt, for the router
    avoid: Sequence[str] = ()  # the replicas that have declined it

    @classmethod
    def of(cls, scope: Scope, body: bytes, blocks: Sequence[int] = ()) -> "Request":
        return cls({key: scope[key] for key in _SCOPE_KEYS}, body, blocks)


class Piece(NamedTuple):
    """As much of a reply as was ready."""

    messages: Sequence[Message] = ()
    declined_by: str | None = None  # a replica that will not run the request, which another may still do


class Reply(NamedTuple):
    """A whole one."""

    rank: int  # the replica's, which its replacement inherits
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
