"""What happens in a reply, in the order in which the model wrote it."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

import msgspec

EndReason = Literal["stop", "tool_calls", "length", "abort", "repetition"]


class Reasoning(msgspec.Struct, gc=False):
    text: str  # never empty


class Text(msgspec.Struct, gc=False):
    text: str  # never empty


class CallStart(msgspec.Struct, gc=False):
    """Followed by its `Arguments` and its `CallEnd`, with nothing else between them."""

    index: int  # among the calls of its choice
    id: str
    name: str


class Arguments(msgspec.Struct, gc=False):
    text: str  # a piece of JSON, whatever syntax the model writes


class CallEnd(msgspec.Struct, gc=False):
    complete: bool  # the pieces add up to a JSON object; otherwise the call was cut off or is malformed


class End(msgspec.Struct, gc=False):
    """The last event of a choice."""

    reason: EndReason
    stop: str | int | None = None  # the request's stop string or token id, if that ended it


Event = Reasoning | Text | CallStart | Arguments | CallEnd | End


class Call(msgspec.Struct, gc=False):
    id: str
    name: str
    arguments: str
    complete: bool

    def as_text(self) -> str:
        """For a protocol that cannot send an incomplete call as one."""
        name = msgspec.json.encode(self.name).decode()
        return f'{{"name": {name}, "arguments": {self.arguments}'


Part = Reasoning | Text | Call


def parts_of(events: Iterable[Event]) -> list[Part]:
    """What the events of one choice add up to."""
    parts: list[Part] = []
    call = Call("", "", "", False)
    for kind, run in groupby(events, type):
        if kind is Reasoning or kind is Text:
            parts.append(kind(_joined(run)))
        elif kind is Arguments:
            call.arguments = _joined(run)
        else:
            event = next(run)
            if isinstance(event, CallStart):
                call = Call(event.id, event.name, "", False)
                parts.append(call)
            elif isinstance(event, CallEnd):
                call.complete = event.complete
    return parts


def _joined(events: Iterable[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, Reasoning | Text | Arguments))
