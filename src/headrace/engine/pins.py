"""The operator's prompts, which are computed once and then kept for every tenant."""

import logging
from itertools import count

from headrace.backends.interface import BackendInfo
from headrace.engine.messages import Add
from headrace.engine.prefix_cache import PINNED, PrefixCache
from headrace.errors import ConfigError
from headrace.sampling import SamplingParams

logger = logging.getLogger(__name__)


class Pins:
    """Each is computed by a request of the engine's own, which takes its turn like any tenant's."""

    def __init__(self, cache: PrefixCache, info: BackendInfo) -> None:
        self.computing: dict[int, list[int]] = {}  # the tokens of each such request, by its number
        self._cache = cache
        self._info = info
        self._numbers = count(-2, -1)  # the front's are not negative

    def check(self, tokens: list[int], longest: int) -> None:
        if not self._info.generates:
            raise ConfigError("pin_prompt needs a model that generates text")
        rows = self._info.vocabulary_size
        if rows is not None and max(tokens) >= rows:
            raise ConfigError(f"a pinned prompt holds token {max(tokens)}, which the tokenizer has and the model lacks")
        if len(tokens) >= longest:
            raise ConfigError(f"a pinned prompt of {len(tokens)} tokens leaves no room in the context or the KV cache")

    def request_for(self, tokens: list[int]) -> Add:
        number = next(self._numbers)
        self.computing[number] = tokens
        return Add(number, tokens, SamplingParams(max_tokens=1, seed=0), [], PINNED)

    def keep(self, number: int, room: int) -> None:
        """Pin what a request has just computed, unless that leaves the cache less than `room` tokens."""
        tokens = self.computing.pop(number)
        pin = self._cache.pin(tokens)
        if pin and not self._cache.has_room_for(room):
            self._cache.unpin(pin)
            logger.warning("A prompt of %d tokens is no longer pinned: the KV cache has no room for it", len(tokens))
