"""Rules about what a server runs out of."""

from headrace.findings.evidence import Counters, Evidence, Finding

_MOST = 0.6  # of the time
_LONG_QUEUE = 0.25  # of a request's latency
_MANY_PREEMPTIONS = 0.05  # for each request
_NEAR_BEST = 0.85  # of the best throughput; repeated runs differ by about this much
_FALLEN = 0.75
_WELL_CACHED = 0.8  # of the prompts
_MUCH_RECOMPUTED = 0.2  # of the prompts' tokens that were computed
_COSTLY_START = 0.2  # of the work on prompts


def bound(evidence: Evidence) -> Finding:
    share = evidence.prompt_share
    counters = evidence.counters
    if share is None:
        detail = "The server does not say where its time goes, and no prompt was timed alone."
        advice = "A sweep with `headrace bench` measures it."
        return Finding("doubt", "bound", "It is not clear whether prompts or generation bound it.", detail, advice)
    if counters and counters.step_seconds and not counters.generation_tokens:
        return _bound_by_inputs(counters)
    if counters and counters.step_seconds:
        computed = (counters.prompt_tokens - (counters.cached_tokens or 0)) / counters.requests
        detail = (
            f"About {share:.0%} of the model's time goes to prompts and {1 - share:.0%} to generation. A request has "
            f"{counters.prompt_tokens / counters.requests:,.0f} tokens in, of which {computed:,.0f} are computed, "
            f"and {counters.generation_tokens / counters.requests:,.0f} out."
        )
    else:
        assert evidence.probe is not None
        detail = (
            f"Alone, a prompt takes {evidence.probe.warm * 1e3:,.0f} ms, which at the best rate fills {share:.0%} of "
            "the time. That is an estimate from a few prompts: the server does not say where its time goes."
        )
        if share < _MOST and not _is_saturated(evidence):  # the rest may be idleness as well as generation
            advice = "Sweep --max-concurrency until throughput stops growing."
            return Finding("doubt", "bound", "It is not clear whether prompts or generation bound it.", detail, advice)
    if share >= _MOST:
        return Finding("fact", "bound", "It is bound by prompts.", detail, _advice_on_prompts(evidence))
    if share <= 1 - _MOST:
        advice = "Shorten the answers, use smaller weights, or add compute."
        return Finding("fact", "bound", "It is bound by generation.", detail, advice)
    return Finding("fact", "bound", "Prompts and generation take about equal time.", detail)


def _bound_by_inputs(counters: Counters) -> Finding:
    """As when it embeds, scores or classifies."""
    detail = f"Nothing was generated. A request has {counters.prompt_tokens / counters.requests:,.0f} tokens in."
    advice = "Shorten the inputs, use a smaller model, or add compute."
    return Finding("fact", "bound", "It is bound by its inputs.", detail, advice)


def _advice_on_prompts(evidence: Evidence) -> str:
    if evidence.cached_share < _WELL_CACHED:
        return "Shorten the prompts, let more of each be reused, or add compute."
    return f"{evidence.cached_share:.0%} of them came from the cache already. Shorten the rest, or add compute."


def cold_start(evidence: Evidence) -> Finding | None:
    if evidence.cached_share < _WELL_CACHED or evidence.cold_start_share < _COSTLY_START:
        return None
    detail = (
        f"Each level begins with a prefix that the server has never seen, and its first requests wait for it. That was "
        f"about {evidence.cold_start_share:.0%} of all the work on prompts; a running server pays it only once."
    )
    advice = "Add --num-warmups 1 to measure a warm server."
    return Finding("fact", "cold-start", "Part of the wait is this benchmark's own cold start.", detail, advice)


def snapshots(evidence: Evidence) -> Finding | None:
    counters = evidence.counters
    if not counters or not counters.lost_snapshots:
        return None
    computed = counters.prompt_tokens - (counters.cached_tokens or 0)
    if counters.recomputed_tokens <= _MUCH_RECOMPUTED * computed:
        return None
    detail = (
        f"{counters.recomputed_tokens:,.0f} tokens were computed again, though their keys and values were cached. "
        "This model also needs a recurrent state or a window to go on from, and "
        f"{counters.lost_snapshots:,.0f} were given up."
    )
    advice = "Raise --kv-cache-memory-bytes, lower --max-num-seqs, or keep a shared prompt with --pin-prompt."
    return Finding("problem", "snapshots", "There is too little room for snapshots.", detail, advice)


