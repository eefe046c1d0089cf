"""Chooses the replica whose cache is likeliest to hold a prompt's start. It needs no tokenizer, and no Ray."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Any

import msgspec

BLOCK_BYTES = 64
MOST_BLOCKS = 1024  # of one prompt
REMEMBERED_BLOCKS = 1 << 16  # for each replica: 4 MiB of text, or about a million tokens
LEAST_MATCH = 1 / 8  # of a prompt; otherwise a greeting that all prompts share would draw them to one replica
LOAD_RATIO, LOAD_SLACK = 1.25, 8  # a replica is overloaded above ratio * the least load + slack


class _Prompt(msgspec.Struct):
    """The fields that make up a prompt in any protocol, in the order in which the model meets them."""

    cache_salt: Any = None
    system: Any = None
    tools: Any = None
    messages: Any = None
    context: Any = None
    prompt: Any = None
    text_input: Any = None
    input: Any = None


def prefix_blocks(body: bytes) -> list[int]:
    """A hash for each whole block of a request's prompt, which also stands for all before it. Token ids count too."""
    try:
        fields = msgspec.structs.astuple(msgspec.json.decode(body, type=_Prompt))
        text = msgspec.json.encode([field for field in fields if field])  # the same, however a client spaces it
    except (ValueError, RecursionError):  # the replica will say what is wrong
        return []
    starts = range(0, min(len(text) // BLOCK_BYTES, MOST_BLOCKS) * BLOCK_BYTES, BLOCK_BYTES)
    hashes = (hash(text[start : start + BLOCK_BYTES]) for start in starts)
    return list(accumulate(hashes, lambda before, block: hash((before, block))))


class Affinity:
    def __init__(self) -> None:
        # The blocks sent to each replica, oldest first. The replicas stand in the order of their turns.
        self._sent: dict[str, OrderedDict[int, None]] = {}

    def choose(self, blocks: Sequence[int], loads: Mapping[str, int], avoid: Collection[str] = ()) -> str:
        """`loads` has the running requests of every live replica. The choice is remembered."""
        newcomers = {replica: OrderedDict[int, None]() for replica in loads if replica not in self._sent}
        self._sent = newcomers | {replica: sent for replica, sent in self._sent.items() if replica in loads}
        loads = {replica: load for replica, load in loads.items() if replica not in avoid} or loads
        if not blocks:
            return min(loads, key=loads.__getitem__)
        limit = LOAD_RATIO * min(loads.values()) + LOAD_SLACK
        able = [replica for replica in self._sent if replica in loads and loads[replica] <= limit]
        matches = {replica: self._match(replica, blocks) for replica in able}
        chosen = max(matches, key=lambda replica: (matches[replica], -loads[replica]))
        if matches[chosen] < LEAST_MATCH * len(blocks):  # new prefixes go round in turn, so that the caches fill evenly
            chosen = able[0]
            self._sent[chosen] = self._sent.pop(chosen)
        self._remember(chosen, blocks)
        return chosen

    def _match(self, replica: str, blocks: Sequence[int]) -> int:
        return len(list(takewhile(self._sent[replica].__contains__, blocks)))

    def _remember(self, replica: str, blocks: Sequence[int]) -> None:
        sent = self._sent[replica]
        for block in reversed(blocks):  # so that a prompt is forgotten from its end
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) > REMEMBERED_BLOCKS:
            sent.popitem(last=False)
