"""All the rules together."""

from collections.abc import Callable, Iterable

from headrace.findings import capacity, reuse, sharing, speculation
from headrace.findings.evidence import Evidence, Finding
from headrace.findings.losses import find_losses

FEWEST_REQUESTS = 5  # for a server's counters to say what bounds it

Rule = Callable[[Evidence], Finding | None]

_RULES = (
    reuse.unreused_prefix,
    reuse.spoiled_prefix,
    capacity.instruction_set,
    sharing.swapped_models,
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


def diagnose(evidence: Evidence, rules: Iterable[Rule] = _RULES) -> list[Finding]:
    """Problems come first, then facts, then doubts."""
    findings = [*find_losses(evidence), *filter(None, (rule(evidence) for rule in rules))]
    return sorted(findings, key=lambda finding: ("problem", "fact", "doubt").index(finding.kind))


def has_enough_requests(evidence: Evidence) -> bool:
    return evidence.counters is not None and evidence.counters.requests >= FEWEST_REQUESTS


def diagnose_server(evidence: Evidence) -> list[Finding]:
    """From its own account. Losses and a spoiled prefix need no counters of the engine."""
    return diagnose(evidence, _RULES if has_enough_requests(evidence) else [reuse.spoiled_prefix])
