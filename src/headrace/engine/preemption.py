"""Who gives up its slot and its pages. The tenant that holds most goes first, and never loses its last sequence
to a newcomer. Within a tenant, the sequence that is last by priority and arrival goes first.
"""

from collections.abc import Collection, Container
from operator import attrgetter

from headrace.engine.sequence import Sequence
from headrace.engine.tenant_queue import TenantQueue


def victim_of_growth(tenants: Collection[TenantQueue]) -> Sequence:
    """For when a running sequence needs another page. It may be that sequence itself."""
    with_several = [tenant for tenant in tenants if len(tenant.running) > 1]
    if not with_several:
        running = [sequence for tenant in tenants for sequence in tenant.running]
        return max(running, key=attrgetter("order.arrival"))
    largest = max(with_several, key=attrgetter("held_pages"))
    victim = _last(largest, spared=())
    assert victim is not None
    return victim


def victim_for_slot(
    newcomer: Sequence, own: TenantQueue, tenants: Collection[TenantQueue], spared: Container[Sequence]
) -> Sequence | None:
    largest = max(tenants, key=lambda tenant: len(tenant.running))
    if len(largest.running) > len(own.running) + 1:
        return _last(largest, spared)
    return _outranked(newcomer, own, spared)


def victim_for_pages(
    newcomer: Sequence, pages: int, own: TenantQueue, tenants: Collection[TenantQueue], spared: Container[Sequence]
) -> Sequence | None:
    with_several = [tenant for tenant in tenants if len(tenant.running) > 1]
    largest = max(with_several, key=attrgetter("held_pages"), default=own)
    victim = _last(largest, spared)
    # The largest must keep as much as the newcomer's tenant will have, or the two would take turns to preempt.
    if victim and largest.held_pages - len(victim.table.nodes) >= own.held_pages + pages:
        return victim
    return _outranked(newcomer, own, spared)


def _outranked(newcomer: Sequence, own: TenantQueue, spared: Container[Sequence]) -> Sequence | None:
    victim = _last(own, spared)
    if victim and victim.order.priority > newcomer.order.priority:
        return victim
    return None


def _last(tenant: TenantQueue, spared: Container[Sequence]) -> Sequence | None:
    others = (sequence for sequence in tenant.running if sequence is not tenant.protected and sequence not in spared)
    return max(others, key=attrgetter("order"), default=None)
