"""Chooses the replica whose cache is likeliest to hold a prompt's start. It needs no tokenizer, and no Ray."""

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise, takewhile
from zlib import crc32

import msgspec

from headrace.protocols.responses import ids
from headrace.protocols.responses.routes import PATH as RESPONSES

# Later blocks are longer, so that conversations are told apart even behind a coding agent's long opening.
BLOCK_BYTES = [64] * 512 + [1024] * 512
MOST_BLOCKS = len(BLOCK_BYTES)  # of one prompt
_READ_BYTES = 2 * sum(BLOCK_BYTES)  # with room for what is taken out
REMEMBERED_BLOCKS = 1 << 16  # for each replica: at least 4 MiB of text, or about a million tokens
LEAST_MATCH = 1 / 8  # of a prompt; otherwise a greeting that all prompts share would draw them to one replica
# A replica is overloaded above this ratio to the least load, plus this slack.
LOAD_RATIO = 1.25
LOAD_SLACK = 8

# Wherever a protocol has it: at the top of the body, among its options, or in JSON inside a string.
_SALT = re.compile(rb'cache_salt\\*"\s*:\s*\\*"([^"]*)', re.IGNORECASE)
# What Anthropic's clients change from turn to turn, and the model never sees.
_UNSEEN = re.compile(rb'x-anthropic-billing-header:[^"\\]*|,"cache_control":\{[^{}]*\}')
_NULL = msgspec.Raw(b"null")
_EMPTY = (b"null", b'""', b"[]")


class _Prompt(msgspec.Struct):
    """The fields that make up a prompt in any protocol, in the order in which the model meets them.

    They stay as bytes: no limit has been checked yet, and a body's objects can take many times its size.
    """

    system: msgspec.Raw = _NULL
    instructions: msgspec.Raw = _NULL
    tools: msgspec.Raw = _NULL
    messages: msgspec.Raw = _NULL
    context: msgspec.Raw = _NULL
    prompt: msgspec.Raw = _NULL
    text_input: msgspec.Raw = _NULL
    input: msgspec.Raw = _NULL


class _Sequel(msgspec.Struct):
    previous_response_id: str | None = None


def holder_of(path: str, body: bytes) -> str | None:
    """The replica that has stored what a request refers to, which its id tells."""
    if not path.startswith(RESPONSES):
        return None
    if path != RESPONSES:
        return ids.replica_of(path.rpartition("/")[2])
    try:
        stored_id = msgspec.json.decode(body, type=_Sequel).previous_response_id
    except (ValueError, RecursionError):  # the replica will say what is wrong
        return None
    if not stored_id and b'"item_reference"' in body:
        stored_id = ids.first_id_in(body)
    return ids.replica_of(stored_id or "")


def prefix_blocks(body: bytes, tenant: str = "") -> list[int]:
    """A hash for each whole block of a request's prompt, which also stands for all before it. Token ids count too.

    Tenants and salts have no block in common, or the replica that a guess went to would tell whether it was right.
    """
    try:
        fields = msgspec.structs.astuple(msgspec.json.decode(body, type=_Prompt))
        unspaced = [msgspec.json.format(bytes(field), indent=-1) for field in fields]
    except (ValueError, RecursionError):  # the replica will say what is wrong
        return []
    text = b",".join(field for field in unspaced if field not in _EMPTY)
    text = _UNSEEN.sub(b"", text[:_READ_BYTES])
    blocks = []
    so_far = hash((tenant, *_SALT.findall(body)))
    for start, end in pairwise(accumulate(BLOCK_BYTES, initial=0)):
        if end > len(text):
            break
        so_far = hash((so_far, text[start:end]))
        blocks.append(so_far)
    return blocks


class Affinity:
    def __init__(self) -> None:
        self._sent: dict[str, OrderedDict[int, None]] = {}  # the blocks sent to each replica, oldest first
        self._turns: dict[str, list[str]] = {}  # for each tenant, the replicas in the order of their turns

    def choose(
        self, blocks: Sequence[int], loads: Mapping[str, int], avoid: Collection[str] = (), tenant: str = ""
    ) -> str:
        """`loads` has the running requests of every live replica. The choice is remembered."""
        self._sent = {replica: self._sent.get(replica) or OrderedDict() for replica in loads}
        turns = self._turns_of(tenant)
        willing = [replica for replica in turns if replica not in avoid] or turns
        if not blocks:
            return min(willing, key=loads.__getitem__)

        limit = LOAD_RATIO * min(loads[replica] for replica in willing) + LOAD_SLACK
        able = [replica for replica in willing if loads[replica] <= limit]
        matches = {replica: self._match(replica, blocks) for replica in able}
        chosen = max(able, key=lambda replica: (matches[replica], -loads[replica]))
        if matches[chosen] < LEAST_MATCH * len(blocks):  # new prefixes go round in turn, so that the caches fill evenly
            chosen = able[0]
            turns.remove(chosen)
            turns.append(chosen)
        self._remember(chosen, blocks)
        return chosen

    def _turns_of(self, tenant: str) -> list[str]:
        """Each tenant takes its own turns, since a skipped one would tell it that another had sent a new prompt."""
        known = [replica for replica in self._turns.get(tenant, ()) if replica in self._sent]
        newcomers = [replica for replica in self._sent if replica not in known]
        first = crc32(tenant.encode()) % (len(newcomers) or 1)  # so that not all tenants begin with one replica
        self._turns[tenant] = newcomers[first:] + newcomers[:first] + known
        return self._turns[tenant]

    def _match(self, replica: str, blocks: Sequence[int]) -> int:
        return len(list(takewhile(self._sent[replica].__contains__, blocks)))

    def _remember(self, replica: str, blocks: Sequence[int]) -> None:
        sent = self._sent[replica]
        for block in reversed(blocks):  # so that a prompt is forgotten from its end
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) > REMEMBERED_BLOCKS:
            sent.popitem(last=False)
