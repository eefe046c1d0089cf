"""What the engine asks of a source of guesses."""

from typing import NamedTuple, Protocol

from headrace.engine.generation import Generation


class Guess(NamedTuple):
    token: int
    strength: int  # how good the evidence for it is, as an index into the drafter's `chances`


class Drafter(Protocol):
    chances: tuple[float, ...]  # that a guess of each strength is right, before a stream has shown better

    def guess(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Guess]:
        """The token that follows each stream's tokens and then its draft. A stream with no guess is left out."""
