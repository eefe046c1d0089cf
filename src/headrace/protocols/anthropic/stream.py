"""A reply, as a stream of events."""

import asyncio

from headrace.chat.events import Arguments, CallEnd, CallStart, End, Event, Reasoning, Text, parts_of
from headrace.chat.reply import Reply
from headrace.protocols import Json
from headrace.protocols.anthropic.message import SIGNATURE, Message, block_of
from headrace.protocols.http import Exchange, encode_json
from headrace.protocols.named_events import NAMED_EVENTS, named_event, open_event

PING_SECONDS = 10  # clients and proxies give up on a silent stream


async def stream_message(exchange: Exchange, reply: Reply, message: Message) -> None:
    writer = _BlockWriter(message)
    await exchange.start_stream(NAMED_EVENTS)
    await exchange.write(named_event("message_start", {"message": message.json([], None)}))
    pinging = asyncio.create_task(_ping(exchange))
    try:
        while not reply.finished:
            events = b""
            for delta in await reply.read():
                events += b"".join(map(writer.spell, delta.events))
            if events:
                await exchange.write(events)
    finally:
        pinging.cancel()


async def _ping(exchange: Exchange) -> None:
    """Whether or not tokens flow, which saves setting a timer for each."""
    while True:
        await asyncio.sleep(PING_SECONDS)
        await exchange.write(named_event("ping", {}))


class _BlockWriter:
    """A call is sent once it has ended: only then is it known to be one, and clients raise on malformed input."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self._index = -1  # of the latest block
        self._open: type | None = None  # the kind of event that the open block is made of
        self._delta_opening = b""  # this runs for every token, so all but a delta's text is encoded once
        self._call: list[Event] = []

    def spell(self, event: Event) -> bytes:
        match event:
            case Text() | Reasoning():
                start = b"" if type(event) is self._open else self._stop() + self._start_text(event)
                return b"%b%b%b}}\n\n" % (start, self._delta_opening, encode_json(event.text))
            case CallStart() | Arguments():
                self._call.append(event)
                return self._stop()
            case CallEnd():
                (call,) = parts_of([*self._call, event])
                self._call.clear()
                return self._whole_block(block_of(call))
            case End():
                delta = {"delta": self._message.ending(event), "usage": self._message.usage()}
                return self._stop() + named_event("message_delta", delta) + named_event("message_stop", {})

    def _start_text(self, event: Text | Reasoning) -> bytes:
        if isinstance(event, Text):
            kind = "text"
            start = self._start({"type": "text", "text": ""})
        else:
            kind = "thinking"
            start = self._start({"type": "thinking", "thinking": "", "signature": ""})
        self._open = type(event)
        delta = f',"delta":{{"type":"{kind}_delta","{kind}":'
        self._delta_opening = open_event("content_block_delta", {"index": self._index}) + delta.encode()
        return start

    def _whole_block(self, block: Json) -> bytes:
        if block["type"] == "text":
            start = self._start(block | {"text": ""})
            delta = {"type": "text_delta", "text": block["text"]}
        else:
            start = self._start(block | {"input": {}})
            delta = {"type": "input_json_delta", "partial_json": encode_json(block["input"]).decode()}
        return start + self._event("delta", delta=delta) + self._event("stop")

    def _start(self, block: Json) -> bytes:
        self._index += 1
        return self._event("start", content_block=block)

    def _stop(self) -> bytes:
        kind = self._open
        self._open = None
        if kind is Reasoning:
            return self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE}) + self._event("stop")
        return self._event("stop") if kind else b""

    def _event(self, stage: str, **fields: object) -> bytes:
        return named_event(f"content_block_{stage}", {"index": self._index, **fields})
