"""Rules about prompts that are computed more often than they need be."""

from statistics import median_low

from headrace.findings.evidence import Evidence, Finding, Probe

_FEWEST_SAMPLES = 5
_WORTH_TELLING = 0.25  # of all prompt tokens
_SHORTEST_PREFIX = {"token": 64, "character": 256}  # below this it is the chat template, or too little to matter


def unreused_prefix(evidence: Evidence) -> Finding | None:
    samples = evidence.prefixes
    unit = evidence.prefix_unit
    sharing = [sample for sample in samples if sample.shared >= _SHORTEST_PREFIX[unit]]
    total = sum(sample.length for sample in samples)
    shared = sum(sample.shared for sample in sharing)
    if len(samples) < _FEWEST_SAMPLES or shared < _WORTH_TELLING * total:
        return None
    detail = (
        f"{len(sharing)} of {len(samples)} sampled prompts begin like an earlier one, typically for "
        f"{median_low(sample.shared for sample in sharing):,} of {median_low(s.length for s in sharing):,} {unit}s."
    )
    if any(sample.reused is None for sample in samples):
        return _judged_by_time(evidence, detail, shared / total)
    wasted = sum(sample.unreused for sample in sharing)
    reused = sum(sample.reused or 0 for sample in samples)
    if wasted < _WORTH_TELLING * total:
        return None
    detail += (
        f" The server took {reused / total:.0%} of the prompts from its cache, where {shared / total:.0%} could be."
    )
    return _unreused(evidence, detail, wasted / (total - reused))


def spoiled_prefix(evidence: Evidence) -> Finding | None:
    samples = evidence.prefixes
    unit = evidence.prefix_unit
    spoiled = [sample for sample in samples if sample.stranded]
    total = sum(sample.length for sample in samples)
    stranded = sum(sample.stranded for sample in spoiled)
    if len(spoiled) < _FEWEST_SAMPLES or stranded < _WORTH_TELLING * total:
        return None
    start = median_low(sample.shared for sample in spoiled) + 1
    end = max(start, median_low(sample.run_start for sample in spoiled))
    computed = total - sum(sample.shared if sample.reused is None else sample.reused for sample in samples)
    advice = "Move it behind the text that stays the same."
    if _caching_is_off(evidence):
        advice += " Also start the server with --enable-prefix-caching."
    return Finding(
        "problem",
        "spoiled-prefix",
        "Something that varies near the prompt's start, such as a timestamp, spoils the prefix.",
        f"{len(spoiled)} of {len(samples)} sampled prompts differ from earlier ones "
        + (f"at {unit} {start:,}" if start == end else f"from {unit} {start:,} to {unit} {end:,}")
        + f", and are then the same for {median_low(s.run_end - s.run_start for s in spoiled):,} {unit}s. "
        "A cache can reuse only what comes before the first difference.",
        f"{advice} {_gain(evidence, stranded / computed)}",
    )


def _judged_by_time(evidence: Evidence, detail: str, shared_share: float) -> Finding | None:
    """For a server that does not say what it took from its cache."""
    detail += " The server does not report cached tokens."
    if probe := evidence.probe:
        saved = _saved_share(probe)
        if saved >= shared_share / 2:
            return None
        detail += (
            f" Alone, a prompt took {probe.cold * 1e3:,.0f} ms cold and {probe.warm * 1e3:,.0f} ms after its like."
        )
        if saved < shared_share / 5 and shared_share >= 0.5 and (evidence.prompt_share or 0) >= 0.5:
            return _unreused(evidence, detail, shared_share)
    advice = "Have it report them (in vLLM, --enable-prompt-tokens-details), or measure with a longer prefix."
    return Finding("doubt", "unreused-prefix", "It is not clear whether the shared prefix is reused.", detail, advice)


def _saved_share(probe: Probe) -> float:
    return 1 - probe.warm / probe.cold


def _unreused(evidence: Evidence, detail: str, avoidable: float) -> Finding:
    if _caching_is_off(evidence):
        advice = "Prefix caching is off: drop --no-enable-prefix-caching, or pass --enable-prefix-caching."
    elif evidence.counters and evidence.counters.prefix_caching:
        advice = "Prefix caching is on, so prefixes are pushed out before they return: raise --kv-cache-memory-bytes."
    else:
        advice = (
            "Turn prefix caching on (in vLLM, --enable-prefix-caching). If it is on, each slot or replica may be "
            "computing its own copy: use fewer."
        )
    headline = "A shared prefix is computed again for each request."
    return Finding("problem", "unreused-prefix", headline, detail, f"{advice} {_gain(evidence, avoidable)}")


def _caching_is_off(evidence: Evidence) -> bool:
    return evidence.counters is not None and evidence.counters.prefix_caching is False


def _gain(evidence: Evidence, avoidable: float) -> str:
    """`avoidable` is a share of the prompt tokens that are computed today."""
    avoidable = min(avoidable, 0.99)
    gain = f"That saves {avoidable:.0%} of the work on prompts"
    if (share := evidence.prompt_share) is None:
        return f"{gain}."
    return f"{gain}, for up to {1 / (1 - share * avoidable):.1f} times the throughput."
