"""The tokens that go around a text to be pooled, or around a pair of texts."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from headrace.text.marked_text import MarkedText, mask
from headrace.text.patterns import any_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")


class Frame(NamedTuple):
    opening: list[int]
    middle: list[int]  # between the texts of a pair
    closing: list[int]
    second_segment: int | None = None  # how many of the middle's tokens are still in segment 0, if there are two

    @property
    def length(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


NO_FRAME = Frame([], [], [])


def pair_frame(tokenizer: "Tokenizer") -> Frame:
    """As the tokenizer itself frames a pair."""
    probe = tokenizer.encode("a", "b")
    owners = probe.sequence_ids
    first = [position for position, owner in enumerate(owners) if owner == 0]
    second = [position for position, owner in enumerate(owners) if owner == 1]
    middle = slice(first[-1] + 1, second[0])
    second_segment = probe.type_ids[middle].count(0) if probe.type_ids[second[0]] else None
    return Frame(probe.ids[: first[0]], probe.ids[middle], probe.ids[second[-1] + 1 :], second_segment)


class PairTemplate:
    """A prompt that asks about a query and a document. Their own markers stay text, and so cannot answer for it.

    Its frame is what lies outside the markers nearest to the texts, and survives any cut.
    """

    def __init__(self, template: str, tokenizer: "Tokenizer", encode: Callable[[str], list[int]]) -> None:
        self._marker = any_of(token.content for token in tokenizer.get_added_tokens_decoder().values())
        places = list(_PLACEHOLDER.finditer(template))
        markers = list(self._marker.finditer(template))
        start = max((marker.end() for marker in markers if marker.end() <= places[0].start()), default=0)
        end = min((marker.start() for marker in markers if marker.start() >= places[-1].end()), default=len(template))
        self._body = template[start:end]
        self.frame = Frame(encode(template[:start]), [], encode(template[end:]))

    def fill(self, **texts: str) -> MarkedText:
        text = _PLACEHOLDER.sub(lambda place: texts[place[1]], self._body)
        masked = _PLACEHOLDER.sub(lambda place: self._masked(texts[place[1]]), self._body)
        return MarkedText(text, masked)

    def _masked(self, text: str) -> str:
        return self._marker.sub(lambda marker: mask(len(marker[0])), text)
