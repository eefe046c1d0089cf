"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, holding back only an ending that could begin a stop string."""

    __slots__ = ("_keep_match", "_stops", "held", "matched")

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self.held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now safe to show. Once `matched` is set, that was the last of it."""
        text = self.held + piece
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.matched = min(matches)  # the first to end, so the cut into pieces does not matter
            self.held = ""
            return text[: end if self._keep_match else start]
        safe = min(unfinished_start(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def unfinished_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; the text's length if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
