"""Text to token ids, without tokenising a shared system prompt twice."""

import threading
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from headrace.tenants import CacheScope, current_tenant
from headrace.text.marked_text import MarkedText
from headrace.text.patterns import any_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from headrace.text.quoting import QuotingEncoder

_CACHE_CHARACTERS = 2_000_000
_ENTRY_OVERHEAD = 200  # charged to each entry, so that many short ones are bounded too

_COUNTED_CHARACTERS = 8192  # at a time
_TOKENS_OF_A_CUT = 32  # more than cutting a text in two can add
_BYTES_OF_A_TOKEN = 5  # prose has fewer, so what fits is seldom counted first


class TooManyTokensError(Exception):
    """Tokenising was given up."""


class _Entry(NamedTuple):
    ids: "array[int]"
    size: int


class Encoder:
    """Gives the tokenizer's own ids, remembering those of recent segments. Threads may share it.

    A tokenizer first cuts its input at added tokens, and then treats each part alone. So a text that is cut just
    before special tokens encodes to the same ids, segment by segment. Each segment keeps its opening token, since
    some tokenizers treat the very start of their input differently.

    Timing tells a hit, so tenants and salts share no segments.
    """

    def __init__(self, tokenizer: "Tokenizer", capacity: int = _CACHE_CHARACTERS) -> None:
        self._tokenizer = tokenizer
        if hasattr(tokenizer.model, "_resize_cache"):
            tokenizer.model._resize_cache(0)  # the library's own cache of words would be shared
        self.opening, self.closing = _frame(tokenizer)

        every = tokenizer.get_added_tokens_decoder().values()
        self._normalizes_tokens = tokenizer.normalizer is not None and any(token.normalized for token in every)
        added = [token for token in every if not token.normalized]
        self._added_token = any_of(token.content for token in added)
        # No cut where a token would look across it: `lstrip` and `rstrip` take spaces, `single_word` checks letters.
        self._cut_before = {t.content for t in added if t.special and not t.lstrip and not t.content[0].isspace()}
        if any(token.single_word for token in added):
            self._cut_before.clear()

        self._cache: LRUCache[tuple[CacheScope, str, str | None], _Entry] = LRUCache(capacity, lambda entry: entry.size)
        self._largest_entry = capacity // 4
        self._lock = threading.Lock()

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        masked: str | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """A text that opens with BOS gets no second one. `masked` comes with a chat: see `MarkedText`.

        Once it is sure that there are more than `limit` tokens, it may raise TooManyTokensError.
        """
        scope = CacheScope(current_tenant.get().name, cache_salt or "")
        ids: list[int] = []
        for start, end in self._segments(masked or text):
            room = None if limit is None else limit - len(ids)
            if room is not None and room < 0:
                raise TooManyTokensError
            ids += self._remembered(scope, text[start:end], masked and masked[start:end], room)
        if not add_special_tokens:
            return ids
        opened = ids[: len(self.opening)] == self.opening
        return (ids if opened else self.opening + ids) + self.closing

    def _segments(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        for match in self._added_token.finditer(text):
            if match[0] in self._cut_before and match.start() > start:
                yield start, match.start()
                start = match.start()
        if text:
            yield start, len(text)

    def _remembered(self, scope: CacheScope, segment: str, masked: str | None, room: int | None) -> "array[int]":
        if masked == segment:
            masked = segment  # one string to hash and to keep
        key = (scope, segment, masked)
        with self._lock:
            entry = self._cache.get(key)
        if entry is None:
            if room is not None:
                self._check_count(segment, room)
            entry = _Entry(array("I", self._encode_segment(segment, masked)), len(segment) + _ENTRY_OVERHEAD)
            if entry.size <= self._largest_entry:
                with self._lock:
                    self._cache[key] = entry
        return entry.ids

    def _encode_segment(self, segment: str, masked: str | None) -> list[int]:
        if masked is None:
            return self._tokenize(segment)
        if masked != segment or (self._normalizes_tokens and self._quoting.has_disguised(segment)):
            return self._quoting.encode(MarkedText(segment, masked))
        return self._tokenize(segment)

    def _check_count(self, text: str, room: int) -> None:
        """Tokenising takes a hundred times the text's memory, so one that seems too long is counted in pieces."""
        if len(text) <= _COUNTED_CHARACTERS or len(text.encode()) <= room * _BYTES_OF_A_TOKEN:
            return
        count = 0
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            count += len(self._tokenize(text[start : start + _COUNTED_CHARACTERS])) - _TOKENS_OF_A_CUT
            if count > room:
                raise TooManyTokensError

    def _tokenize(self, text: str) -> list[int]:
        """Unlike `encode`, the batch call releases the GIL and works out no offsets."""
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    @cached_property
    def _quoting(self) -> "QuotingEncoder":
        from headrace.text.quoting import QuotingEncoder

        return QuotingEncoder(self._tokenizer)


def _frame(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after every text."""
    probe = tokenizer.encode("a")
    own = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])