def kv_cache(evidence: Evidence) -> Finding | None:
    counters = evidence.counters
    if not counters:
        return None
    short = shortage(evidence) == "kv_cache"
    if not short and counters.preemptions < _MANY_PREEMPTIONS * counters.requests:
        return None
    length = (counters.prompt_tokens + counters.generation_tokens) / counters.requests
    detail = (
        f"{counters.requests:,.0f} requests were preempted {counters.preemptions:,.0f} times, and spent "
        f"{counters.queue_seconds / counters.latency_seconds:.0%} of their time in the queue."
    )
    if capacity := counters.kv_capacity_tokens:
        detail += f" The cache holds {capacity:,} tokens, and a request has {length:,.0f}."
    advice = "Raise --kv-cache-memory-bytes or, on a GPU, --gpu-memory-utilization."
    return Finding("problem", "kv-cache", "The KV cache is too small.", detail, advice)


def queue(evidence: Evidence) -> Finding | None:
    counters = evidence.counters
    cause = shortage(evidence)
    if not counters or cause in (None, "kv_cache", "adapter"):  # those have rules of their own
        return None
    detail = (
        f"A request waits {counters.queue_seconds / counters.requests:.2f} s of its "
        f"{counters.latency_seconds / counters.requests:.2f} s before any work on it begins."
    )
    if cause == "max_num_seqs":
        detail += f" Only {counters.max_num_seqs} may run at once."
        return Finding("problem", "queue", "Requests wait in the queue for a place.", detail, "Raise --max-num-seqs.")
    if cause == "max_running":
        detail += " A tenant had as many running as its max_running allows, which holds however idle the server is."
        advice = "Raise max_running in the --tenants file and send SIGHUP."
        return Finding("problem", "queue", "Requests wait in the queue for their tenant's quota.", detail, advice)
    if cause == "compute":
        advice = "They lack neither places nor memory. Less work in each, or fewer at once, shortens the wait."
        return Finding("fact", "queue", "Requests wait in the queue while the model is fully busy.", detail, advice)
    advice = "The server does not say why. If its KV cache has room, try a higher --max-num-seqs."
    return Finding("doubt", "queue", "Requests wait in the queue.", detail, advice)


def instruction_set(evidence: Evidence) -> Finding | None:
    kernels = evidence.counters.slower_kernels if evidence.counters else None
    if kernels is None:
        return None
    detail = f"They use {kernels.used!r}, and the CPU has {kernels.best!r}."
    advice = "Unset HEADRACE_ISA. If it is not set, install headrace again, which builds the kernels for this CPU."
    return Finding("problem", "instruction-set", "The kernels are not this CPU's fastest.", detail, advice)


def knee(evidence: Evidence) -> Finding | None:
    sweep = evidence.sweep
    if len(sweep) < 2:
        return None
    first, *_, last = sweep
    best = max(point.requests_per_second for point in sweep)
    turn = next(point for point in sweep if point.requests_per_second >= _NEAR_BEST * best)
    since = first if turn is last else turn
    detail = (
        f"From {since.clients} to {last.clients} at once, throughput goes from {since.requests_per_second:.2f} to "
        f"{last.requests_per_second:.2f} requests/s, the first token's wait from {since.first_token_seconds:.2f} to "
        f"{last.first_token_seconds:.2f} s, and latency from {since.latency_seconds:.2f} to "
        f"{last.latency_seconds:.2f} s."
    )
    if turn is last:
        advice = "Sweep further to find where it stops."
        return Finding("fact", "knee", f"Throughput still grows with {last.clients} at once.", detail, advice)
    headline = f"Past {turn.clients} at once, only latency grows."
    if last.requests_per_second < _FALLEN * best:
        headline = f"Past {turn.clients} at once, throughput falls and latency grows."
    elif turn is first:
        headline = f"Throughput is flat: past {turn.clients} at once, only latency grows."
    return Finding("fact", "knee", headline, detail, f"Send each server about {turn.clients} at once.")


def _is_saturated(evidence: Evidence) -> bool:
    rates = [point.requests_per_second for point in evidence.sweep]
    return any(rate >= _NEAR_BEST * max(rates) for rate in rates[:-1])


def shortage(evidence: Evidence) -> str | None:
    """Why the queue is long, or None if it is not."""
    counters = evidence.counters
    if not counters or counters.queue_seconds <= _LONG_QUEUE * counters.latency_seconds:
        return None
    if counters.wait_seconds.get("adapter", 0) >= _MOST * counters.queue_seconds:
        return "adapter"
    causes = counters.shortage_seconds
    return max(causes, key=causes.__getitem__) if any(causes.values()) else "unknown"
