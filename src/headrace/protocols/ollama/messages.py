"""Ollama's messages, brought to the form that chat templates are written for."""

from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_MESSAGES, MAX_TOOLS

Json = dict[str, Any]


def in_openai_form(messages: list[Json]) -> list[Json]:
    check_count("messages", messages, MAX_MESSAGES)
    call_ids = _CallIds()
    return [_turn(message, f"messages[{position}]", call_ids) for position, message in enumerate(messages)]


def joined(messages: list[Json]) -> list[Json]:
    """Texts in a row from one role become one message, as in Ollama. Some templates insist that roles alternate."""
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


class _CallIds:
    """Ollama's clients may leave ids out, and some templates insist on ids of nine characters, so all get new ones."""

    def __init__(self) -> None:
        self._new_ids: Iterator[str] = (f"{number:09}" for number in count(1))
        self._unanswered: dict[str, object] = {}  # the client's id, by ours

    def of_calls(self, calls: list[Json]) -> list[Json]:
        self._unanswered = {next(self._new_ids): call.get("id") for call in calls}
        return [call | {"id": ours} for call, ours in zip(calls, self._unanswered, strict=True)]

    def of_result(self, given_id: object) -> str | None:
        """A result that names no call answers the oldest one."""
        if not self._unanswered:
            return None
        named = (ours for ours, theirs in self._unanswered.items() if theirs == given_id)
        ours = next(named, next(iter(self._unanswered)))
        del self._unanswered[ours]
        return ours


def _turn(message: Json, field: str, call_ids: _CallIds) -> Json:
    if message.get("images"):
        raise InvalidRequestError(f"{field}.images is not supported", "messages")
    role = message.get("role")
    content = message.get("content")
    calls = message.get("tool_calls")
    turn = {
        "role": role.lower() if isinstance(role, str) else role,
        "content": "" if content is None else content,
        "reasoning": message.get("thinking") or None,
        "name": message.get("tool_name") or None,
        "tool_calls": calls,
    }
    if calls and isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
        check_count(f"{field}.tool_calls", calls, MAX_TOOLS)  # each result searches them
        turn["tool_calls"] = call_ids.of_calls(calls)
    elif turn["role"] == "tool":
        turn["tool_call_id"] = call_ids.of_result(message.get("tool_call_id"))
    return turn
