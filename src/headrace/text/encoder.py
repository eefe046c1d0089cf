"""Text to token ids, without tokenising a shared system prompt twice."""

import itertools
import re
import threading
from array import array
from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CACHE_CHARACTERS = 2_000_000
_ENTRY_OVERHEAD = 200  # charged to each entry, so that many short ones are bounded too
_CACHED_WORDS = 1000  # in the library; its default of 10,000 comes to 40 MB if the words are long


class Encoder:
    """Gives the tokenizer's own ids, remembering those of recent segments. Threads may share it.

    A tokenizer first cuts its input at added tokens, and then treats each part alone. So a text that is cut just
    before special tokens encodes to the same ids, segment by segment. Each segment keeps its opening token, since
    some tokenizers treat the very start of their input differently.
    """

    def __init__(self, tokenizer: "Tokenizer", capacity: int = _CACHE_CHARACTERS) -> None:
        self._tokenizer = tokenizer
        if resize := getattr(tokenizer.model, "_resize_cache", None):
            resize(_CACHED_WORDS)
        self._opening, self._closing = _frame(tokenizer)

        added = [token for token in tokenizer.get_added_tokens_decoder().values() if not token.normalized]
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, longest_first)))
        # No cut where a token would look across it: `lstrip` and `rstrip` take spaces, `single_word` checks letters.
        self._cut_before = {t.content for t in added if t.special and not t.lstrip and not t.content[0].isspace()}
        if any(token.single_word for token in added):
            self._cut_before.clear()

        self._cache: OrderedDict[tuple[str | None, str], array[int]] = OrderedDict()
        self._room = capacity
        self._largest = capacity // 4
        self._lock = threading.Lock()

    def encode(self, text: str, add_special_tokens: bool = True, cache_salt: str | None = None) -> list[int]:
        """A text that opens with BOS gets no second one. Salts share nothing, so timing tells nothing of another."""
        ids: list[int] = []
        for segment in self._segments(text):
            ids += self._encode_segment(segment, cache_salt)
        if not add_special_tokens:
            return ids
        opened = ids[: len(self._opening)] == self._opening
        return (ids if opened else self._opening + ids) + self._closing

    def _segments(self, text: str) -> list[str]:
        matches = self._added_token.finditer(text) if self._cut_before else ()
        cuts = [0, *(match.start() for match in matches if match[0] in self._cut_before), len(text)]
        return [text[start:end] for start, end in itertools.pairwise(cuts) if start < end]

    def _encode_segment(self, segment: str, salt: str | None) -> "array[int]":
        key = (salt, segment)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        # Unlike `encode`, the batch call releases the GIL and works out no offsets.
        ids = array("I", self._tokenizer.encode_batch_fast([segment], add_special_tokens=False)[0].ids)
        with self._lock:
            if len(segment) <= self._largest and key not in self._cache:
                self._cache[key] = ids
                self._room -= len(segment) + _ENTRY_OVERHEAD
                while self._room < 0:
                    (_, oldest), _ = self._cache.popitem(last=False)
                    self._room += len(oldest) + _ENTRY_OVERHEAD
        return ids


def _frame(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after every text."""
    probe = tokenizer.encode("a")
    own = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])
