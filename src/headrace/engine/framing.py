"""Messages as bytes on a stream: a 4-byte length, then MessagePack."""

from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

_HEADER = 4
_encode = msgspec.msgpack.Encoder().encode


def frame(message: msgspec.Struct) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER, "little") + body


class FrameReader(Generic[T]):
    """Turns bytes, however they were cut, back into messages."""

    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER:
            end = _HEADER + int.from_bytes(buffer[:_HEADER], "little")
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[_HEADER:end]))
            del buffer[:end]
        return messages
