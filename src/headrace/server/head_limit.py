"""uvicorn's fast HTTP parser keeps headers of any length. This one does not."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace.limits import MAX_HEAD_BYTES


class HeadLimitProtocol(HttpToolsProtocol):
    _room = MAX_HEAD_BYTES  # what may still be read before the headers end or some of the body comes

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not self._room:
                self.send_400_response(f"the headers are larger than the limit of {MAX_HEAD_BYTES >> 10} KiB")
                return
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            super().data_received(piece)

    def on_headers_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        super().on_body(body)
