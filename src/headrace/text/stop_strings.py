"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence

_HIDDEN = "\ud800"  # a lone surrogate, which no decoded text holds


class StopStrings:
    """Passes text on, holding back only an ending that could begin a stop string."""

    __slots__ = ("_begun", "_held", "_held_as_shown", "_keep_match", "_stops", "matched")

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._begun = [0] * len(stops)  # how much of each one `_held` ends with; no match can start earlier
        self._held = ""
        self._held_as_shown = ""  # the same, with `_HIDDEN` for each character of a hidden token
        self.matched: str | None = None

    @property
    def held(self) -> str:
        return self._held_as_shown.replace(_HIDDEN, "")

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to show. Once `matched` is set, that was the last of it.

        Unless `may_stop`, a stop string that ends in this piece is passed over; one may still begin in it.
        """
        return self._push(piece, piece, may_stop)

    def push_hidden(self, token: str, may_stop: bool = True) -> str:
        """For a special token that is left out of the text. Only a stop string that includes its start sees it."""
        text = self._held + token
        for stop, begun in zip(self._stops, self._begun, strict=True):
            for start in range(len(self._held) - begun, len(self._held) + 1):
                if text.startswith(stop, start) or stop.startswith(text[start:]):
                    return self._push(token, _HIDDEN * len(token), may_stop)
        return ""

    def mentions(self, token: str) -> bool:
        return any(token in stop for stop in self._stops)

    def _push(self, piece: str, piece_as_shown: str, may_stop: bool) -> str:
        text = self._held + piece
        shown = self._held_as_shown + piece_as_shown
        searches = [(stop, len(self._held) - begun) for stop, begun in zip(self._stops, self._begun, strict=True)]
        matches = [(start + len(stop), start, stop) for stop, at in searches if (start := text.find(stop, at)) >= 0]
        if matches and may_stop:
            _, start, self.matched = min(matches)  # the first to end, so the cut into pieces does not matter
            self._held = self._held_as_shown = ""
            before = shown[:start].replace(_HIDDEN, "")
            return before + self.matched if self._keep_match else before
        self._begun = [len(text) - unfinished_start(text, stop, at) for stop, at in searches]
        safe = len(text) - max(self._begun)
        self._held = text[safe:]
        self._held_as_shown = shown[safe:]
        return shown[:safe].replace(_HIDDEN, "")


def unfinished_start(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of `text` that begins `stop`, and is not all of it, starts; or the text's length."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
