"""Measure a server under load."""

import json
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from datetime import date
from itertools import count
from pathlib import Path

import uvloop
from rich.markup import escape

from headrace.bench.clients.connect import with_model
from headrace.bench.data.tokens import estimate_tokens, token_counter
from headrace.bench.figures import Figures, details
from headrace.bench.job import BenchError
from headrace.bench.load import Load
from headrace.bench.plot import plot
from headrace.bench.printable import printable
from headrace.bench.report import report
from headrace.bench.sweep import Level, Series, Sweep
from headrace.bench.tables import findings_text, result_table, summary_table
from headrace.cli import bench_plan as plan
from headrace.cli.bench_flags import add_arguments
from headrace.findings.diagnose import diagnose
from headrace.findings.evidence import Finding
from headrace.process.progress import progress_bar
from headrace.server.listener import raise_file_limit

__all__ = ["add_arguments", "run"]

logger = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    """The status is 1 if a level had no success at all, and 130 after Ctrl-C."""
    _make_folders(args)
    raise_file_limit()
    count_tokens = token_counter(args.tokenizer) if args.tokenizer else estimate_tokens
    jobs = plan.jobs(args, count_tokens)
    goodput = dict(args.goodput)
    sweep = Sweep(jobs, args.seed, args.num_warmups, args.keep_cache, args.metric_percentiles, goodput, count_tokens)
    servers = [Series(uvloop.run(with_model(target))) for target in plan.targets(args)]

    try:
        _measure(args, sweep, servers)
        status = 0 if all(len(series.served) == len(series.levels) for series in servers) else 1
    except KeyboardInterrupt:
        logger.warning("Interrupted. The finished levels are kept.")
        status = 130

    diagnosed = [] if args.no_findings else [series for series in servers if series.served]
    findings = {series.target.label: diagnose(sweep.evidence(series)) for series in diagnosed}
    if levels := [level for series in servers for level in series.levels]:
        if len(levels) > 1:
            print(f"{summary_table([level.figures for level in levels])}\n")
        for label, found in findings.items():
            print(f"Findings for {label}\n{findings_text(found)}\n", flush=True)
        _save(args, levels, findings)
    return status


def _measure(args: Namespace, sweep: Sweep, servers: Sequence[Series]) -> None:
    # Servers take turns at each level, so that a machine's drift falls on them alike.
    for load in plan.loads(args):
        for series in servers:
            if not series.levels or series.served:  # one that has never answered is not asked again
                _measure_level(args, sweep, series, load)
    for series in servers:
        if not args.no_findings and series.served and sweep.evidence(series).prompt_share is None:
            series.probe = uvloop.run(sweep.probe(series.target))


def _measure_level(args: Namespace, sweep: Sweep, series: Series, load: Load) -> None:
    title, done = f"{series.target.label}, {load}", count(1)
    with progress_bar(escape(title), shown=sys.stderr.isatty()) as progress:
        level = uvloop.run(sweep.measure(series.target, load, lambda _: progress(next(done), len(sweep.jobs))))
    series.levels.append(level)
    print(f"{title}\n{result_table(level.figures, args.percentile_metrics, args.metric_percentiles)}\n", flush=True)


def _save(args: Namespace, levels: Sequence[Level], findings: dict[str, list[Finding]]) -> None:
    figures = [level.figures for level in levels]
    if _saves_json(args):
        shared = {"tokenizer_id": args.tokenizer, **dict(args.metadata)}
        results = [level.figures | shared | (details(level.outcomes) if args.save_detailed else {}) for level in levels]
        is_sweep = len(plan.loads(args)) * len(plan.targets(args)) > 1
        name = args.result_filename or _result_name(figures[0])
        _write(args.result_dir / name, json.dumps(results if is_sweep else results[0]))
    if args.plot:
        _write(args.plot, plot(figures))
    if args.report:
        data = args.dataset_path.name if args.dataset_path else f"the {plan.dataset_name(args)} shape"
        models = ", ".join(dict.fromkeys(each["model_id"] for each in figures))
        description = f"{figures[0]['num_prompts']} prompts a level from {data}, on {models}. {date.today()}."
        _write(args.report, report(printable(description), figures, findings))


def _saves_json(args: Namespace) -> bool:
    return bool(args.save_result or args.save_detailed or args.result_filename)


def _result_name(first: Figures) -> str:
    model = re.sub(r"[^\w.-]", "_", Path(first["model_id"]).name, flags=re.ASCII)[:100]  # the server may have named it
    return f"{first['backend']}-{first['request_rate']}qps-{model}-{first['date']}.json"


def _make_folders(args: Namespace) -> None:
    """Before the run, so that its results are not lost to a mistyped path."""
    results = args.result_dir / (args.result_filename or "result.json") if _saves_json(args) else None
    for path in filter(None, (args.report, args.plot, results)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BenchError(f"cannot write {path}: {error.strerror}") from None
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchError(f"cannot write {path}: it is a folder, or not writable")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None
    logger.info("Wrote %s", path)
