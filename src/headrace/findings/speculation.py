"""A rule about drafts: whether a draft model would help, or is hurting."""

from headrace.findings.evidence import Drafts, Evidence, Finding

_MOST = 0.6  # of the model's time
_SLOW_STEP_SECONDS = 0.03  # below this, no useful model is small enough to draft
_GOOD_GAIN = 1.5  # tokens for each step
_NOTICEABLE_LOSS = 0.97


def drafts(evidence: Evidence) -> Finding | None:
    counters = evidence.counters
    if not counters or not counters.drafts or not counters.drafts.light_steps:
        return None
    if counters.drafts.has_draft_model:
        return _harm(counters.drafts)
    model_seconds = counters.step_seconds.get("prompt", 0) + counters.step_seconds.get("generation", 0)
    if counters.drafts.light_seconds >= _MOST * model_seconds:
        return _chance(counters.drafts)
    return None


def _harm(counts: Drafts) -> Finding | None:
    added_time = counts.guess_seconds / counts.light_seconds
    if counts.gain >= (1 + added_time) / _NOTICEABLE_LOSS:
        return None
    detail = (
        f"{counts.accepted_tokens:,.0f} of its {counts.drafted_tokens:,.0f} tokens were right, which made "
        f"{counts.gain:.2f} tokens a step. Guessing added {added_time:.0%} to the time."
    )
    advice = "Drop --spec-model, or name a smaller model of the same family."
    return Finding("problem", "drafts", "The draft model costs more than it gives.", detail, advice)


def _chance(counts: Drafts) -> Finding | None:
    step_seconds = counts.light_seconds / counts.light_steps
    if step_seconds < _SLOW_STEP_SECONDS or counts.gain >= _GOOD_GAIN:
        return None
    detail = (
        f"Most of the time goes to steps with few streams, which take {step_seconds * 1e3:,.0f} ms each, mainly to "
        f"read the weights. Each stream gets {counts.gain:.2f} tokens from one."
    )
    advice = "Try --spec-model with a model of the same family and about a tenth of the size. It changes no answer."
    return Finding("fact", "drafts", "A draft model may speed it up.", detail, advice)
