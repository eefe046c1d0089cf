"""All the rules together."""

from headrace.findings import capacity, reuse
from headrace.findings.evidence import Evidence, Finding

_RULES = (
    reuse.unreused_prefix,
    reuse.spoiled_prefix,
    capacity.kv_cache,
    capacity.queue,
    capacity.cold_start,
    capacity.bound,
    capacity.knee,
)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Problems come first, then facts, then doubts."""
    findings = [finding for rule in _RULES if (finding := rule(evidence))]
    return sorted(findings, key=lambda finding: ("problem", "fact", "doubt").index(finding.kind))
