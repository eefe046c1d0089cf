"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, holding back only an ending that could begin a stop string."""

    __slots__ = ("_begun", "_keep_match", "_stops", "held", "matched")

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._begun = [0] * len(stops)  # how much of each one `held` ends with; no match can start earlier
        self.held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now safe to show. Once `matched` is set, that was the last of it."""
        text = self.held + piece
        searches = [(stop, len(self.held) - begun) for stop, begun in zip(self._stops, self._begun, strict=True)]
        matches = [(start + len(stop), start, stop) for stop, at in searches if (start := text.find(stop, at)) >= 0]
        if matches:
            end, start, self.matched = min(matches)  # the first to end, so the cut into pieces does not matter
            self.held = ""
            return text[: end if self._keep_match else start]
        self._begun = [len(text) - unfinished_start(text, stop, at) for stop, at in searches]
        safe = len(text) - max(self._begun)
        self.held = text[safe:]
        return text[:safe]


def unfinished_start(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of `text` that begins `stop` starts; the text's length if there is none."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
