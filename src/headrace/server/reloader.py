"""Reads the operator's files again when asked. Each kind stands alone: a wrong pin never keeps a key alive."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from headrace.errors import HeadraceError

logger = logging.getLogger(__name__)


class Reloader:
    def __init__(self) -> None:
        self._calls: list[SimpleQueue[None]] = []
        self._was_asked = False

    def ask(self) -> None:
        """A signal handler may call this."""
        self._was_asked = True
        for calls in self._calls:
            calls.put(None)

    def add(self, what: str, reload: Callable[[], None]) -> None:
        """`reload` has a thread of its own. It changes nothing if it raises."""
        calls: SimpleQueue[None] = SimpleQueue()
        self._calls.append(calls)
        if self._was_asked:  # while the server was starting, perhaps after the file had been read
            calls.put(None)
        threading.Thread(target=_serve, args=(calls, what, reload), name="reload", daemon=True).start()


def _serve(calls: SimpleQueue[None], what: str, reload: Callable[[], None]) -> None:
    while True:
        calls.get()
        while not calls.empty():  # one reading answers all that have asked so far
            calls.get()
        try:
            reload()
        except HeadraceError as error:
            logger.error("The %s stay as they were: %s", what, error)
        except Exception:  # the next call must still be heard
            logger.exception("The %s could not be read again.", what)
        else:
            logger.info("The %s were read again.", what)
