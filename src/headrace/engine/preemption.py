"""Who gives up its slot and its pages. The tenant that holds most for its share goes first, and never loses its last
sequence to a newcomer. Within a tenant, the sequence that is last by priority and arrival goes first.
"""

from collections.abc import Collection, Container
from operator import attrgetter

from headrace.engine.sequence import Sequence
from headrace.engine.tenant_queue import TenantQueue


def victim_of_growth(tenants: Collection[TenantQueue]) -> Sequence:
    """For when a running sequence needs another page. It may be that sequence itself."""
    with_several = _with_several(tenants)
    if not with_several:
        running = [sequence for tenant in tenants for sequence in tenant.running]
        return max(running, key=attrgetter("order.arrival"))
    largest = max(with_several, key=_pages_per_share)
    victim = _last(largest, spared=())
    assert victim is not None
    return victim


def victim_for_slot(
    newcomer: Sequence, own: TenantQueue, tenants: Collection[TenantQueue], spared: Container[Sequence]
) -> Sequence | None:
    largest = max(_with_several(tenants), key=_slots_kept, default=own)
    if largest is own:
        return outranked(newcomer, own, spared)
    # The largest must keep as much as the newcomer's tenant will have, or the two would take turns to preempt.
    if not own.running or _slots_kept(largest) >= own.per_share(len(own.running) + 1):
        return _last(largest, spared)
    return outranked(newcomer, own, spared)


def victim_for_pages(
    newcomer: Sequence, pages: int, own: TenantQueue, tenants: Collection[TenantQueue], spared: Container[Sequence]
) -> Sequence | None:
    largest = max(_with_several(tenants), key=_pages_per_share, default=own)
    victim = _last(largest, spared)
    if victim:
        kept = largest.held_pages - len(victim.table.nodes)
        wanted = own.held_pages + pages
        is_first_sequence = not own.running and kept >= wanted  # however small its share
        if is_first_sequence or largest.per_share(kept) >= own.per_share(wanted):
            return victim
    return outranked(newcomer, own, spared)


def outranked(newcomer: Sequence, own: TenantQueue, spared: Container[Sequence]) -> Sequence | None:
    victim = _last(own, spared)
    if victim and victim.order.priority > newcomer.order.priority:
        return victim
    return None


def _with_several(tenants: Collection[TenantQueue]) -> list[TenantQueue]:
    return [tenant for tenant in tenants if len(tenant.running) > 1]


def _slots_kept(tenant: TenantQueue) -> float:
    """What it would still hold, for its share, after giving one up."""
    return tenant.per_share(len(tenant.running) - 1)


def _pages_per_share(tenant: TenantQueue) -> float:
    return tenant.per_share(tenant.held_pages)


def _last(tenant: TenantQueue, spared: Container[Sequence]) -> Sequence | None:
    others = (sequence for sequence in tenant.running if sequence is not tenant.protected and sequence not in spared)
    return max(others, key=attrgetter("order"), default=None)
