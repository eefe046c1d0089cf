"""What a template shows of a conversation, found by rendering made-up ones."""

from dataclasses import dataclass
from typing import Any

from headrace.text.messages import Message
from headrace.text.samples import ANSWER, CALL, FUNCTION, QUESTION, RESULT, SYSTEM, TOOLS, Sampler

_ONE = "headrace_one"
_TWO = "headrace_two"


@dataclass(frozen=True, slots=True)
class Traits:
    system: bool
    several_systems: bool  # at the start
    late_system: bool  # in its place
    tools: bool
    tools_without_user: bool  # some put them into the first message, and take that for a user's
    calls: bool
    several_calls: bool  # in one message
    text_before_calls: bool  # likewise
    long_ids: bool
    results: bool
    lone_results: bool  # that follow no call


def find_traits(sample: Sampler) -> Traits:
    def shows(messages: list[Message], *words: str, **variables: Any) -> bool:
        """Whether the words are there, in this order."""
        text = sample(messages, **variables).lower()
        places = [text.rfind(word) for word in words]
        return min(places) >= 0 and places == sorted(places)

    def says(message: Message, word: str) -> Message:
        return message | {"content": word}

    def calls(*names: str, call_id: str = RESULT["tool_call_id"]) -> Message:
        made = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"key": name}}}
            for name in names
        ]
        return CALL | {"tool_calls": made, "thinking": CALL["reasoning"]}

    # A template that fails on the made-up call may still take real ones. Only leaving them out is silent.
    with_call = sample([QUESTION, calls(_ONE)], tools=TOOLS)
    refuses_call = not with_call
    tool = {"type": "function", "function": FUNCTION | {"name": _ONE}}
    return Traits(
        system=shows([says(SYSTEM, _ONE), QUESTION], _ONE),
        several_systems=shows([says(SYSTEM, _ONE), says(SYSTEM, _TWO), QUESTION], _ONE, _TWO),
        late_system=shows([QUESTION, says(ANSWER, _ONE), says(SYSTEM, _TWO), QUESTION], _ONE, _TWO),
        tools=shows([QUESTION], _ONE, tools=[tool]),
        tools_without_user=refuses_call or shows([calls(_TWO)], _ONE, _TWO, tools=[tool]),
        calls=refuses_call or _ONE in with_call,
        several_calls=refuses_call or shows([QUESTION, calls(_ONE, _TWO)], _ONE, _TWO, tools=TOOLS),
        text_before_calls=refuses_call or shows([QUESTION, says(calls(_TWO), _ONE)], _ONE, _TWO, tools=TOOLS),
        long_ids=refuses_call or bool(sample([QUESTION, calls(_ONE, call_id="call_0123456789")], tools=TOOLS)),
        results=refuses_call or shows([QUESTION, CALL, says(RESULT, _ONE)], _ONE, tools=TOOLS),
        lone_results=shows([QUESTION, ANSWER, says(RESULT, _ONE)], _ONE),
    )
