"""How often each sequence has used each token, for the penalties. A step counts only the tokens that are new."""

from array import array
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from headrace.backends.interface import Draw


class Tally:
    """Of one sequence. The three arrays have an entry for each token that it has used."""

    def __init__(self, draw: Draw) -> None:
        self._history = draw.history  # holding it also keeps its id from being used again
        self._window = draw.params.penalty_window
        self._first_counted = 0 if self._window else draw.prompt_length
        self._entries: dict[int, int] = {}
        self._tokens = array("q")
        self._seen = array("q")  # what the repetition penalty sees
        self._counted = array("q")  # what the frequency and presence penalties see
        self.position = 0

    def advance(self, position: int) -> None:
        old_start = self._window_start(self.position)
        new_start = self._window_start(position)
        self._add(old_start, min(new_start, self.position), -1)
        self._add(max(self.position, new_start), position, 1)
        self.position = position

    def penalized(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens that the penalties see, and the count of each."""
        is_seen = np.array(self._seen, np.int64) > 0
        return np.array(self._tokens, np.int64)[is_seen], np.array(self._counted, np.int64)[is_seen]

    def _window_start(self, position: int) -> int:
        return max(position - self._window, 0) if self._window else 0

    def _add(self, start: int, stop: int, sign: int) -> None:
        if start >= stop:
            return
        for token, count in Counter(self._history[start:stop]).items():
            if token not in self._entries:
                self._tokens.append(token)
                self._seen.append(0)
                self._counted.append(0)
                self._entries[token] = len(self._entries)
            self._seen[self._entries[token]] += sign * count
        for token in self._history[max(start, self._first_counted) : stop]:
            self._counted[self._entries[token]] += sign


class TokenCounts:
    """Knows a sequence by its list of tokens. A stream draws at every step, so one that misses a step is forgotten."""

    def __init__(self) -> None:
        self._last_step: dict[tuple[int, int, int], Tally] = {}
        self._this_step: dict[tuple[int, int, int], Tally] = {}

    def begin_step(self) -> None:
        self._last_step = self._this_step
        self._this_step = {}

    def tally(self, draw: Draw) -> Tally:
        key = (id(draw.history), draw.prompt_length, draw.params.penalty_window)
        position = min(draw.position, len(draw.history))
        tally = self._this_step.pop(key, None) or self._last_step.pop(key, None)
        if tally is None or tally.position > position:
            tally = Tally(draw)
        tally.advance(position)
        self._this_step[key] = tally
        return tally
