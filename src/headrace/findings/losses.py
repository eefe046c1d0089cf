"""Rules about requests that got no whole answer: which limit refused them, whose they were, and who caused it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from headrace.findings.capacity import shortage
from headrace.findings.evidence import Evidence, Finding, TenantCounters

_MANY_ABORTS = 0.05  # for each request; a person who presses Stop makes one too
_MOST = 0.6  # of the load
_MOST_NAMES = 5

# The limits in the file of tenants. Each meets only the tenant that passes it.
_QUOTAS = ("requests_per_minute", "tokens_per_minute", "max_waiting")
_FLAGS = {
    "max_num_queued_reqs": "--max-num-queued-reqs",
    "max_num_queued_tokens": "--max-num-queued-tokens",
    "max_ttft": "--max-ttft",
}
_SHORTAGES = {
    "max_num_seqs": "a place (--max-num-seqs)",
    "max_running": "their tenant's max_running",
    "adapter": "a place for their adapter (--max-loras)",
    "kv_cache": "room in the KV cache",
    "compute": "the model",
}


def refusals(evidence: Evidence) -> Iterator[Finding]:
    """A finding for each limit that refused a request, the busiest first."""
    tenants = evidence.losses.tenants
    by_limit: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, tenant in tenants.items():
        for limit, count in tenant.refusals.items():
            if count > 0:
                by_limit[limit][name] = count
    for limit, counts in sorted(by_limit.items(), key=lambda item: -sum(item[1].values())):
        where = _tally("model", {name: model.losses.refusals(limit) for name, model in evidence.models.items()})
        if limit in _QUOTAS:
            yield _over_quota(limit, counts)
        elif limit == "grammar_memory":
            yield _too_many_grammars(counts, where)
        else:
            yield _overloaded(limit, counts, where, tenants)


def _over_quota(limit: str, counts: Mapping[str, float]) -> Finding:
    headline = f"A tenant's {limit} refused {_requests(sum(counts.values()))}."
    detail = f"{_whose(counts)}That is the tenant's own limit, which holds however idle the server is."
    advice = f"Have its clients wait as Retry-After says, or raise {limit} in the --tenants file and send SIGHUP."
    return Finding("problem", "refusals", headline, detail, advice)


def _too_many_grammars(counts: Mapping[str, float], where: str) -> Finding:
    headline = f"The room for grammars refused {_requests(sum(counts.values()))}."
    detail = f"{_whose(counts)}{where}A tenant's large schemas or grammars filled it (grammar_memory)."
    return Finding("problem", "refusals", headline, detail, "Send fewer of them at once, or make them smaller.")


def _overloaded(limit: str, counts: Mapping[str, float], where: str, tenants: Mapping[str, TenantCounters]) -> Finding:
    flag = _FLAGS.get(limit, f"The limit {limit!r}")
    headline = f"{flag} refused {_requests(sum(counts.values()))}."
    detail = f"{_whose(counts)}{where}More work came than this limit lets wait."
    advice = "Send less at once, add compute, or raise the limit and accept longer waits."
    if len(tenants) > 1:
        loads = {name: _load(tenant) for name, tenant in tenants.items()}
        name = max(loads, key=loads.__getitem__)
        share = loads[name] / (sum(loads.values()) or 1)
        if share >= _MOST:
            detail += f" The cause is {name!r}, which brought {share:.0%} of the load."
            advice = f"Give {name!r} a quota or a max_waiting in the --tenants file, add compute, or raise the limit."
        else:
            detail += " No one tenant brought most of the load."
    return Finding("problem", "refusals", headline, detail, advice)


def _load(tenant: TenantCounters) -> float:
    """In tokens. A request that the queue refused is taken to be like those of its tenant that ran."""
    refused = sum(count for limit, count in tenant.refusals.items() if limit not in _QUOTAS)
    tokens_each = tenant.computed_tokens / tenant.requests if tenant.requests else 1
    return tokens_each * (tenant.requests + refused)


def aborts(evidence: Evidence) -> Finding | None:
    tenants = evidence.losses.tenants
    counts = {name: tenant.aborts for name, tenant in tenants.items() if tenant.aborts > 0}
    if not counts:
        return None
    headline = f"Clients aborted {_requests(sum(counts.values()))}."
    detail = f"{_whose(counts)}They left before the answer ended, as on a timeout."
    if all(count < _MANY_ABORTS * tenants[name].requests for name, count in counts.items()):
        return Finding("fact", "aborts", headline, detail)
    advice = "Raise the clients' timeout, or lower their max_tokens."
    name, most_left = max(evidence.each_model.items(), key=lambda item: item[1].losses.aborts)
    counters = most_left.counters
    cause = shortage(most_left)
    if counters and cause:
        share = counters.queue_seconds / counters.latency_seconds
        requests = f"Requests for {name!r}" if name else "Requests"
        detail += f" {requests} spent {share:.0%} of their time waiting for {_SHORTAGES.get(cause, 'their turn')}."
        advice = "Raise the clients' timeout, or set --max-ttft, so that what would be late is refused at once."
    return Finding("problem", "aborts", headline, detail, advice)


def failures(evidence: Evidence) -> Finding | None:
    losses = evidence.losses
    if losses.errors <= 0 and losses.engine_restarts <= 0:
        return None
    headline = "An engine died or hung." if losses.engine_restarts else "Answers ended in an error."
    detail = f"Answers that failed: {losses.errors:,.0f}. Restarts of an engine: {losses.engine_restarts:,.0f}."
    return Finding("problem", "failures", headline, detail, "The server's log, or the client's error, has the cause.")


def _whose(counts: Mapping[str, float]) -> str:
    """Empty if the server does not say."""
    return "" if "" in counts else _tally("tenant", counts)


def _tally(kind: str, counts: Mapping[str, float]) -> str:
    """Names are quoted, since they come from the server."""
    names = sorted((name for name in counts if counts[name] > 0), key=lambda name: -counts[name])
    parts = [f"{counts[name]:,.0f} of {name!r}" for name in names[:_MOST_NAMES]]
    if rest := sum(counts[name] for name in names[_MOST_NAMES:]):
        parts.append(f"{rest:,.0f} of others")
    return f"By {kind}: {', '.join(parts)}. " if parts else ""


def _requests(count: float) -> str:
    return "1 request" if count == 1 else f"{count:,.0f} requests"
