"""The engine's end of its socket. Sending never blocks: what the front has not read yet waits in a buffer."""

import contextlib
import select
import socket

from headrace.engine.framing import FrameReader, frame
from headrace.engine.messages import FromEngine, ToEngine


class Channel:
    """Every method raises ConnectionError once the front has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._reader = FrameReader[ToEngine](ToEngine)
        self._unsent = bytearray()

    def send(self, *messages: FromEngine) -> None:
        for message in messages:
            self._unsent += frame(message)
        self._flush()

    def receive(self) -> list[ToEngine]:
        """The messages that have arrived, if any."""
        messages = []
        with contextlib.suppress(BlockingIOError):
            while data := self._socket.recv(1 << 16):
                messages += self._reader.feed(data)
            raise ConnectionError("the front closed the socket")
        return messages

    def wait(self, milliseconds: int | None = None) -> list[ToEngine]:
        """Sleep until there is a message, or for that long at most."""
        poller = select.poll()
        while not (messages := self.receive()):
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            if not poller.poll(milliseconds):
                break
            self._flush()
        return messages

    def _flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
