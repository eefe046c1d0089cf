"""Chat messages as clients send them, brought to the one form that templates expect."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_MESSAGES
from headrace.text.bounded_json import load_json

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def normalize_messages(messages: object, field: str = "messages") -> list[Message]:
    """Each message's `content` becomes a string or a list of them. Empty fields go: templates test for them."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError(f"{field} must be a list of at least one message", field)
    check_count(field, messages, MAX_MESSAGES)
    return [_normalize(message, f"{field}[{index}]") for index, message in enumerate(messages)]


def _normalize(message: object, field: str) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{field} must be an object with a role and content", field)
    given = {key: value for key, value in message.items() if value is not None and value != []}
    if not isinstance(given.get("role"), str) or not given["role"]:
        raise InvalidRequestError(f"{field}.role must be a string such as 'user'", f"{field}.role")
    for name in ("function_call", "audio"):
        if name in given:
            raise InvalidRequestError(f"{field}.{name} is not supported", f"{field}.{name}")
    if "content" not in given and given["role"] != "assistant":
        raise InvalidRequestError(f"{field}.content is missing", f"{field}.content")
    if "tool_calls" in given:
        calls = given["tool_calls"]
        if not isinstance(calls, list):
            raise InvalidRequestError(f"{field}.tool_calls must be a list", f"{field}.tool_calls")
        given["tool_calls"] = [_tool_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    reasoning = given.get("reasoning") or given.get("reasoning_content")
    if reasoning:  # templates read either name
        given["reasoning"] = given["reasoning_content"] = reasoning
    return given | {"content": _content(given.get("content", ""), f"{field}.content")}


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    """Clients send the arguments as JSON text, and templates want the object."""
    match call:
        case {"function": {"name": str()} as function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = load_json(arguments, f"{field}.function.arguments", field)
            return {"type": "function", **call, "function": {**function, "arguments": arguments}}
    raise InvalidRequestError(f"{field} must have a function with a name and arguments", field)


def content_text(content: object, field: str) -> str:
    return joined(_content(content, field))


def joined(content: str | list[str]) -> str:
    return content if isinstance(content, str) else "\n".join(content)


def parts_of(content: str | list[str]) -> list[str]:
    return [content] if isinstance(content, str) else content


def without_developer_role(messages: list[Message]) -> list[Message]:
    """It is OpenAI's newer name for the system role. Beside another such message it joins that one."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    kept: list[Message] = []
    for instructs, group in itertools.groupby(messages, lambda message: message["role"] in ("system", "developer")):
        run = list(group)
        if instructs and any(message["role"] == "developer" for message in run):
            content = "\n\n".join(joined(message["content"]) for message in run)
            run = [run[0] | {"role": "system", "content": content}]
        kept += run
    return kept


def _content(content: object, field: str) -> str | list[str]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"{field} must be a string or a list of text parts", field)
    return [_part_text(part, f"{field}[{index}]") for index, part in enumerate(content)]


def _part_text(part: object, field: str) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "input_json", "data": data}:
            return json.dumps(data, ensure_ascii=False)
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequestError(f"{field} is of type {kind[:40]!r}, and only text is supported", field)
    raise InvalidRequestError(f'{field} must have the form {{"type": "text", "text": "..."}}', field)
