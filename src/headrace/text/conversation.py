"""Chat messages as clients send them, brought to the one form that templates expect."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import InvalidRequestError

Message = dict[str, Any]


def normalize_messages(messages: object) -> list[Message]:
    """Each message gets a string as its `content`, and loses its empty fields: templates test for their presence."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalize(message: object, field: str) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{field} must be an object with a role and content", field)
    given = {key: value for key, value in message.items() if value is not None and value != []}
    if not isinstance(given.get("role"), str) or not given["role"]:
        raise InvalidRequestError(f"{field}.role must be a string such as 'user'", f"{field}.role")
    for name in ("tool_calls", "function_call", "audio"):
        if name in given:
            raise InvalidRequestError(f"{field}.{name} is not supported", f"{field}.{name}")
    if "content" not in given and given["role"] != "assistant":
        raise InvalidRequestError(f"{field}.content is missing", f"{field}.content")
    return given | {"content": _text(given.get("content", ""), f"{field}.content")}


def _text(content: object, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"{field} must be a string or a list of text parts", field)
    return "\n".join(_part_text(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, field: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequestError(f"{field} is of type {kind[:40]!r}, and only text is supported", field)
    raise InvalidRequestError(f'{field} must have the form {{"type": "text", "text": "..."}}', field)
