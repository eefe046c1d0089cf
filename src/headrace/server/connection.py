"""One HTTP connection. uvicorn's own takes a head of any length, and waits for a request for ever."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace.limits import MAX_HEAD_BYTES, MAX_SILENCE_SECONDS

CHECK_SECONDS = 1  # between calls of `close_if_stalled`
# It takes one check to notice a stall and one to cut the client off, and all must fall within the limit.
PATIENCE_SECONDS = MAX_SILENCE_SECONDS - 3 * CHECK_SECONDS

_LATE = (
    f"the request did not arrive: its head may take {MAX_SILENCE_SECONDS} s, and its body may pause as long".encode()
)
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\ncontent-type: text/plain\r\ncontent-length: %d\r\n" % len(_LATE)
_TIMED_OUT += b"connection: close\r\n\r\n" + _LATE


class Connection(HttpToolsProtocol):
    """A head has one deadline, however it trickles in. Each piece of a body earns a new one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._room = MAX_HEAD_BYTES  # what may still be read before the headers end or some of the body comes
        self._within_request = False
        self._stalled = False
        self._allow(PATIENCE_SECONDS)  # from now, so that a TLS handshake counts too

    def close_if_stalled(self, now: float) -> None:
        if self._stalled:
            self.transport.abort()  # closing would wait for the client to read, or to end its TLS session
        elif self._waits_for_the_server():
            self._allow(PATIENCE_SECONDS)
        elif now < self._due:
            return
        elif self.cycle is not None and not self._within_request:
            self.transport.close()  # gently, since the client may still be reading its last reply
        else:
            self._time_out()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not self._room:
                self.send_400_response(f"the headers are larger than the limit of {MAX_HEAD_BYTES >> 10} KiB")
                return
            piece = data[: self._room]
            data = data[self._room :]
            self._room -= len(piece)
            super().data_received(piece)

    def on_message_begin(self) -> None:
        self._within_request = True
        self._allow(PATIENCE_SECONDS)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        self._allow(PATIENCE_SECONDS)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        if not self.cycle.response_complete:  # the rest of a request that has been refused earns no time
            self._allow(PATIENCE_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._within_request = False
        self._allow(self.timeout_keep_alive)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._allow(PATIENCE_SECONDS if self._within_request else self.timeout_keep_alive)
        super().on_response_complete()

    def _allow(self, seconds: float) -> None:
        self._due = self.loop.time() + seconds

    def _waits_for_the_server(self) -> bool:
        """For an answer, or to be let send the rest of its request."""
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return False
        return bool(not cycle.more_body or self.pipeline or self.flow.read_paused or cycle.waiting_for_100_continue)

    def _time_out(self) -> None:
        self._stalled = True
        answered = self.cycle is not None and self.cycle.scope is self.scope and self.cycle.response_started
        if self._within_request and not answered and not self.transport.is_closing():
            self.transport.write(_TIMED_OUT)
        self.transport.close()
