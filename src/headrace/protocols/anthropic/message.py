"""A reply, as a message and its blocks."""

import secrets

from headrace.chat.events import Call, End, Part, Reasoning, Text
from headrace.chat.reply import Reply
from headrace.protocols import Json
from headrace.text.bounded_json import load_json

SIGNATURE = "headrace"  # clients insist that a thought has one; it is never checked


class Message:
    def __init__(self, reply: Reply, model_name: str, max_tokens: int, context: int) -> None:
        self._reply = reply
        self._model_name = model_name
        self._id = f"msg_{secrets.token_hex(16)}"
        self._room = context - reply.prompt_tokens
        self._max_tokens = max_tokens

    def json(self, parts: list[Part], end: End | None) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [block_of(part) for part in parts],
            **self.ending(end),
            "usage": self.usage(),
        }

    def ending(self, end: End | None) -> Json:
        reason = self._stop_reason(end) if end else None
        sequence = end.stop if end and reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens,
        }

    def _stop_reason(self, end: End) -> str:
        if end.reason == "tool_calls":
            return "tool_use"
        if end.reason == "stop":
            return "stop_sequence" if isinstance(end.stop, str) else "end_turn"
        filled_context = self._room <= self._reply.completion_tokens < self._max_tokens
        return "model_context_window_exceeded" if filled_context else "max_tokens"


def block_of(part: Part) -> Json:
    """A call's input has to be an object, so one that is cut off or malformed is text."""
    match part:
        case Reasoning(text):
            return {"type": "thinking", "thinking": text, "signature": SIGNATURE}
        case Text(text):
            return {"type": "text", "text": text}
        case Call(complete=True):
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": load_json(part.arguments, "input")}
    return {"type": "text", "text": part.as_text()}
