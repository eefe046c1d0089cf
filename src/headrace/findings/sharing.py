"""Rules about models and adapters that take turns in memory or at the cores."""

from headrace.findings.evidence import Counters, Evidence, Finding

_LONG_WAIT = 0.25  # of the time
_FEWEST_SWAPS = 3  # fewer may be only the first use of each


def swapped_models(evidence: Evidence) -> Finding | None:
    models = evidence.each_model
    swapped = {name: model.counters for name, model in models.items() if model.counters and _suffers(model.counters)}
    for_room = sum(counters.unloads.get("room", 0) for counters in swapped.values())
    when_idle = sum(counters.unloads.get("idle", 0) for counters in swapped.values())
    if for_room + when_idle < _FEWEST_SWAPS:
        return None
    shares = [
        f"{_share_of_loading(counters):.0%}" + (f" for {name!r}" if name else "") for name, counters in swapped.items()
    ]
    detail = (
        f"Requests spent much of their time waiting for their model to load: {', '.join(shares)}. Models were "
        f"unloaded {for_room:,.0f} times to make room, and {when_idle:,.0f} times because they were idle."
    )
    if for_room >= when_idle:
        advice = "Raise --memory-budget, lower --kv-cache-memory-bytes, or send each model's requests together."
    else:
        advice = "Name the models when you start the server, or raise --keep-alive."
    return Finding("problem", "swapped-models", "Models are swapped in and out.", detail, advice)


def _suffers(counters: Counters) -> bool:
    """Whether a model has been unloaded unasked, and its requests wait long for it."""
    was_unloaded = any(counters.unloads.get(cause) for cause in ("room", "idle"))
    return was_unloaded and _share_of_loading(counters) > _LONG_WAIT


def _share_of_loading(counters: Counters) -> float:
    waited = counters.wait_seconds.get("model", 0)
    whole = waited + counters.latency_seconds  # a request's latency is counted from when its model is loaded
    return waited / (whole or 1)


def swapped_adapters(evidence: Evidence) -> Finding | None:
    counters = evidence.counters
    if not counters:
        return None
    waited = counters.wait_seconds.get("adapter", 0)
    if counters.adapter_loads < _FEWEST_SWAPS or waited <= _LONG_WAIT * counters.latency_seconds:
        return None
    detail = (
        f"They spent {waited / max(waited, counters.latency_seconds):.0%} of their time on it, and adapters were read "
        f"{counters.adapter_loads:,.0f} times."
    )
    advice = "Raise --max-loras to the number of adapters in steady use."
    headline = "Requests wait in the queue for a place for their adapter."
    return Finding("problem", "swapped-adapters", headline, detail, advice)


def shared_cores(evidence: Evidence) -> Finding | None:
    counters = evidence.counters
    if not counters:
        return None
    whole = counters.turn_seconds + sum(counters.step_seconds.values())
    if not counters.turn_seconds or counters.turn_seconds <= _LONG_WAIT * whole:
        return None
    detail = f"Its engine spent {counters.turn_seconds / whole:.0%} of its busy time waiting for a turn."
    advice = "Each is as fast as its share of the cores allows. Add cores, or move a model to another machine."
    return Finding("fact", "shared-cores", "It takes turns at the cores with other busy models.", detail, advice)
