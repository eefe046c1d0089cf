"""How often one stream's guesses have been right of late."""

from collections.abc import Sequence

from headrace.engine.drafts.drafter import Guess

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

    def worth_of_guessing(self, reached: float, row_cost: float) -> float:
        """In tokens, where the draft so far holds with the chance `reached`. A poor guess would be left out."""
        weights = [tried + _PRIOR_GUESSES for tried in self._tried]
        gains = [max(0.0, reached * self.chance(strength) - row_cost) for strength in range(len(weights))]
        return sum(weight * gain for weight, gain in zip(weights, gains, strict=True)) / sum(weights)

    def record(self, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """Guesses that were left out of the draft teach as much as the others."""
        self._tried = [_MEMORY * count for count in self._tried]
        self._right = [_MEMORY * count for count in self._right]
        for guess, token in zip(guesses, tokens, strict=False):
            self._tried[guess.strength] += 1
            if guess.token != token:
                break
            self._right[guess.strength] += 1
