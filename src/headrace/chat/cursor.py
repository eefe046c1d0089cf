"""A place in a reply that is still growing. A method that needs more text waits for it, as a generator."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from headrace.reply_syntax import spellings
from headrace.text.stop_strings import unfinished_start

T = TypeVar("T")
Waits = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Cursor:
    """How the text is cut into pieces changes no method's result."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # the text before this has been dealt with
        self.ended = False

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the reply's end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, part: str) -> Waits[bool]:
        """Step over a part of a syntax, if it comes next in any of its spellings."""
        return (yield from self.take_any(spellings(part))) is not None

    def take_any(self, candidates: Collection[str]) -> Waits[str | None]:
        """Step over the longest candidate that comes next."""
        longest = max(map(len, candidates), default=0)
        while True:
            ahead = self.text[self.at : self.at + longest]
            candidates = [each for each in candidates if each.startswith(ahead) or ahead.startswith(each)]
            if self.ended or all(len(each) <= len(ahead) for each in candidates):
                break
            yield
        found = max((each for each in candidates if ahead.startswith(each)), key=len, default=None)
        self.at += len(found or "")
        return found

    def skip_space(self) -> Waits[None]:
        while True:
            space = _SPACE.match(self.text, self.at)
            assert space
            self.at = space.end()
            if self.at < len(self.text) or self.ended:
                return
            yield

    def read_run(self, run: re.Pattern[str]) -> Waits[str]:
        """`run` is a class of characters with a star."""
        start = self.at
        while True:
            match = run.match(self.text, self.at)
            assert match
            self.at = match.end()
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def pass_until(self, markers: Collection[str], emit: Emit, trim: bool = False) -> Waits[str | None]:
        """Pass text on, and stop before the first marker, which is the result. None if the reply ends first.

        With `trim`, the space before that marker is left out.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        initials = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        searched = self.at  # no marker begins before this, and from `at` to here there is only space
        while True:
            text = self.text
            end = len(text)
            found = None
            if initials.search(text, searched):  # most tokens have none, and then cost little
                if not self.ended:
                    end = min(unfinished_start(text, marker, searched) for marker in markers)
                match = pattern.search(text, searched)
                if match and match.start() <= end:
                    found = match[0]
                    end = match.start()
            shown = end
            if trim and (found or not self.ended):
                words = text[searched:end].rstrip()
                shown = searched + len(words) if words else self.at
            if shown > self.at:
                emit(text[self.at : shown])
                self.at = shown
            if found or self.ended:
                self.at = end
                return found
            searched = end
            yield

    def read_until(self, markers: Collection[str]) -> Waits[tuple[str, str | None]]:
        """The text before the first marker, and that marker, which is stepped over."""
        pieces: list[str] = []
        found = yield from self.pass_until(markers, pieces.append)
        if found:
            found = yield from self.take_any(markers)
        return "".join(pieces), found
