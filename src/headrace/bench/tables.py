"""Figures and findings as text."""

import textwrap
from collections.abc import Iterator, Sequence

from headrace.bench.figures import Figures
from headrace.findings.evidence import Finding

_ROWS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Maximum request concurrency": "max_concurrency",
    "Request rate configured (RPS)": "request_rate",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total cached tokens": "total_cached_tokens",
    "Total generated tokens": "total_output_tokens",
    "Request throughput (req/s)": "request_throughput",
    "Request goodput (req/s)": "request_goodput",
    "Output token throughput (tok/s)": "output_throughput",
    "Peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "Peak concurrent requests": "max_concurrent_requests",
    "Total token throughput (tok/s)": "total_token_throughput",
}
_HEADINGS = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}
SUMMARY_COLUMNS = {
    "Server": "label",
    "At once": "max_concurrent_requests",
    "Failed": "failed",
    "req/s": "request_throughput",
    "Out tok/s": "output_throughput",
    "TTFT (ms)": "median_ttft_ms",
    "TPOT (ms)": "median_tpot_ms",
    "E2EL (ms)": "median_e2el_ms",
}
_MERGED = 1.05  # tokens in a chunk, above which a gap between chunks is no longer one between tokens
_FAILURES_SHOWN = 5


def result_table(figures: Figures, latencies: Sequence[str], percentiles: Sequence[float]) -> str:
    """One level, laid out as vLLM does."""
    lines = [f"{' Serving Benchmark Result ':=^50}"]
    lines += [_line(label, figures[key]) for label, key in _ROWS.items() if figures[key] not in (None, "inf")]
    for name in latencies:
        if figures[f"mean_{name}_ms"] is None:
            continue
        heading = _HEADINGS[name]
        if name == "itl" and figures["tokens_per_chunk"] > _MERGED:
            heading = f"Gaps between chunks of {figures['tokens_per_chunk']:.1f} tokens"
        lines.append(f"{heading:-^50}")
        for statistic in ("Mean", "Median", *(f"P{rank:g}" for rank in percentiles)):
            lines.append(_line(f"{statistic} {name.upper()} (ms)", figures[f"{statistic.lower()}_{name}_ms"]))
    return "\n".join([*lines, "=" * 50, *caveats(figures)])


def caveats(figures: Figures) -> Iterator[str]:
    failures = list(figures["failures"].items())
    for error, count in failures[:_FAILURES_SHOWN]:
        yield f"{count} failed: {error}"
    if rest := failures[_FAILURES_SHOWN:]:
        yield f"{sum(count for _, count in rest)} failed in other ways, which --save-result lists."
    if estimated := figures["estimated_requests"]:
        yield f"Token counts are an estimate for {estimated} requests: the server gave none."
    if figures["max_concurrent_requests"] < (figures["max_concurrency"] or 0):
        yield f"Only {figures['max_concurrent_requests']} requests ran at once, not {figures['max_concurrency']}."


def summary_table(levels: Sequence[Figures]) -> str:
    """A row for each level; latencies are medians."""
    rows = [list(SUMMARY_COLUMNS), *([cell(figures[key]) for key in SUMMARY_COLUMNS.values()] for figures in levels)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def findings_text(findings: Sequence[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"PROBLEM: {finding.headline}" if finding.kind == "problem" else finding.headline)
        for paragraph in (finding.detail, finding.advice):
            lines += textwrap.wrap(paragraph, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    if not any(finding.kind == "problem" for finding in findings):
        lines.append("No problem was found.")
    return "\n".join(lines)


def cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def _line(label: str, value: object) -> str:
    return f"{label + ':':<40} {cell(value):<10}"
