"""Server-sent events that carry their type twice: on a line of its own, and in their JSON."""

from collections.abc import Mapping

from headrace.protocols.http import StreamFormat, encode_json

# Only a failure is framed through this, and so it has the name of one.
NAMED_EVENTS = StreamFormat(b"text/event-stream; charset=utf-8", b"event: error\ndata: ", b"\n\n")


def named_event(name: str, fields: Mapping[str, object]) -> bytes:
    return open_event(name, fields) + b"}\n\n"


def open_event(name: str, fields: Mapping[str, object]) -> bytes:
    """Without its closing brace, so that more fields can follow."""
    return b"event: %b\ndata: %b" % (name.encode(), encode_json({"type": name, **fields})[:-1])
