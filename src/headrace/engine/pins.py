"""The operator's prompts, which are computed once and then kept for every tenant."""

import logging
from collections.abc import Callable, Iterable
from itertools import count

from headrace.backends.interface import BackendInfo
from headrace.engine.capacity import longest_sequence
from headrace.engine.messages import Add
from headrace.engine.prefix_cache import PINNED, PrefixCache
from headrace.errors import ConfigError
from headrace.sampling import SamplingParams

logger = logging.getLogger(__name__)


class Pins:
    """Each is computed by a request of the engine's own, which takes its turn like any tenant's."""

    def __init__(self, cache: PrefixCache, info: BackendInfo) -> None:
        self.computing: dict[int, list[int]] = {}  # the tokens of each such request, by its number
        self.room = 0  # the length of a sequence that the pins must leave room for
        self._cache = cache
        self._info = info
        self._numbers = count(-2, -1)  # the front's are not negative

    def begin_with(self, prompts: Iterable[list[int]], compute: Callable[[Add], None]) -> None:
        """Before any other request. One that does not fit is a ConfigError."""
        if not self._info.generates:  # the flag reaches every model of a server
            return
        for tokens in prompts:
            self._check(tokens, longest_sequence(self._info, self._cache, None))
            compute(self._request_for(tokens))
            # Its own pages are no longer room for a sequence.
            self._check(tokens, longest_sequence(self._info, self._cache, None))

    def abandon(self) -> list[int]:
        """Give up those that are being computed. Returns the numbers of their requests."""
        numbers = list(self.computing)
        self.computing.clear()
        return numbers

    def change_to(self, prompts: list[list[int]]) -> list[Add]:
        """Unpin all others. Returns the requests that compute the new ones."""
        if not self._info.generates:
            return []
        for pin in list(self._cache.pins):
            if pin.tokens not in prompts:
                self._cache.unpin(pin)
        kept = [pin.tokens for pin in self._cache.pins]
        requests = []
        for tokens in prompts:
            if tokens in kept:
                continue
            try:
                self._check(tokens, self.room)
            except ConfigError as error:
                logger.warning("A prompt is no longer pinned: %s", error)
            else:
                requests.append(self._request_for(tokens))
        return requests

    def keep(self, number: int) -> None:
        """Pin what a request has just computed, unless that leaves too little room."""
        tokens = self.computing.pop(number)
        pin = self._cache.pin(tokens)
        if pin is None:
            logger.warning("A prompt of %d tokens is not pinned: it could not be computed", len(tokens))
        elif not self._cache.has_room_for(self.room):
            self._cache.unpin(pin)
            logger.warning("A prompt of %d tokens is no longer pinned: the KV cache has no room for it", len(tokens))

    def _check(self, tokens: list[int], longest: int) -> None:
        rows = self._info.vocabulary_size
        if rows is not None and max(tokens) >= rows:
            raise ConfigError(f"a pinned prompt holds token {max(tokens)}, which the tokenizer has and the model lacks")
        if len(tokens) >= longest:
            raise ConfigError(f"a pinned prompt of {len(tokens)} tokens leaves no room in the context or the KV cache")

    def _request_for(self, tokens: list[int]) -> Add:
        number = next(self._numbers)
        self.computing[number] = tokens
        return Add(number, tokens, SamplingParams(max_tokens=1, seed=0), [], PINNED)
