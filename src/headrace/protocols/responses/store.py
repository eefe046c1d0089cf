"""Finished responses, in memory."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from headrace.errors import NotStoredError
from headrace.limits import MAX_STORED_BYTES
from headrace.protocols.responses.ids import place_of
from headrace.tenants import current_tenant

_OVERHEAD_BYTES = 512  # of an entry's objects
_ITEM_OVERHEAD_BYTES = 64


class Stored(NamedTuple):
    """All is JSON, so its size is known. Each has its whole history, and so outlives those that it followed."""

    response: bytes
    history: bytes  # the chat messages that it answered, without the instructions
    output: list[bytes]  # a chat message for each item

    def size(self) -> int:
        items = sum(len(item) + _ITEM_OVERHEAD_BYTES for item in self.output)
        return _OVERHEAD_BYTES + len(self.response) + len(self.history) + items


class Store:
    """Each tenant has room of its own, in which its least recently used responses give way."""

    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, LRUCache[str, Stored]] = defaultdict(
            lambda: LRUCache(MAX_STORED_BYTES, Stored.size)
        )

    def put(self, response_id: str, stored: Stored) -> None:
        with suppress(ValueError):  # larger than the whole room, so it gives way at once
            self._own()[response_id] = stored

    def get(self, response_id: str, param: str | None = None) -> Stored:
        stored = self._own().get(response_id)
        if stored is None:
            raise _not_stored("response", response_id, param)
        return stored

    def get_item(self, item_id: str) -> bytes:
        response_id, position = place_of(item_id) or ("", 0)
        stored = self._own().get(response_id)
        if stored is None or position >= len(stored.output):
            raise _not_stored("item", item_id, "input")
        return stored.output[position]

    def delete(self, response_id: str) -> None:
        if self._own().pop(response_id, None) is None:
            raise _not_stored("response", response_id, None)

    def _own(self) -> LRUCache[str, Stored]:
        return self._by_tenant[current_tenant.get().name]


def _not_stored(kind: str, name: str, param: str | None) -> NotStoredError:
    causes = "it was never stored, was deleted, gave way to newer ones, or was lost in a restart"
    return NotStoredError(f"the {kind} {name[:100]!r} was not found: {causes}", param)
