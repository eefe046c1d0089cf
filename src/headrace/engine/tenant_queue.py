"""One tenant's sequences, and the order in which its prompts get their turns."""

import math
from collections import OrderedDict
from heapq import merge
from itertools import islice

from sortedcontainers import SortedDict

from headrace.engine.sequence import Order, Sequence
from headrace.tenants import Terms

WORK_CLASS = 64  # sequences whose uncached tokens differ by less than about this keep their order of arrival
LOOKAHEAD = 128  # of the best waiting sequences, how many a step considers
RECHECKS = 64  # waiting sequences that a step looks up again, since the cache changes under them
MAX_OVERTAKES = 3  # steps for which the oldest prompt can be passed over, so that nothing starves

Rank = tuple[int, int, Order]  # (priority, class of work, order)


class TenantQueue:
    """Prompts go by priority and then by least uncached work. With `in_order`, the work does not count."""

    def __init__(self, in_order: bool) -> None:
        self.running: OrderedDict[Sequence, None] = OrderedDict()
        self.terms = Terms()
        self.served = -math.inf  # the tokens that were computed for it, over its share
        self.overtakes = 0  # steps since its oldest prompt had a turn, in which others had one
        self.protected: Sequence | None = None  # was passed over for too long, so priority no longer preempts it
        self._in_order = in_order
        self._ranks: dict[Sequence, Rank] = {}  # of those that wait; they hold no pages
        self._by_rank: SortedDict[Rank, Sequence] = SortedDict()
        self._by_age: SortedDict[tuple[int, int], Sequence] = SortedDict()
        self._improvable: OrderedDict[Sequence, None] = OrderedDict()  # the one checked longest ago is first

    @property
    def is_idle(self) -> bool:
        return not self.running and not self._ranks

    @property
    def has_prompts(self) -> bool:
        return bool(self._ranks) or any(sequence.uncomputed > 1 for sequence in self.running)

    @property
    def is_capped(self) -> bool:
        """Whether it runs as many sequences as it may."""
        return self.terms.max_running is not None and len(self.running) >= self.terms.max_running

    @property
    def held_pages(self) -> int:
        return sum(len(sequence.table.nodes) for sequence in self.running)

    def per_share(self, amount: float) -> float:
        """Tenants are compared by this."""
        return amount / self.terms.share

    def enqueue(self, sequence: Sequence) -> None:
        rank = self._rank(sequence)
        self._ranks[sequence] = rank
        self._by_rank[rank] = sequence
        self._by_age[_age(sequence)] = sequence
        _, work_class, _ = rank
        if work_class:
            self._improvable[sequence] = None

    def dequeue(self, sequence: Sequence) -> None:
        del self._by_rank[self._ranks.pop(sequence)]
        del self._by_age[_age(sequence)]
        self._improvable.pop(sequence, None)

    def rerank(self, sequence: Sequence) -> bool:
        """Move a waiting sequence to the place that its latest look-up gives it. True if that is further back."""
        before = self._ranks[sequence]
        after = self._rank(sequence)
        if after != before:
            self.dequeue(sequence)
            self.enqueue(sequence)
        return after > before

    def due_for_recheck(self) -> list[Sequence]:
        due = list(islice(self._improvable, RECHECKS))
        for sequence in due:
            self._improvable.move_to_end(sequence)
        return due

    def streams(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.uncomputed == 1]

    def best_prompts(self) -> list[Sequence]:
        started = sorted(self._started_prompts(), key=self._rank)
        waiting = [self._by_rank[rank] for rank in islice(self._by_rank, LOOKAHEAD)]
        if not started:
            return waiting
        return list(merge(started, waiting, key=self._rank))

    def oldest_prompt(self) -> Sequence:
        prompts = self._started_prompts()
        if self._by_age:
            _, oldest_waiting = self._by_age.peekitem(0)
            prompts.append(oldest_waiting)
        return min(prompts, key=_age)

    def _started_prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.uncomputed > 1]

    def _rank(self, sequence: Sequence) -> Rank:
        if self._in_order:
            uncached = 0
        elif sequence in self.running:
            uncached = sequence.uncomputed + sequence.tokens_behind
        else:
            uncached = len(sequence.tokens) - sequence.match.length + sequence.tokens_behind
        return sequence.order.priority, uncached // WORK_CLASS, sequence.order


def _age(sequence: Sequence) -> tuple[int, int]:
    return sequence.order.arrival, sequence.order.choice
