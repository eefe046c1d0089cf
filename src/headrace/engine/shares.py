"""Whose turn it is. Each tenant's computed tokens count over its share, and the least served goes first."""

from collections.abc import Collection
from operator import attrgetter

from headrace.engine.batch import Batch
from headrace.engine.prefix_cache import PINNED
from headrace.engine.request import Request
from headrace.engine.tenant_queue import TenantQueue

# Steps stay short for this many after two tenants were last busy at once, since the other is likely to be back.
REMEMBERED_STEPS = 5000
# What a tenant can save up, so that the prompt of one that asks for little need not take turns with a flood.
SAVED_STEPS = 3


class Shares:
    def __init__(self, in_order: bool) -> None:
        self._queues: dict[str, TenantQueue] = {}
        self._in_order = in_order
        self._level = 0.0  # what the last tenant to get a turn had been served
        self._short_steps_left = 0

    @property
    def tenants(self) -> Collection[TenantQueue]:
        return self._queues.values()

    def queue_of(self, request: Request) -> TenantQueue:
        return self._queues[request.tenant]

    def enter(self, request: Request) -> None:
        """A tenant's latest request brings its terms."""
        if request.tenant not in self._queues:
            self._queues[request.tenant] = TenantQueue(self._in_order)
        tenant = self._queues[request.tenant]
        if tenant.terms != request.spec.terms:
            tenant.terms = request.spec.terms
            tenant.served = min(tenant.served, self._level)  # its lead was measured by its old share

    def begin_step(self) -> bool:
        """Whether the step is shared. If not, there is one tenant, and it is busy."""
        busy = [name for name, tenant in self._queues.items() if not tenant.is_idle]
        if sum(name != PINNED.tenant for name in busy) > 1:
            self._short_steps_left = REMEMBERED_STEPS
        elif self._short_steps_left:
            self._short_steps_left -= 1
        is_shared = len(busy) > 1 or self._short_steps_left > 0
        for name, tenant in list(self._queues.items()):
            has_lead = is_shared and tenant.served > self._level  # which a pause must not wipe out
            if tenant.is_idle and not has_lead:
                del self._queues[name]
            elif not is_shared:
                tenant.served = self._level  # it has had all that it wanted, and owes nothing for it
        return is_shared

    def in_turn(self, step_tokens: float) -> list[TenantQueue]:
        """The busy tenants. One that has used less than its share goes first, but can save up only a little."""
        busy = [tenant for tenant in reversed(self._queues.values()) if not tenant.is_idle]  # the newest wins a tie
        credit = SAVED_STEPS * max((tenant.per_share(step_tokens) for tenant in busy), default=0.0)
        for tenant in busy:
            tenant.served = max(tenant.served, self._level - credit)
        return sorted(busy, key=attrgetter("served"))

    def charge(self, batch: Batch) -> None:
        turns = [(self.queue_of(sequence.request), len(chunk.tokens)) for sequence, chunk in batch.chunks.items()]
        for tenant, _ in turns:
            self._level = max(self._level, tenant.served)
        for tenant, tokens in turns:
            tenant.served += tenant.per_share(tokens)
