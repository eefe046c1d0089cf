"""What passes between the gateway and a replica."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.types import Scope

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


class Request(NamedTuple):
    scope: dict[str, Any]
    body: bytes
    blocks: Sequence[int]  # of its prompt, for the router

    @classmethod
    def of(cls, scope: Scope, body: bytes, blocks: Sequence[int] = ()) -> "Request":
        return cls({key: scope[key] for key in _SCOPE_KEYS}, body, blocks)


class Reply(NamedTuple):
    """A whole one."""

    engine: int  # the replica's rank, which its replacement inherits
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
