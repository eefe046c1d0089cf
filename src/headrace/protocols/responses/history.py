"""From items to chat messages. The chat layer joins neighbouring ones of the assistant into one turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_BODY_BYTES, MAX_MESSAGES
from headrace.protocols import Json
from headrace.protocols.content import content_of, note_for, question_position
from headrace.protocols.responses.requests import ResponsesRequest
from headrace.protocols.responses.store import Store
from headrace.protocols.responses.tools import shown_name
from headrace.text.bounded_json import load_json

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Recalled(NamedTuple):
    """What a request refers to in the store, as JSON."""

    earlier: bytes  # a list of messages
    referenced: dict[int, bytes]  # a message for each reference, by its position in the input

    def size(self) -> int:
        return len(self.earlier) + sum(map(len, self.referenced.values()))


def recall(request: ResponsesRequest, store: Store) -> Recalled:
    earlier = b"[]"
    if request.previous_response_id:
        stored = store.get(request.previous_response_id, "previous_response_id")
        pieces = [stored.history[1:-1], *stored.output]
        earlier = b"[%b]" % b",".join(filter(None, pieces))
    items = _items(request)
    check_count("input", items, MAX_MESSAGES)
    referenced = {position: store.get_item(item["id"]) for position, item in enumerate(items) if _is_reference(item)}
    recalled = Recalled(earlier, referenced)
    if recalled.size() > MAX_BODY_BYTES:
        limit = f"the limit of {MAX_BODY_BYTES >> 20} MiB"
        raise InvalidRequestError(f"the stored history that this request refers to is larger than {limit}", "input")
    return recalled


def read_history(request: ResponsesRequest, recalled: Recalled) -> list[Json]:
    items = _items(request)
    question = question_position([_speaker(item) for item in items])
    history: list[Json] = load_json(recalled.earlier, "the stored history", "previous_response_id")
    for position, item in enumerate(items):
        field = f"input[{position}]"
        if position in recalled.referenced:
            history.append(msgspec.json.decode(recalled.referenced[position]))
        elif message := message_of(item, field, position == question):
            history.append(message)
        elif position == len(items) - 1:
            raise InvalidRequestError(f"{field} is of type {item['type'][:40]!r}, which is not supported", field)
    if not history and not request.instructions:
        raise InvalidRequestError("input must be a string, or a list of at least one item", "input")
    return history


def message_of(item: Any, field: str, is_question: bool = False) -> Json | None:
    """None for what only OpenAI can read, such as the record of a web search."""
    match item:
        case {"role": "assistant"}:
            return {"role": "assistant", "content": "".join(_texts(item.get("content") or "", f"{field}.content"))}
        case {"role": role, "content": content} if role in _ROLES:
            return {"role": role, "content": content_of(_texts(content, f"{field}.content", is_question))}
        case {"type": "reasoning"}:
            thoughts = _texts(item.get("content") or item.get("summary") or "", f"{field}.content")
            return {"role": "assistant", "reasoning": "\n".join(thoughts) or None}
        case {"type": "function_call", "name": str()}:
            return _call(item, item.get("arguments"))
        case {"type": "custom_tool_call", "name": str()}:
            return _call(item, {"input": item.get("input")})
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            text = "\n".join(_texts(item.get("output") or "", f"{field}.output"))
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
        case {"type": str(kind)} if kind not in ("message", "function_call", "custom_tool_call"):
            return None
    roles = ", ".join(_ROLES)
    raise InvalidRequestError(f"{field} must be a message with content and a role ({roles}), or a named call", field)


def _call(item: Json, arguments: object) -> Json:
    function = {"name": shown_name(item), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "type": "function", "function": function}]}


def _texts(content: object, field: str, is_question: bool = False) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise InvalidRequestError(f"{field} must be a string or a list of parts", field)
    return [_text(part, f"{field}[{position}]", is_question) for position, part in enumerate(content)]


def _text(part: object, field: str, is_question: bool) -> str:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            return note_for(kind, field, is_question)
    raise InvalidRequestError(f'{field} must have the form {{"type": "input_text", "text": "..."}}', field)


def _items(request: ResponsesRequest) -> Sequence[Any]:
    return [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input


def _is_reference(item: Any) -> bool:
    match item:
        case {"id": str()}:
            return item.get("type") in ("item_reference", None) and "role" not in item
    return False


def _speaker(item: Any) -> object:
    """Whatever is no message is, or follows on, the assistant's work."""
    return item.get("role", "assistant") if isinstance(item, dict) else None
