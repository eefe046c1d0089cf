"""A request's body as Go reads it: whatever its content type, and whatever the case of its keys."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from headrace.durations import keep_alive_seconds
from headrace.errors import InvalidRequestError
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import Unsupported, convert_fields, parse_body

# The keys of each object that is a struct in Go, with those of the structs inside. "*" is any key of a map.
# The keys of `options`, of `format` and of a call's arguments keep their case, as they do in Ollama.
Keys = Mapping[str, "Keys"]

_PROPERTY: Keys = {"type": {}, "description": {}, "enum": {}, "items": {}}
_PARAMETERS: Keys = {"type": {}, "required": {}, "items": {}, "properties": {"*": _PROPERTY}}
_TOOL: Keys = {"type": {}, "function": {"name": {}, "description": {}, "parameters": _PARAMETERS}}
_CALL: Keys = {"id": {}, "function": {"index": {}, "name": {}, "arguments": {}}}
_MESSAGE: Keys = {
    "role": {},
    "content": {},
    "thinking": {},
    "images": {},
    "tool_name": {},
    "tool_call_id": {},
    "tool_calls": _CALL,
}
_NESTED: Keys = {"messages": _MESSAGE, "tools": _TOOL}


class Body(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

    model: str = ""
    keep_alive: float | str | None = None

    @property
    def stay_seconds(self) -> float | None:
        """How long the model is to stay loaded after this request."""
        try:
            return None if self.keep_alive in (None, "") else keep_alive_seconds(self.keep_alive or 0)
        except ValueError as error:
            raise InvalidRequestError(f"keep_alive: {error}", "keep_alive") from None


B = TypeVar("B", bound=Body)


async def read_request(exchange: Exchange, request_type: type[B]) -> B:
    def convert(fields: dict[str, Any]) -> B:
        lowered = {key.lower(): value for key, value in fields.items()}
        return convert_fields(_lower_keys(lowered, _NESTED), request_type, request_type.unsupported)

    return await parse_body(exchange.body, convert)


def _lower_keys(value: Any, known: Keys) -> Any:
    if not known:
        return value
    if isinstance(value, list):
        return [_lower_keys(item, known) for item in value]
    if not isinstance(value, dict):
        return value
    lowered = {}
    for key, member in value.items():
        name = key.lower() if key.lower() in known else key
        lowered[name] = _lower_keys(member, known.get(name) or known.get("*", {}))
    return lowered
