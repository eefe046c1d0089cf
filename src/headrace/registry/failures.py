"""Spaces out the attempts to load a model that fails, as each may cost other models their place."""

import math
import time

from headrace.errors import ConfigError, HeadraceError

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 300.0


class Failures:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._reason = ""
        self._pause = 0.0
        self._pause_ends = 0.0

    def add(self, error: BaseException) -> None:
        self._reason = str(error) if isinstance(error, HeadraceError) else "see the server's log"
        self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._pause_ends = time.monotonic() + self._pause

    def check(self) -> None:
        """Raises ConfigError during a pause."""
        seconds = self._pause_ends - time.monotonic()
        if seconds > 0:
            raise ConfigError(f"the model did not load, and is next tried in {math.ceil(seconds)} s: {self._reason}")
