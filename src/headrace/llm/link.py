"""The socket to a running engine, driven by an event loop."""

import asyncio
import logging
from collections.abc import Callable

from headrace.engine.framing import frame
from headrace.engine.messages import Step, ToEngine
from headrace.errors import EngineDeadError
from headrace.llm.process import EngineProcess

logger = logging.getLogger(__name__)


class EngineLink:
    """Sends without ever blocking, and hands on each step as it arrives."""

    def __init__(
        self, process: EngineProcess, on_step: Callable[[Step], None], on_death: Callable[[EngineDeadError], None]
    ) -> None:
        self._process = process
        self._socket = process.socket
        self._socket.setblocking(False)
        self._on_step = on_step
        self._on_death = on_death
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unsent = bytearray()
        self._death: EngineDeadError | None = None

    def attach(self) -> None:
        """Listen on the running loop, which may be a new one after `asyncio.run`. Raises if the engine is dead."""
        if not self._death and not self._process.alive:
            self._lose(self._process.death())
        if self._death:
            raise EngineDeadError(*self._death.args)
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise RuntimeError("this AsyncLLM is in use on another event loop")
        self._detach()
        self._loop = loop
        loop.add_reader(self._socket.fileno(), self._read)
        if self._unsent:
            loop.add_writer(self._socket.fileno(), self._write_more)

    def send(self, message: ToEngine) -> None:
        if self._death:
            return
        already_waiting = bool(self._unsent)
        self._unsent += frame(message)
        if not already_waiting and not self._write() and self._loop and not self._loop.is_closed():
            self._loop.add_writer(self._socket.fileno(), self._write_more)

    def close(self, death: EngineDeadError) -> None:
        if self._death:
            return
        self._death = death
        self._detach()
        self._process.stop()
        self._socket.close()
        self._on_death(death)

    def _lose(self, death: EngineDeadError) -> None:
        logger.error("No more requests can run: %s", death)
        self.close(death)

    def _detach(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            messages = self._process.receive()
        except BlockingIOError:
            return
        except EngineDeadError as death:
            self._lose(death)
            return
        for message in messages:
            assert isinstance(message, Step)
            self._on_step(message)

    def _write(self) -> bool:
        """Send what the socket takes; true if nothing is left."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the reader will find the engine dead
            self._unsent.clear()
        return not self._unsent

    def _write_more(self) -> None:
        if self._write():
            asyncio.get_running_loop().remove_writer(self._socket.fileno())
