"""What each tenant has in the engine: its requests, and what is left to compute before their first tokens."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedDict, SortedList

from headrace.engine.request import Request
from headrace.tenants import CacheScope, Terms

Key = tuple[CacheScope, bytes]  # bytes compare far faster than lists of tokens

_TOKEN_BYTES = array("I").itemsize
_PAST_ALL_TOKENS = b"\xff" * (_TOKEN_BYTES + 1)
_MAX_FORKS = 16  # of one prompt, the last first


@dataclass(slots=True)
class Load:
    """The measures that the queue is bounded in."""

    requests: int = 0
    tokens: int = 0  # uncached, in prompts that have had no token yet
    work: int = 0  # of computing those, in the pacer's unit


@dataclass(slots=True, eq=False)
class Unanswered:
    """A request that has had no token yet."""

    request: Request
    key: Key
    load: Load
    is_refusable: bool
    is_waiting: bool = True  # the engine has not begun on it


@dataclass(slots=True, eq=False)
class Holding:
    terms: Terms = field(default_factory=Terms)  # from its latest request
    waiting: int = 0  # requests
    load: Load = field(default_factory=Load)
    unanswered: "SortedDict[tuple[int, int], Unanswered]" = field(default_factory=SortedDict)  # by `Request.order`

    @property
    def excess(self) -> int:
        """How many more requests wait than may."""
        if self.terms.max_waiting is None:
            return 0
        return max(0, self.waiting - self.terms.max_waiting)

    def last_first(self) -> Iterator[Unanswered]:
        return (self.unanswered[order] for order in reversed(self.unanswered))


def key_of(request: Request) -> Key:
    return request.spec.scope, array("I", request.prompt).tobytes()


class Backlog:
    def __init__(self) -> None:
        self.holdings: dict[str, Holding] = {}  # of the tenants that have a request in the engine
        self.load = Load()  # of them all
        self._keys: SortedList[Key] = SortedList()  # the closest to any prompt is its neighbour

    def shared(self, key: Key) -> int:
        """The most leading tokens that a prompt has in common with one that waits, and so is not yet in the cache."""
        scope, tokens = key
        index = self._keys.bisect_left(key)
        neighbours = self._keys[max(index - 1, 0) : index + 1]
        lengths = [_common_tokens(tokens, theirs) for their_scope, theirs in neighbours if their_scope == scope]
        return max(lengths, default=0)

    def forks(self, request: Request) -> Counter[int]:
        """Where the prompts of others part from this request's, and how many part at each place."""
        forks: Counter[int] = Counter()
        entry = self.find(request)
        if entry is None:
            return forks
        scope, tokens = entry.key
        keys = self._keys
        low = keys.bisect_left(entry.key)  # from here to `high` are the prompts that have been counted
        high = keys.bisect_right(entry.key)
        forks[len(tokens) // _TOKEN_BYTES - 1] += high - low - 1  # a prompt's last token is always computed
        for _ in range(_MAX_FORKS):
            neighbours = [keys[index] for index in (low - 1, high) if 0 <= index < len(keys)]
            lengths = [_common_tokens(tokens, theirs) for their_scope, theirs in neighbours if their_scope == scope]
            length = max(lengths, default=0)
            if not length:
                break
            prefix = tokens[: length * _TOKEN_BYTES]
            wider_low = keys.bisect_left((scope, prefix))
            wider_high = keys.bisect_left((scope, prefix + _PAST_ALL_TOKENS))
            ending_here = min(keys.bisect_right((scope, prefix)), low) - wider_low
            forks[length - 1] += ending_here
            forks[length] += (low - wider_low) + (wider_high - high) - ending_here
            low = wider_low
            high = wider_high
        return forks

    def add(self, entry: Unanswered) -> None:
        request = entry.request
        if request.tenant not in self.holdings:
            self.holdings[request.tenant] = Holding()
        holding = self.holdings[request.tenant]
        holding.unanswered[request.order] = entry
        holding.terms = request.spec.terms
        holding.waiting += 1
        for load in (holding.load, self.load):
            load.requests += 1
            load.tokens += entry.load.tokens
            load.work += entry.load.work
        self._keys.add(entry.key)

    def find(self, request: Request) -> Unanswered | None:
        return self.holdings[request.tenant].unanswered.get(request.order)

    def reduce(self, entry: Unanswered, tokens: int, work: int) -> None:
        """Count part of a prompt as computed."""
        holding = self.holdings[entry.request.tenant]
        if entry.is_waiting:
            entry.is_waiting = False
            holding.waiting -= 1
        tokens = min(tokens, entry.load.tokens)
        work = min(work, entry.load.work)
        for load in (entry.load, holding.load, self.load):
            load.tokens -= tokens
            load.work -= work

    def mark_answered(self, entry: Unanswered) -> None:
        self.reduce(entry, entry.load.tokens, entry.load.work)
        del self.holdings[entry.request.tenant].unanswered[entry.request.order]
        self._keys.remove(entry.key)

    def mark_ended(self, request: Request) -> None:
        """For a request that is no longer unanswered."""
        self.load.requests -= 1
        load = self.holdings[request.tenant].load
        load.requests -= 1
        if not load.requests:
            del self.holdings[request.tenant]


def _common_tokens(ours: bytes, theirs: bytes) -> int:
    length = min(len(ours), len(theirs))
    differences = int.from_bytes(ours[:length], "big") ^ int.from_bytes(theirs[:length], "big")
    return (8 * length - differences.bit_length()) // (8 * _TOKEN_BYTES)
