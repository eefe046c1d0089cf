"""Chat messages as clients send them, brought to the one form that templates expect."""

import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_MESSAGES, MAX_TOOLS
from headrace.text.bounded_json import load_json

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking")  # each is read by some templates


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
    if "audio" in given:
        raise InvalidRequestError(f"{field}.audio is not supported", f"{field}.audio")
    if given["role"] == "function":  # OpenAI's older name
        given["role"] = "tool"
    if given["role"] == "assistant":
        return _assistants(given, field)
    if "content" not in given and given["role"] != "tool":
        raise InvalidRequestError(f"{field}.content is missing", f"{field}.content")
    for key in ("tool_calls", *THOUGHT_KEYS):
        given.pop(key, None)
    return given | {"content": _content(given.get("content", ""), f"{field}.content")}


def _assistants(message: Message, field: str) -> Message:
    content = message.get("content") or message.get("refusal", "")
    named_thoughts = [message.pop(key, None) for key in THOUGHT_KEYS]
    thought = next((each for each in named_thoughts if each and isinstance(each, str)), "")
    if isinstance(content, list):
        thoughts = [_thought(part, f"{field}.content[{index}]") for index, part in enumerate(content)]
        thought = thought or "\n\n".join(filter(None, thoughts))
        content = [part for part, its_thought in zip(content, thoughts, strict=True) if its_thought is None] or ""
    message["content"] = _content(content, f"{field}.content")
    if thought:
        message |= dict.fromkeys(THOUGHT_KEYS, thought)

    if "function_call" in message:
        message.setdefault("tool_calls", [{"function": message.pop("function_call")}])
    if "tool_calls" in message:
        calls = message["tool_calls"]
        if not isinstance(calls, list):
            raise InvalidRequestError(f"{field}.tool_calls must be a list", f"{field}.tool_calls")
        check_count(f"{field}.tool_calls", calls, MAX_TOOLS)
        message["tool_calls"] = [_tool_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _thought(part: object, field: str) -> str | None:
    """None for a part that is no reasoning."""
    match part:
        case {"type": "thinking" | "reasoning" | "reasoning_text" | "redacted_thinking", **rest}:
            return content_text(rest.get("thinking") or rest.get("reasoning") or rest.get("text") or "", field)
    return None


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **rest}}:
            arguments = _arguments(rest.get("arguments"))
        case {"custom": {"name": str(name), "input": text}}:
            arguments = {"input": text}
        case _:
            raise InvalidRequestError(f"{field} must have a function with a name and arguments", field)
    given_id = {"id": call["id"]} if call.get("id") else {}
    return {**given_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(given: object) -> Mapping[str, Any]:
    """Clients send JSON text, and templates want an object. What is none, as a cut-off call, goes into one."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return {}
    arguments = given
    if isinstance(given, str):
        with suppress(InvalidRequestError):
            arguments = load_json(given, "arguments")
    return arguments if isinstance(arguments, Mapping) else {"invalid_arguments": given}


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
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_json", "data": data}:
            return json.dumps(data, ensure_ascii=False)
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequestError(f"{field} is of type {kind[:40]!r}, and only text is supported", field)
    raise InvalidRequestError(f'{field} must have the form {{"type": "text", "text": "..."}}', field)
