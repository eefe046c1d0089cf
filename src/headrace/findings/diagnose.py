"""All the rules together."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from headrace.findings import capacity, losses, reuse, sharing, speculation
from headrace.findings.evidence import Evidence, Finding, about

FEWEST_REQUESTS = 5  # for a model's counters to say what bounds it

Rule = Callable[[Evidence], Finding | None]

# Each judges one model.
_RULES = (
    losses.failures,
    reuse.unreused_prefix,
    reuse.spoiled_prefix,
    capacity.instruction_set,
    sharing.swapped_adapters,
    sharing.shared_cores,
    capacity.snapshots,
    capacity.kv_cache,
    capacity.queue,
    capacity.cold_start,
    capacity.bound,
    speculation.drafts,
    capacity.knee,
)
_RULES_WITHOUT_COUNTERS = (losses.failures, reuse.spoiled_prefix)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Of a benchmark's run on one model."""
    return _in_order([*_of_server(evidence), *_of_model(evidence, _RULES)])


def diagnose_server(evidence: Evidence) -> list[Finding]:
    """From its own account. Each model is judged by itself, so that none hides another's trouble or is blamed."""
    findings = _of_server(evidence)
    for name, model in evidence.each_model.items():
        own = _of_model(model, _RULES if has_enough_requests(model) else _RULES_WITHOUT_COUNTERS)
        findings += [replace(finding, headline=about(name, finding.headline)) for finding in own]
    return _in_order(findings)


def has_enough_requests(evidence: Evidence) -> bool:
    return evidence.requests >= FEWEST_REQUESTS


def _of_server(evidence: Evidence) -> list[Finding]:
    """Tenants and memory are common to all models."""
    return list(filter(None, [*losses.refusals(evidence), losses.aborts(evidence), sharing.swapped_models(evidence)]))


def _of_model(evidence: Evidence, rules: Iterable[Rule]) -> list[Finding]:
    return list(filter(None, (rule(evidence) for rule in rules)))


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Problems come first, then facts, then doubts."""
    return sorted(findings, key=lambda finding: ("problem", "fact", "doubt").index(finding.kind))
