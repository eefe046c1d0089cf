"""What SIGTERM and Ctrl-C do to a server: end it at once while it loads, and drain it afterwards."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_REPEAT_SECONDS = 1


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Python drops an exception that is raised inside a finaliser, so the exit is repeated until it is under way."""

    def leave(*_: object) -> None:
        if sys.exc_info()[0] is not SystemExit:
            signal.alarm(_REPEAT_SECONDS)
            sys.exit()

    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGALRM, leave)
    try:
        yield
    finally:
        signal.alarm(0)


@contextmanager
def draining_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda *_: stop())
            restore.callback(signal.signal, number, before)
        yield
