"""Guesses that a stream goes on as it did the last time that its own text ended the same way."""

import sys
from weakref import WeakKeyDictionary

from headrace.engine.drafts.drafter import Guess
from headrace.engine.generation import Generation


class Lookup:
    """It reads no other request's text, since the speed of an answer would give that away."""

    chances: tuple[float, ...] = (0.12, 0.3, 0.55, 0.75, 0.8, 0.85, 0.9, 0.95)  # after a match of 1 token, 2, and on

    def __init__(self, shortest: int | None = None, longest: int | None = None) -> None:
        self._shortest = shortest or 1
        self._longest = max(longest or len(self.chances), self._shortest)
        self._texts: WeakKeyDictionary[Generation, str] = WeakKeyDictionary()

    def guess(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Guess]:
        guesses = {stream: self._continuation(self._text(stream) + _spell(draft)) for stream, draft in drafts.items()}
        return {stream: guess for stream, guess in guesses.items() if guess}

    def _text(self, stream: Generation) -> str:
        known = self._texts.get(stream, "")
        text = self._texts[stream] = known + _spell(stream.tokens[len(known) :])
        return text

    def _continuation(self, text: str) -> Guess | None:
        guess = None
        end = len(text) - 1  # a longer match ends no later than a shorter one
        for length in range(self._shortest, self._longest + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            guess = Guess(ord(text[end]), min(length, len(self.chances)) - 1)
        return guess


def _spell(tokens: list[int]) -> str:
    """A character for each token, because strings are searched at the speed of memory and need no index."""
    return "".join([chr(min(token, sys.maxunicode)) for token in tokens])
