"""Encodes JSON of any length without holding up the event loop."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

_GAP = b"\0"  # marks the place of an iterator; JSON never holds this byte
_ITEMS_AT_ONCE = 16
_BYTES_A_TURN = 32 << 10  # about a millisecond of log probabilities


async def encode_in_turns(value: object) -> list[bytes]:
    """The pieces of its JSON. An iterator in `value` is an array, whose items are made only as they are encoded.

    So few of them exist at a time, and they give the garbage collector no work.
    """
    pieces = []
    piece = bytearray()
    for fragment in _fragments(value):
        if len(piece) >= _BYTES_A_TURN:
            pieces.append(bytes(piece))
            piece.clear()
            await asyncio.sleep(0)
        piece += fragment
    return [*pieces, bytes(piece)]


def _fragments(value: object) -> Iterator[bytes]:
    arrays: list[Iterator[object]] = []

    def leave_gap(items: Iterable[object]) -> msgspec.Raw:
        arrays.append(iter(items))
        return msgspec.Raw(_GAP)

    encoded = msgspec.json.encode(value, enc_hook=leave_gap)
    if not arrays:
        yield encoded
        return
    start, *rests = encoded.split(_GAP)
    yield start
    for items, rest in zip(arrays, rests, strict=True):
        yield b"["
        separator = b""
        while batch := list(islice(items, _ITEMS_AT_ONCE)):
            yield separator + msgspec.json.encode(batch)[1:-1]
            separator = b","
        yield b"]" + rest
