"""Measure a server under load."""

import logging
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import count

import uvloop
from rich.markup import escape

from headrace.bench.clients.client import Target
from headrace.bench.clients.connect import wait_until_ready, with_model
from headrace.bench.data.tokens import estimate_tokens, token_counter
from headrace.bench.sweep import Series, Sweep
from headrace.bench.tables import findings_text, result_table, summary_table
from headrace.bench.traffic import Load
from headrace.cli.bench import outputs, plan
from headrace.cli.bench.dialect import VLLM_BENCH_FLAGS
from headrace.cli.bench.flags import add_arguments
from headrace.findings.diagnose import diagnose
from headrace.findings.evidence import Finding
from headrace.progress import progress_bar
from headrace.server.listener import raise_file_limit
from headrace.settings.foreign import pass_over

__all__ = ["add_arguments", "run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    """The status is 1 if a level had no success at all, and 130 after Ctrl-C."""
    if ignored := pass_over(VLLM_BENCH_FLAGS, args.foreign):
        logger.warning("Ignoring what does not shape the load: %s", ", ".join(ignored))
    targets = plan.targets(args)
    outputs.check(args)
    raise_file_limit()
    tokenizer = token_counter(args.tokenizer) if args.tokenizer else None
    sweep = Sweep(
        plan.jobs(args, tokenizer),
        seed=args.seed,
        warmups=args.num_warmups,
        keep_cache=args.keep_cache,
        percentiles=args.metric_percentiles,
        goodput_ms=dict(args.goodput),
        count_tokens=tokenizer or estimate_tokens,
    )
    servers = [Series(uvloop.run(_reach(target, args.ready_check_timeout_sec))) for target in targets]

    findings: dict[str, list[Finding]] = {}
    try:
        status = _measure(args, sweep, servers)
        if not args.no_findings:
            findings = {series.target.label: diagnose(sweep.evidence(series)) for series in servers if series.served}
        _print_summary(servers, findings)
    finally:  # a closed pipe must not cost the finished levels
        levels = [level for series in servers for level in series.levels]
        if levels:
            outputs.save(args, levels, findings)
    return status


async def _reach(target: Target, ready_seconds: float) -> Target:
    if ready_seconds:
        await wait_until_ready(target, ready_seconds)
    return await with_model(target)


def _measure(args: Namespace, sweep: Sweep, servers: Sequence[Series]) -> int:
    """Returns the exit status."""
    try:
        # Servers take turns at each level, so that a machine's drift falls on them alike.
        for load in plan.loads(args):
            for series in servers:
                if not series.levels or series.served:  # one that has never answered is not asked again
                    _measure_level(args, sweep, series, load)
        for series in servers:
            if not args.no_findings and series.served and sweep.evidence(series).prompt_share is None:
                series.probe = uvloop.run(sweep.probe(series.target))
    except KeyboardInterrupt:
        logger.warning("Interrupted. The finished levels are kept.")
        return 130
    return 0 if all(len(series.served) == len(series.levels) for series in servers) else 1


def _measure_level(args: Namespace, sweep: Sweep, series: Series, load: Load) -> None:
    title = f"{series.target.label}, {load}"
    done = count(1)
    with progress_bar(escape(title), shown=sys.stderr.isatty() and not args.disable_tqdm) as progress:
        level = uvloop.run(sweep.measure(series, load, lambda _: progress(next(done), len(sweep.jobs))))
    series.levels.append(level)
    print(f"{title}\n{result_table(level.figures, args.percentile_metrics, args.metric_percentiles)}\n", flush=True)


def _print_summary(servers: Sequence[Series], findings: Mapping[str, Sequence[Finding]]) -> None:
    figures = [level.figures for series in servers for level in series.levels]
    if len(figures) > 1:
        print(f"{summary_table(figures)}\n")
    for series in servers:
        label = series.target.label
        if label in findings:
            print(f"Findings for {label}\n{findings_text(findings[label])}")
            if series.unseen:
                print(f"The server's own counters are missing: {series.unseen}.")
            print(flush=True)
