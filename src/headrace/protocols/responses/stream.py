"""A reply, as a stream of events."""

from itertools import count
from typing import NamedTuple

from headrace.chat.events import Arguments, Call, CallEnd, CallStart, End, Event, Part, Reasoning, Text
from headrace.protocols import Json
from headrace.protocols.http import encode_json
from headrace.protocols.named_events import named_event, open_event
from headrace.protocols.responses.response import Response


class _Flow(NamedTuple):
    """How the text of one type of item is streamed."""

    events: str  # the name that its `delta` and `done` events share
    key: str  # of the text, in the item or its part and in the `done` event
    extra: Json  # in both events


_FLOWS = {
    "message": _Flow("output_text", "text", {"content_index": 0, "logprobs": []}),
    "reasoning": _Flow("reasoning_text", "text", {"content_index": 0}),
    "function_call": _Flow("function_call_arguments", "arguments", {}),
    "custom_tool_call": _Flow("custom_tool_call_input", "input", {}),
}


class EventWriter:
    """Spells a reply's events, and adds each item to the response as it ends.

    A custom tool's call is sent once it has ended, as its text lies within the JSON that the model writes.
    """

    def __init__(self, response: Response) -> None:
        self._response = response
        self._numbers = count()
        self._part: Part | None = None  # that of the open item, without its text
        self._pieces: list[str] = []
        self._place: Json = {}  # of the open item
        self._delta_opening = b""  # encoded once for an item, not for each token; empty while a call is held

    def state(self, stage: str) -> bytes:
        return self._event(stage, {"response": self._response.json()})

    def spell(self, event: Event) -> bytes:
        match event:
            case Text() | Reasoning():
                if type(event) is type(self._part):
                    return self._delta(event.text)
                return self._close() + self._open(type(event)("")) + self._delta(event.text)
            case Arguments():
                return self._delta(event.text)
            case CallStart():
                return self._close() + self._open(Call(event.id, event.name, "", complete=False))
            case CallEnd():
                assert isinstance(self._part, Call)
                self._part.complete = event.complete
                return self._close()
            case End():
                return self._close(event)

    def _open(self, part: Part) -> bytes:
        self._part = part
        self._pieces = []
        self._delta_opening = b""
        if isinstance(part, Call) and self._response.tools[part.name].is_custom:
            return b""
        return self._begin(self._response.next_item(part), len(self._response.output))

    def _delta(self, text: str) -> bytes:
        self._pieces.append(text)
        if not self._delta_opening:
            return b""
        number = next(self._numbers)
        return b'%b,"delta":%b,"sequence_number":%d}\n\n' % (self._delta_opening, encode_json(text), number)

    def _close(self, end: End | None = None) -> bytes:
        part = self._part
        if part is None:
            return b""
        self._part = None
        if isinstance(part, Call):
            part.arguments = "".join(self._pieces)
        else:
            part.text = "".join(self._pieces)
        position = len(self._response.output)
        item = self._response.add(part, end)
        was_held = not self._delta_opening
        held = self._begin(item, position) + self._delta(_text_of(item)) if was_held else b""
        return held + self._end(item, position)

    def _begin(self, item: Json, position: int) -> bytes:
        flow = _FLOWS[item["type"]]
        self._place = {"item_id": item["id"], "output_index": position}
        self._delta_opening = open_event(f"response.{flow.events}.delta", self._place | flow.extra)
        emptied: Json = {"content": []} if "content" in item else {flow.key: ""}
        added = {"output_index": position, "item": item | emptied | {"status": "in_progress"}}
        events = self._event("output_item.added", added)
        for part in item.get("content", ()):
            events += self._part_event("added", part | {"text": ""})
        return events

    def _end(self, item: Json, position: int) -> bytes:
        flow = _FLOWS[item["type"]]
        events = self._event(f"{flow.events}.done", self._place | flow.extra | {flow.key: _text_of(item)})
        for part in item.get("content", ()):
            events += self._part_event("done", part)
        return events + self._event("output_item.done", {"output_index": position, "item": item})

    def _part_event(self, stage: str, part: Json) -> bytes:
        return self._event(f"content_part.{stage}", self._place | {"content_index": 0, "part": part})

    def _event(self, name: str, fields: Json) -> bytes:
        return named_event(f"response.{name}", fields | {"sequence_number": next(self._numbers)})


def _text_of(item: Json) -> str:
    holder = item["content"][0] if "content" in item else item
    return str(holder[_FLOWS[item["type"]].key])
