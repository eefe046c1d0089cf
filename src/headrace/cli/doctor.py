"""Find out why a server is slow."""

import argparse
import asyncio
import math

from headrace.bench.clients.address import base_url, request_headers
from headrace.bench.job import BenchError
from headrace.bench.scrape import scrape
from headrace.bench.tables import findings_text
from headrace.findings.diagnose import FEWEST_REQUESTS, diagnose_server, has_enough_requests
from headrace.findings.evidence import Evidence, about
from headrace.metrics.snapshot import Snapshot

_FEW_PROMPTS = (
    "Too few prompts were sampled to judge their prefixes. Only this key's count, and none with a cache_salt."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help="default: %(default)s")
    add("--seconds", type=float, metavar="S", help="judge the next S seconds, and not all since the server's start")
    add("--api-key", metavar="KEY", help="the operator's (default: $OPENAI_API_KEY, if URL is $OPENAI_BASE_URL)")


def run(args: argparse.Namespace) -> None:
    if args.seconds is not None and not 0 <= args.seconds < math.inf:
        raise BenchError(f"--seconds must be a number of seconds, not {args.seconds}")
    url = base_url(args.url)
    before, after = asyncio.run(_watch(url, request_headers(url, args.api_key), args.seconds))
    evidence = after.evidence_since(before)
    findings = diagnose_server(evidence)
    period = f"in {args.seconds:g} s" if args.seconds else "since the server started"
    for name, model in evidence.each_model.items():
        print(about(name, _traffic(model, period)))
    judged = {name: model for name, model in evidence.each_model.items() if has_enough_requests(model)}
    if judged or findings:
        print(f"\n{findings_text(findings)}")
    if judged and not any(model.diagnostics for model in after.models.values()):
        print("Prefixes were not examined: only headrace samples them.")
        return
    for name, model in judged.items():
        if len(model.prefixes) < FEWEST_REQUESTS:
            print(about(name, _FEW_PROMPTS))


def _traffic(model: Evidence, period: str) -> str:
    counters = model.counters
    if not counters or not has_enough_requests(model):
        return f"{model.requests:.0f} requests {period} are too few to judge by. `headrace bench` can send some."
    return (
        f"{counters.requests:,.0f} requests {period}: {counters.prompt_tokens:,.0f} tokens in "
        f"({model.cached_share:.0%} cached) and {counters.generation_tokens:,.0f} out."
    )


async def _watch(url: str, headers: dict[str, str], seconds: float | None) -> tuple[Snapshot, Snapshot]:
    first = await scrape(url, headers)
    if not seconds:
        return Snapshot(), first
    await asyncio.sleep(seconds)
    return first, await scrape(url, headers)
