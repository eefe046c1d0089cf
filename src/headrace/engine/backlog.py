"""The prompts that have had no token yet, and how many of their tokens are left to compute."""

from array import array
from bisect import bisect_left, insort

from headrace.engine.messages import Add
from headrace.tenants import CacheScope

Key = tuple[CacheScope, bytes]  # the cache's scope, and the tokens: bytes compare far faster than lists

_TOKEN_BYTES = array("I").itemsize


def key_of(spec: Add) -> Key:
    return spec.scope, array("I", spec.prompt).tobytes()


class Backlog:
    """A prompt that waits is not in the prefix cache yet, so what waiting prompts share is found here."""

    def __init__(self) -> None:
        self.tokens = 0
        self._keys: list[Key] = []  # sorted, so that the closest to any prompt is its neighbour
        self._entries: dict[int, tuple[Key, int]] = {}

    def shared(self, key: Key) -> int:
        """The most leading tokens that a prompt has in common with one of these."""
        index = bisect_left(self._keys, key)
        neighbours = self._keys[max(index - 1, 0) : index + 1]
        return max((_common_tokens(key[1], tokens) for salt, tokens in neighbours if salt == key[0]), default=0)

    def add(self, request: int, key: Key, uncached: int) -> None:
        insort(self._keys, key)
        self._entries[request] = key, uncached
        self.tokens += uncached

    def discard(self, request: int) -> None:
        if request in self._entries:
            key, uncached = self._entries.pop(request)
            del self._keys[bisect_left(self._keys, key)]
            self.tokens -= uncached


def _common_tokens(ours: bytes, theirs: bytes) -> int:
    length = min(len(ours), len(theirs))
    differences = int.from_bytes(ours[:length], "big") ^ int.from_bytes(theirs[:length], "big")
    return (8 * length - differences.bit_length()) // (8 * _TOKEN_BYTES)
