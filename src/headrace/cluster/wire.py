"""What passes between the gateway and a replica."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.types import Message, Scope

from headrace.receipt import Receipt, current_receipt
from headrace.tenants import Tenant, current_tenant
from headrace.tenants.roster import KEY_HEADERS
from headrace.tenants.usage import Bill

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string")


class Request(NamedTuple):
    scope: dict[str, Any]
    tenant: Tenant
    receipt: Receipt
    body: bytes
    blocks: Sequence[int] = ()  # of its prompt, for the router
    avoid: Sequence[str] = ()  # the replicas that have declined it
    holder: str | None = None  # the replica that has the stored response which it needs

    @classmethod
    def of(cls, scope: Scope, body: bytes, blocks: Sequence[int] = (), holder: str | None = None) -> "Request":
        passed_on = {key: scope[key] for key in _SCOPE_KEYS}
        # Ray keeps the arguments of calls, and the tenant says all that a replica needs of the key.
        passed_on["headers"] = [(name, value) for name, value in scope["headers"] if name not in KEY_HEADERS]
        return cls(passed_on, current_tenant.get(), current_receipt.get() or Receipt(), body, blocks, holder=holder)


class Piece(NamedTuple):
    """As much of a reply as was ready."""

    messages: Sequence[Message] = ()
    declined_by: str | None = None  # a replica that will not run the request, which another may still do
    bill: Bill | None = None  # as it stands by now, since a request that is cancelled sends no last word
    receipt: Receipt | None = None  # likewise, if it has changed


class Reply(NamedTuple):
    """A whole reply, from one replica."""

    rank: int  # the replica's, which its replacement inherits
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
