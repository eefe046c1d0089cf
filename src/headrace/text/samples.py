"""Made-up messages, which are rendered to learn what a template does."""

from typing import Any, Protocol

from headrace.text.messages import Message

MARK = "HEADRACE_MARK"  # stands in for a message, to find its place in a prompt

_CALL_ID = "abc123def"  # Mistral's templates want nine letters and digits

SYSTEM: Message = {"role": "system", "content": MARK}
QUESTION: Message = {"role": "user", "content": MARK}
ANSWER: Message = {"role": "assistant", "content": MARK}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "reasoning": "Thought",
    "reasoning_content": "Thought",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": {"key": "value"}}}],
}
RESULT: Message = {"role": "tool", "content": MARK, "name": "find", "tool_call_id": _CALL_ID}

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
FUNCTION: dict[str, Any] = {"name": "find", "description": "Finds", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Sampler(Protocol):
    def __call__(self, messages: list[Message], **variables: Any) -> str:
        """The prompt, or nothing if the template refuses these messages."""
