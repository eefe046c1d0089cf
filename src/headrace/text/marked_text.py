"""A chat's prompt, in which only some of the markers count."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Lone surrogates, which no valid text holds.
_MASK_START = "\ud800"
_MASK_REST = "\ud801"
_MASK = re.compile(f"{_MASK_START}{_MASK_REST}*|{_MASK_REST}+")


class MarkedText(NamedTuple):
    text: str
    masked: str  # of the same length, with a mask over each marker that is only quoted, as by a user

    @classmethod
    def trusted(cls, text: str) -> "MarkedText":
        return cls(text, text)

    def cut(self, start: int, end: int | None = None) -> "MarkedText":
        return MarkedText(self.text[start:end], self.masked[start:end])

    def followed_by(self, other: "MarkedText") -> "MarkedText":
        return MarkedText(self.text + other.text, self.masked + other.masked)

    def quoted_markers(self) -> Iterator[tuple[int, int]]:
        """The start and end of each."""
        return (match.span() for match in _MASK.finditer(self.masked))


def mask(length: int) -> str:
    return _MASK_START + _MASK_REST * (length - 1)
