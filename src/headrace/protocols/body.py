"""What every POST route of OpenAI's and Anthropic's APIs does first."""

from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from headrace.errors import InvalidRequestError
from headrace.protocols.http import Exchange
from headrace.protocols.meanings import means
from headrace.protocols.parsing import Unsupported, convert_fields, parse_body
from headrace.registry import Model, Registry


class ModelRequest(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

    model: Annotated[str | None, means("A served name. Without one, the first model answers")] = None
    priority: Annotated[int, means("Among one key's requests, lower goes first. X-Vllm-Priority wins")] = 0


R = TypeVar("R", bound=ModelRequest)


async def read_request(exchange: Exchange, request_type: type[R]) -> R:
    def convert(fields: dict[str, Any]) -> R:
        return convert_fields(fields, request_type, request_type.unsupported, strict=False)

    # A web page can post other types to this machine without asking its browser first.
    media_type = exchange.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise InvalidRequestError("the Content-Type header must be application/json")
    request = await parse_body(exchange.body, convert)
    priority = exchange.headers.get("x-vllm-priority")
    if priority is not None:
        try:
            request.priority = int(priority)
        except ValueError:
            raise InvalidRequestError("the X-Vllm-Priority header must be a whole number", "priority") from None
    return request


async def hold_to_generate(registry: Registry, exchange: Exchange, request: ModelRequest) -> Model:
    """The model that a request names, leased until its handler ends."""
    return exchange.hold(await registry.lease_to_generate(request.model, priority=request.priority))
