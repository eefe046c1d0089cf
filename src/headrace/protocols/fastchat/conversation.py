"""Chats through FastChat's gateway, which renders every prompt itself from a description that the worker gives it.

If that description held the model's turn markers, a user's text could pass for one. So it only parts the messages,
with a random boundary that no user sees, and the worker reads them back and applies the model's own template. A prompt
opens with its boundary, so the worker remembers nothing, and a restart or another replica makes no difference.
"""

import re
import secrets
from typing import Any

from headrace.limits import MAX_MESSAGES

Message = dict[str, str]

_NO_COLON_TWO = 5  # the system text, then for each turn its role and text
_OPENING = re.compile(r"(<headrace-turn [0-9a-f]{32}>)system\n")


def describe_conversation() -> dict[str, Any]:
    """The fields of FastChat's `Conversation`. Each caller gets a boundary of its own."""
    boundary = f"<headrace-turn {secrets.token_hex(16)}>"
    return {
        "name": "headrace",
        "system_template": f"{boundary}system\n{{system_message}}",
        "system_message": "",
        "roles": [f"{boundary}user\n", f"{boundary}assistant\n"],
        "messages": [],
        "offset": 0,
        "sep_style": _NO_COLON_TWO,
        "sep": "",
        "sep2": "",
        "stop_str": None,
        "stop_token_ids": None,
    }


def read_chat(prompt: str) -> dict[str, Any] | None:
    """The arguments of `from_chat` for a prompt that was rendered from our description. Any other prompt is raw."""
    opening = _OPENING.match(prompt)
    if opening is None:
        return None
    # One piece past the limit is enough to have the chat refused.
    system, *pieces = prompt[opening.end() :].split(opening[1], MAX_MESSAGES + 2)
    messages = [_message(piece) for piece in pieces]
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()  # the gateway's way to ask for an answer
        continues = False
    else:
        continues = bool(messages) and messages[-1]["role"] == "assistant"
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return {"messages": messages, "add_generation_prompt": not continues, "continue_final_message": continues}


def _message(piece: str) -> Message:
    role, _, content = piece.partition("\n")
    return {"role": role, "content": content}
