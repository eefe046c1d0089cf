"""The socket to one running engine, driven by an event loop."""

import asyncio
from typing import Protocol

from headrace.engine.framing import frame
from headrace.engine.messages import AdapterLoaded, Refused, Step, ToEngine
from headrace.errors import EngineDeadError
from headrace.process import watchdog
from headrace.process.engine_process import FORKED, EngineProcess


class Listener(Protocol):
    @property
    def has_work(self) -> bool:
        """Whether the engine owes it a step."""

    def on_step(self, step: Step) -> None: ...

    def on_refusal(self, refusal: Refused) -> None: ...

    def on_adapter(self, answer: AdapterLoaded) -> None: ...

    def on_death(self, death: EngineDeadError) -> None:
        """The engine has ended or hangs. It has been killed, and the link is closed."""


class EngineLink:
    """Sends without ever blocking, and hands on each message as it arrives.

    It keeps its own buffer: an asyncio transport would lose the socket, and what is unsent, with its event loop.
    """

    def __init__(self, process: EngineProcess, listener: Listener, step_timeout: float) -> None:
        self.has_tokenizer = False
        self._process = process
        self._socket = process.socket
        self._socket.setblocking(False)
        self._listener = listener
        self._watchdog = watchdog.Watchdog(process.lifeline, step_timeout)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._unsent = bytearray()
        self._death: EngineDeadError | None = None

    def attach(self) -> None:
        """Listen on the running loop, which may be a new one after `asyncio.run`. Raises if the engine is dead."""
        if self._process.is_inherited:
            raise EngineDeadError(FORKED)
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
        self._timer = loop.call_later(watchdog.TICK_SECONDS, self._tick)
        loop.add_reader(self._socket.fileno(), self._read)
        if self._unsent:
            loop.add_writer(self._socket.fileno(), self._write_more)

    def send(self, message: ToEngine) -> None:
        if self._death or self._process.is_inherited:
            return
        already_waiting = bool(self._unsent)
        self._unsent += frame(message)
        if already_waiting:
            return
        self._write()
        if self._unsent and self._loop and not self._loop.is_closed():
            self._loop.add_writer(self._socket.fileno(), self._write_more)

    def close(self, death: EngineDeadError) -> None:
        """From now on `attach` raises this."""
        if not self._death and not self._process.is_inherited:  # a fork shares its parent's epoll
            self._detach()
            self._process.kill()
            self._process.close()
        self._death = death

    def _lose(self, death: EngineDeadError) -> None:
        self.close(death)
        self._listener.on_death(death)

    def _detach(self) -> None:
        if self._loop and self._timer and not self._loop.is_closed():
            self._timer.cancel()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())

    def _tick(self) -> None:
        if fault := self._watchdog.tick(self._listener.has_work):
            self._lose(EngineDeadError(fault))
        else:
            self._timer = asyncio.get_running_loop().call_later(watchdog.TICK_SECONDS, self._tick)

    def _read(self) -> None:
        try:
            messages = self._process.receive()
        except BlockingIOError:
            return
        except EngineDeadError as death:
            self._lose(death)
            return
        self._watchdog.saw_step()
        for message in messages:
            if isinstance(message, Refused):
                self._listener.on_refusal(message)
            elif isinstance(message, AdapterLoaded):
                self._listener.on_adapter(message)
            else:
                assert isinstance(message, Step)
                self._listener.on_step(message)

    def _write(self) -> None:
        """Send what the socket takes."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the reader will find the engine dead
            self._unsent.clear()

    def _write_more(self) -> None:
        self._write()
        if not self._unsent:
            asyncio.get_running_loop().remove_writer(self._socket.fileno())
