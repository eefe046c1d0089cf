"""How often one drafter's guesses for one stream have been right of late."""

from collections.abc import Iterable, Sequence

_PRIOR_GUESSES = 2.0  # what the drafter's own estimate counts for
_MEMORY = 0.98  # for each step, so that a stream that has stopped guessing tries again


class Acceptance:
    def __init__(self, chances: Sequence[float]) -> None:
        self._priors = chances
        self._tried = [0.0] * len(chances)  # by strength
        self._right = [0.0] * len(chances)

    def chance(self, strength: int) -> float:
        right = self._right[strength] + _PRIOR_GUESSES * self._priors[strength]
        return right / (self._tried[strength] + _PRIOR_GUESSES)

    def expected_lead(self, to_beat: float) -> float:
        """By how much the next guess's chance will exceed `to_beat`, on average. A poorer one would be left out."""
        weights = [tried + _PRIOR_GUESSES for tried in self._tried]
        leads = [max(0.0, self.chance(strength) - to_beat) for strength in range(len(weights))]
        return sum(weight * lead for weight, lead in zip(weights, leads, strict=True)) / sum(weights)

    def record_step(self, verdicts: Iterable[tuple[int, bool]]) -> None:
        """Each guess's strength, and whether it was right."""
        self._tried = [_MEMORY * count for count in self._tried]
        self._right = [_MEMORY * count for count in self._right]
        for strength, was_right in verdicts:
            self._tried[strength] += 1
            self._right[strength] += was_right
