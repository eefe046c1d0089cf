"""One stream's draft for one step, while it grows a token at a time."""

from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.engine.drafts.acceptance import Acceptance
from headrace.engine.drafts.drafter import Guess


class _Offer(NamedTuple):
    place: int  # in the draft
    guess: Guess
    acceptance: Acceptance


@dataclass(slots=True)
class Draft:
    start: int  # the position of its first token
    room: int
    tokens: list[int] = field(default_factory=list)
    next_token: int | None = None  # the best that has been offered for the next place
    _next_chance: float = 0.0  # that it is right, if the tokens before it are
    _reached: float = 1.0  # the chance that those are
    _offers: list[_Offer] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.room

    @property
    def worth_of_next(self) -> float:
        """In tokens."""
        return self._reached * self._next_chance

    def worth_of_asking(self, acceptance: Acceptance, row_cost: float) -> float:
        """In tokens. A further guess is of use only if it pays for its row, and beats the best so far."""
        return self._reached * acceptance.expected_lead(max(row_cost / self._reached, self._next_chance))

    def offer(self, guess: Guess, acceptance: Acceptance) -> None:
        self._offers.append(_Offer(len(self.tokens), guess, acceptance))
        chance = acceptance.chance(guess.strength)
        if chance > self._next_chance:
            self.next_token = guess.token
            self._next_chance = chance

    def take_next(self) -> None:
        assert self.next_token is not None
        self.tokens.append(self.next_token)
        self._reached = self.worth_of_next
        self.next_token = None
        self._next_chance = 0.0

    def teach(self, acceptance: Acceptance, written: list[int]) -> None:
        """Guesses that were left out teach as much as the others, but those behind a wrong token teach nothing."""
        acceptance.record_step(
            (guess.strength, guess.token == written[place])
            for place, guess, owner in self._offers
            if owner is acceptance and place < len(written) and written[:place] == self.tokens[:place]
        )
