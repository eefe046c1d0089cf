"""From blocks to chat messages."""

import re
from collections.abc import Sequence
from typing import Any

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_MESSAGES
from headrace.protocols import Json
from headrace.protocols.anthropic.requests import InputMessage
from headrace.protocols.content import content_of, note_for, question_position

# Claude Code opens its system prompt with a line that keeps changing, and no prefix could be cached behind it.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


def read_history(system: str | list[Any], messages: Sequence[InputMessage]) -> list[Json]:
    if not messages:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")
    check_count("messages", messages, MAX_MESSAGES)
    question = question_position([message.role for message in messages])
    history = _system_messages(system, "system")
    for position, message in enumerate(messages):
        field = f"messages[{position}].content"
        if message.role == "system":
            history += _system_messages(message.content, field)
        elif message.role == "assistant":
            history.append(_assistant_message(message.content, field))
        else:
            history += _user_messages(message.content, field, position == question)
    return history


def _system_messages(content: str | list[Any], field: str) -> list[Json]:
    texts = [_BILLING_LINE.sub("", text) for text in _texts(content, field)]
    kept = [text for text in texts if text]
    return [{"role": "system", "content": content_of(kept)}] if kept else []


def _assistant_message(content: str | list[Any], field: str) -> Json:
    texts = []
    thoughts = []
    calls = []
    for position, block in enumerate(_blocks(content)):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "name": str(name)}:
                function = {"name": name, "arguments": block.get("input") or {}}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case {"type": str(kind)} if kind not in ("text", "thinking", "tool_use"):
                pass  # what only Anthropic can read: redacted thinking, and the records of its own tools
            case _:
                raise _malformed(f"{field}[{position}]")
    return {"role": "assistant", "content": "".join(texts), "reasoning": "".join(thoughts) or None, "tool_calls": calls}


def _user_messages(content: str | list[Any], field: str, is_question: bool) -> list[Json]:
    """One for each tool's result, and then one for the rest."""
    messages = []
    texts = []
    for position, block in enumerate(_blocks(content)):
        place = f"{field}[{position}]"
        match block:
            case {"type": "tool_result"}:
                messages.append(_tool_message(block, place))
            case _:
                texts.append(_text(block, place, is_question))
    if texts or not messages:
        messages.append({"role": "user", "content": content_of(texts)})
    return messages


def _tool_message(block: Json, field: str) -> Json:
    text = "\n".join(_texts(block.get("content") or "", f"{field}.content"))
    if block.get("is_error"):
        text = f"Error: {text}"  # templates have no other place for it
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}


def _texts(content: object, field: str, is_question: bool = False) -> list[str]:
    if not isinstance(content, str | list):
        raise InvalidRequestError(f"{field} must be a string or a list of blocks", field)
    return [_text(block, f"{field}[{position}]", is_question) for position, block in enumerate(_blocks(content))]


def _text(block: object, field: str, is_question: bool) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _headed(block, [text])
        case {"type": "document", "source": {"content": content}} | {"type": "search_result", "content": content}:
            return _headed(block, _texts(content, f"{field}.content", is_question))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"[the tool {name} is available]"
        case {"type": str(kind)} if kind != "text":
            return note_for(kind, field, is_question)
    raise _malformed(field)


def _headed(document: Any, texts: list[str]) -> str:
    headings = [document.get(key) for key in ("title", "source", "context")]
    return "\n".join(line for line in [*headings, *texts] if isinstance(line, str))


def _blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _malformed(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} must be a block with a type, and the fields of that type", field)
