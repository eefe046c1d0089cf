"""How much memory the requests of gRPC streams may hold. A client that never reads holds its share for good."""

import asyncio
from dataclasses import dataclass
from typing import Any

from headrace.errors import OverloadedError
from headrace.limits import MAX_STREAM_BYTES, MAX_STREAM_REQUESTS, MAX_TENANT_STREAM_BYTES
from headrace.protocols.triton.request import InferRequest

OWN_BYTES = 1 << 20  # what a stream may hold whatever the others do, as a socket may in its buffers

_COPIES = 3  # of a text that goes out again: ours, its encoding, and gRPC's
_CHOICE_BYTES = 1024
_TOKEN_BYTES = 16
_LOGPROB_BYTES = 256
_VECTOR_BYTES = 4096 * 22  # as JSON


def message_bytes(message: Any) -> int:
    return _COPIES * int(message.ByteSize())


def answer_bytes(request: InferRequest, max_model_len: int) -> int:
    """If it runs to its limit, and none of it is read."""
    if request.embedding:
        return _VECTOR_BYTES
    params = request.params
    token_bytes = _TOKEN_BYTES
    if params.logprobs is not None or params.logprob_token_ids:
        alternatives = max(params.logprobs or 0, len(params.logprob_token_ids or ()))
        token_bytes += _LOGPROB_BYTES * (alternatives + 1)
    tokens = min(params.max_tokens or max_model_len, max_model_len)
    echo = _COPIES * len(request.prompt) if request.echo else 0
    return params.n * (_CHOICE_BYTES + echo + tokens * token_bytes)


@dataclass
class SharedRoom:
    """What all the streams of one tenant hold, beyond what is each one's own."""

    held: int = 0


class StreamRoom:
    def __init__(self, shared: SharedRoom) -> None:
        self._shared = shared
        self._held = 0
        self._requests = 0
        self._freed = asyncio.Event()

    def check(self, size: int) -> None:
        """Raise OverloadedError if the tenant's other streams leave no room for this much more."""
        held_by_others = self._shared.held - _beyond_own(self._held)
        needed = _beyond_own(self._held + size)
        if needed and held_by_others and held_by_others + needed > MAX_TENANT_STREAM_BYTES:
            limit = MAX_TENANT_STREAM_BYTES >> 20
            raise OverloadedError(f"the server is overloaded: gRPC streams hold {limit} MiB of requests and responses")

    def take(self, size: int) -> None:
        self._requests += 1
        self._hold(self._held + size)

    def give_back(self, size: int) -> None:
        self._requests -= 1
        self._hold(self._held - size)
        self._freed.set()

    async def wait_for_room(self) -> None:
        while self._requests >= MAX_STREAM_REQUESTS or self._held >= MAX_STREAM_BYTES:
            self._freed.clear()
            await self._freed.wait()

    def _hold(self, size: int) -> None:
        self._shared.held += _beyond_own(size) - _beyond_own(self._held)
        self._held = size


def _beyond_own(held: int) -> int:
    return max(held - OWN_BYTES, 0)
