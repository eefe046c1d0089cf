"""What every POST route does first."""

from typing import ClassVar, TypeVar

import msgspec

from headrace.errors import InvalidRequestError
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import Unsupported, parse_request


class ModelRequest(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None
    priority: int = 0


R = TypeVar("R", bound=ModelRequest)


def read_request(exchange: Exchange, request_type: type[R]) -> R:
    # A web page can post other types to this machine without asking its browser first.
    if exchange.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise InvalidRequestError("the Content-Type header must be application/json")
    request = parse_request(exchange.body, request_type, request_type.unsupported)
    if (priority := exchange.headers.get("x-vllm-priority")) is not None:
        try:
            request.priority = int(priority)
        except ValueError:
            raise InvalidRequestError("the X-Vllm-Priority header must be a whole number", "priority") from None
    return request
