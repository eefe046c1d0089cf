"""What a drafted row and a round of guessing cost, measured in the tokens that the streams would have had instead.

While a step is bound by reading the weights, one more row is nearly free. Under load, or where it brings in more
experts, it costs almost a whole token. Nothing here knows which is the case: it compares each step with the one before.
"""

from collections import deque
from typing import NamedTuple

_SMOOTHING = 0.1
_MEMORY = 0.998  # for each step, so that a price that stopped all drafts is put to the test again
_PRIOR_WEIGHT = 1.0  # as much as one step with one more row
_PRIOR_ROWS = 3.0  # a row is first taken to cost this many over the least work of a step
_TELLING_ROUNDS = 8
_ROUND_MEMORY = 0.99  # for each step, so that a drafter that was too slow is tried again
_LEAST_ROW_COST = 0.1  # a longer shot is not worth the error in these estimates


class _Step(NamedTuple):
    rows: int
    seconds: float


class Prices:
    def __init__(self, min_step_work: float) -> None:
        self._prior_share = _PRIOR_ROWS / min_step_work
        self.step_seconds = 0.0  # in the back end
        self._guess_seconds = 0.0  # for all of a step's rounds
        self._tokens_per_stream = 1.0  # in a step
        self._last: _Step | None = None
        self._equal_drafts = 0  # how many steps in a row have drafted, and had as many rows as the one before
        self._covariance = 0.0  # of the changes in rows and in seconds
        self._variance = 0.0

    @property
    def are_known(self) -> bool:
        return self.step_seconds > 0

    @property
    def longest_trial(self) -> int:
        """Only a change shows a row's price. While little is known, drafts stay short, and now and then stop."""
        patience = 2 + int(self._variance)
        return 0 if self._equal_drafts >= patience else patience

    def of_row(self, streams: int) -> float:
        prior = self._prior_share * self.step_seconds
        seconds = (self._covariance + _PRIOR_WEIGHT * prior) / (self._variance + _PRIOR_WEIGHT)
        return max(_LEAST_ROW_COST, self.of_seconds(seconds, streams))

    def of_seconds(self, seconds: float, streams: int) -> float:
        return seconds * streams * self._tokens_per_stream / (self.step_seconds + self._guess_seconds)

    def record_step(self, streams: int, drafted: int, accepted: int, seconds: float, guess_seconds: float) -> None:
        rows = streams + drafted
        if self._last and rows != self._last.rows:
            self._forget_a_little()
            self._compare(self._last, rows, seconds)
            self._equal_drafts = 0
        elif drafted:
            self._equal_drafts += 1
        else:
            self._forget_a_little()
            self._equal_drafts = 0
        self._last = _Step(rows, seconds)

        weight = _SMOOTHING if self.are_known else 1.0
        self.step_seconds += weight * (seconds - self.step_seconds)
        self._guess_seconds += weight * (guess_seconds - self._guess_seconds)
        self._tokens_per_stream += weight * (1 + accepted / streams - self._tokens_per_stream)

    def record_other_step(self) -> None:
        """One with prompts or many streams, which the next cannot be compared with."""
        self._last = None

    def _compare(self, last: _Step, rows: int, seconds: float) -> None:
        more_rows = rows - last.rows
        # No row costs more than its share of a step. Any larger change is the machine's doing.
        limit = abs(more_rows) * min(seconds, last.seconds) / min(rows, last.rows)
        self._covariance += more_rows * max(-limit, min(seconds - last.seconds, limit))
        self._variance += more_rows**2

    def _forget_a_little(self) -> None:
        self._covariance *= _MEMORY
        self._variance *= _MEMORY


class RoundTime:
    """How long one drafter takes to give each stream a guess.

    A round in which a draft model caught up on a text says little of the next, so the quickest of the last few counts.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._latest = deque([0.0], maxlen=_TELLING_ROUNDS)

    def record(self, seconds: float) -> None:
        self._latest.append(seconds)
        self.seconds = min(self._latest)

    def forget_a_little(self) -> None:
        self.seconds *= _ROUND_MEMORY
