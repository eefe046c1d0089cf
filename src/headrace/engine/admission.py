"""Which requests are refused. Only the engine can say, since only it knows what is cached and how fast it runs.

The queue is bounded in requests, in uncached tokens and, with `max_ttft`, in the work that fits the target. One rule
holds for all three: when an arrival passes a bound, the tenant that holds most for its share gives up its last request
by priority and arrival, which may be the newcomer. A tenant gives up its last in the same way when more of its own wait
than it is allowed. With `max_ttft`, a request is also refused once it can no longer be in time.
A request that has had a token is never refused.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from sortedcontainers import SortedDict

from headrace.config import EngineConfig
from headrace.engine.backlog import Backlog, Holding, Load, Unanswered, key_of
from headrace.engine.batch import Batch
from headrace.engine.messages import Refused
from headrace.engine.pacer import Pacer
from headrace.engine.request import Request
from headrace.engine.speedometer import Speedometer

_QUEUED_SHARE = 0.75  # of max_ttft, that the queue may hold; the rest is for the steps at either end of a wait
_USABLE_SHARE = 0.97  # of max_ttft; the rest is for delivering the token
_FULL_SHARE = 0.75  # of a bound: from here on a refusal says more about the queue than about the request
_CLOSED_SHARE = 0.2  # of the time that a tenant's queue will last, so that refusing all for so long idles nothing
_MAX_CLOSED_SECONDS = 0.3
_MAX_RETRY_SECONDS = 60


class Bound(NamedTuple):
    setting: str
    limit: float
    measure: Callable[[Load], int]
    cause: str  # it gives away nothing about other tenants


class Admission:
    def __init__(self, config: EngineConfig, pacer: Pacer, speed: Speedometer) -> None:
        self.backlog = Backlog()
        self._config = config
        self._pacer = pacer
        self._speed = speed
        self._fixed_bounds = list(_fixed_bounds(config))
        self._with_deadline: SortedDict[tuple[float, int], Unanswered] = SortedDict()  # the earliest first
        self._crowded: set[str] = set()  # tenants with new requests, of which more wait than may

    def judge(self, request: Request, now: float) -> list[Refused]:
        """Count in a request, and say who has to go for it. An idle engine takes anything."""
        newcomer = self._estimate(request, is_refusable=request.spec.refusable and bool(self.backlog.holdings))
        self.backlog.add(newcomer)
        if not newcomer.is_refusable:
            return []
        if self._holding(newcomer).excess:
            self._crowded.add(request.tenant)
        target = self._config.max_ttft
        if target:
            if self._is_late(newcomer, now, target):
                return [self._refusal(newcomer, self._time_bound(target))]
            self._with_deadline[_deadline_key(request)] = newcomer
        refusals: dict[Unanswered, Refused] = {}
        for bound in self._bounds():
            for victim in self._victims(bound, newcomer):
                if victim is newcomer:  # then nobody else need go
                    closed_seconds = self._closed_seconds(newcomer) if self._is_full_without(newcomer, bound) else 0.0
                    return [self._refusal(newcomer, bound, closed_seconds)]
                refusals[victim] = self._refusal(victim, bound)
        return list(refusals.values())

    def overdue(self, now: float) -> list[Refused]:
        """Refusals for the requests whose first token would be late, even if they had the next step to themselves."""
        target = self._config.max_ttft
        if target is None:
            return []
        refusals = []
        for entry in self._with_deadline.values():
            if self._is_late(entry, now, target):
                refusals.append(self._refusal(entry, self._time_bound(target)))
            elif not entry.request.has_started:
                break
        return refusals

    def surplus(self) -> list[Refused]:
        """Refusals for what waits past a tenant's cap. Ask after a step: a request that starts at once never waits."""
        crowded = self._crowded & self.backlog.holdings.keys()
        self._crowded.clear()
        return [refusal for tenant in crowded for refusal in self._past_cap(self.backlog.holdings[tenant])]

    def is_safe(self, request: Request) -> bool:
        """Whether a request that was just let in is so unlikely to be refused that its stream may begin."""
        entry = self.backlog.find(request)
        if entry is None or not entry.is_refusable:
            return True
        if self._config.max_ttft or self._holding(entry).excess:
            return False
        return all(self._total(bound) <= bound.limit / 2 for bound in self._bounds())

    def record(self, batch: Batch) -> None:
        for sequence, work in batch.prompts.items():
            if entry := self.backlog.find(sequence.request):
                self.backlog.reduce(entry, len(batch.chunks[sequence].tokens), round(work))

    def mark_answered(self, request: Request) -> None:
        if entry := self.backlog.find(request):
            self.backlog.mark_answered(entry)
            self._with_deadline.pop(_deadline_key(request), None)

    def mark_ended(self, request: Request) -> None:
        self.mark_answered(request)
        self.backlog.mark_ended(request)

    def _estimate(self, request: Request, is_refusable: bool) -> Unanswered:
        key = key_of(request)
        is_caching = self._config.enable_prefix_caching
        known = 0
        if is_caching:
            known = max(request.match.length, min(self.backlog.shared(key), request.reusable))
        tokens, draws = request.demand(is_caching)
        tokens -= known
        work = self._pacer.prompt_work(tokens, position=(known + len(request.prompt)) // 2, draws=draws)
        return Unanswered(request, key, Load(1, tokens, math.ceil(work)), is_refusable)

    def _is_late(self, entry: Unanswered, now: float, target: float) -> bool:
        seconds = self._speed.step_seconds
        if not entry.request.has_started:  # one that has is worth finishing while it has any chance
            seconds += self._seconds(entry.load.work)
        return now + seconds > entry.request.spec.arrived + _USABLE_SHARE * target

    def _bounds(self) -> Iterator[Bound]:
        yield from self._fixed_bounds
        if self._config.max_ttft:
            yield self._time_bound(self._config.max_ttft)

    def _time_bound(self, target: float) -> Bound:
        work = _QUEUED_SHARE * target * self._speed.prompt_work_per_second
        return Bound("max_ttft", work, attrgetter("work"), f"the first token would not come within {target:g} seconds")

    def _total(self, bound: Bound) -> int:
        return bound.measure(self.backlog.load)

    def _victims(self, bound: Bound, newcomer: Unanswered) -> Iterator[Unanswered]:
        """A tenant keeps its share and its only request, so a bound is passed where no other can give way."""
        if self._total(bound) <= bound.limit:
            return
        held = {tenant: bound.measure(holding.load) for tenant, holding in self.backlog.holdings.items()}
        shares = {tenant: holding.terms.share for tenant, holding in self.backlog.holdings.items()}
        per_share = bound.limit / sum(shares.values())
        queues = {tenant: holding.last_first() for tenant, holding in self.backlog.holdings.items()}
        while sum(held.values()) > bound.limit and queues:
            largest = max(queues, key=lambda tenant: (held[tenant] / shares[tenant], tenant == newcomer.request.tenant))
            entry = next(queues[largest], None)
            if entry is None or held[largest] <= max(per_share * shares[largest], bound.measure(entry.load)):
                del queues[largest]
                continue
            held[largest] -= bound.measure(entry.load)  # one that cannot be refused keeps none out that outrank it
            if entry.is_refusable:
                yield entry

    def _past_cap(self, holding: Holding) -> Iterator[Refused]:
        cap = holding.terms.max_waiting
        cause = f"this key may have {cap} requests waiting"
        waiting = (entry for entry in holding.last_first() if entry.is_waiting)
        for entry in islice(waiting, holding.excess):
            if entry.is_refusable:
                retry_after = self._retry_after(entry)
                closed_seconds = self._closed_seconds(entry)
                yield Refused(entry.request.number, "max_waiting", cause, retry_after, closed_seconds, is_quota=True)

    def _refusal(self, entry: Unanswered, bound: Bound, closed_seconds: float = 0.0) -> Refused:
        return Refused(entry.request.number, bound.setting, bound.cause, self._retry_after(entry), closed_seconds)

    def _retry_after(self, entry: Unanswered) -> int:
        """It is worth another try once as much work has left the queue as the request brings."""
        seconds = math.ceil(self._seconds(min(entry.load.work, self._work_beside(entry))))
        return max(1, min(seconds, _MAX_RETRY_SECONDS))

    def _is_full_without(self, entry: Unanswered, bound: Bound) -> bool:
        return self._total(bound) - bound.measure(entry.load) >= _FULL_SHARE * bound.limit

    def _closed_seconds(self, entry: Unanswered) -> float:
        """To tokenise a request and judge it takes cores from the steps, so the front spares us most of a flood."""
        queued_seconds = self._seconds(self._work_beside(entry))
        return min(_CLOSED_SHARE * queued_seconds, _MAX_CLOSED_SECONDS)

    def _work_beside(self, entry: Unanswered) -> int:
        """What else its tenant has queued."""
        return self._holding(entry).load.work - entry.load.work

    def _holding(self, entry: Unanswered) -> Holding:
        return self.backlog.holdings[entry.request.tenant]

    def _seconds(self, work: float) -> float:
        return work / self._speed.prompt_work_per_second


def _fixed_bounds(config: EngineConfig) -> Iterator[Bound]:
    """Those that do not move with the measured speed."""
    requests = config.max_num_queued_reqs
    cause = f"the limit of {requests} requests in flight is reached"
    yield Bound("max_num_queued_reqs", requests, attrgetter("requests"), cause)
    tokens = config.max_num_queued_tokens
    cause = f"the limit of {tokens} uncached tokens in the queue is reached"
    yield Bound("max_num_queued_tokens", tokens, attrgetter("tokens"), cause)


def _deadline_key(request: Request) -> tuple[float, int]:
    return request.spec.arrived, request.number
