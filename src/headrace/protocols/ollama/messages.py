"""Ollama's messages, brought to the form that the chat layer takes."""

from itertools import groupby

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_MESSAGES
from headrace.protocols import Json


def in_openai_form(messages: list[Json]) -> list[Json]:
    check_count("messages", messages, MAX_MESSAGES)
    return [_turn(message, f"messages[{position}]") for position, message in enumerate(messages)]


def joined(messages: list[Json]) -> list[Json]:
    """Texts in a row from one role become one message, as in Ollama."""
    turns: list[Json] = []
    for role, run in groupby(messages, _role_if_plain):
        if role is None:
            turns.extend(run)
        else:
            turns.append({"role": role, "content": "\n\n".join(message["content"] for message in run)})
    return turns


def _role_if_plain(message: Json) -> str | None:
    role = message["role"]
    has_more = any(message.get(key) for key in ("tool_calls", "reasoning", "name"))
    if has_more or role not in ("system", "user", "assistant") or not isinstance(message["content"], str):
        return None
    return str(role)


def _turn(message: Json, field: str) -> Json:
    if message.get("images"):
        raise InvalidRequestError(f"{field}.images is not supported", "messages")
    role = message.get("role")
    content = message.get("content")
    return {
        "role": role.lower() if isinstance(role, str) else role,
        "content": "" if content is None else content,
        "reasoning": message.get("thinking") or None,
        "name": message.get("tool_name") or None,
        "tool_calls": message.get("tool_calls"),
        "tool_call_id": message.get("tool_call_id") or None,
    }
