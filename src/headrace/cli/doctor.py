"""Find out why a server is slow."""

import argparse
import asyncio
import math

from headrace.bench.clients.address import base_url, request_headers
from headrace.bench.job import BenchError
from headrace.bench.scrape import scrape
from headrace.bench.tables import findings_text
from headrace.findings.diagnose import FEWEST_REQUESTS, diagnose_server, has_enough_requests
from headrace.metrics.snapshot import Snapshot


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
    counters = evidence.counters
    period = f"in {args.seconds:g} s" if args.seconds else "since the server started"
    if not counters or not has_enough_requests(evidence):
        requests = counters.requests if counters else 0
        if findings:
            print(findings_text(findings), end="\n\n")
        print(f"{requests:.0f} requests {period} are too few to judge by. `headrace bench` can send some.")
        return
    print(
        f"{counters.requests:,.0f} requests {period}: {counters.prompt_tokens:,.0f} tokens in "
        f"({evidence.cached_share:.0%} cached) and {counters.generation_tokens:,.0f} out.\n"
    )
    print(findings_text(findings))
    if after.diagnostics is None:
        print("Prefixes were not examined: only headrace samples them.")
    elif len(evidence.prefixes) < FEWEST_REQUESTS:
        print(
            "Too few prompts were sampled to judge their prefixes. Only this key's count, and none with a cache_salt."
        )


async def _watch(url: str, headers: dict[str, str], seconds: float | None) -> tuple[Snapshot, Snapshot]:
    first = await scrape(url, headers)
    if not seconds:
        return Snapshot(), first
    await asyncio.sleep(seconds)
    return first, await scrape(url, headers)
