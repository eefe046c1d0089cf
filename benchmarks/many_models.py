"""What it costs to serve several models from one server.

cold:  the first token from a model that is on disk but not loaded, against a fresh server's start.
busy:  two models that are busy together, against the sum of their times alone.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import aiohttp
import psutil

COLD_TARGET = 1.5
BUSY_TARGET = 1.15


@contextmanager
def serving(*arguments):
    """Gives the server's address and its process, once it is ready."""
    command = [sys.executable, "-m", "headrace", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"^Serving .* at (http://[\d.]+:\d+)", line) for line in process.stderr)
            yield next(filter(None, lines))[1], psutil.Process(process.pid)
        finally:
            process.terminate()


async def complete(url, model, prompts, max_tokens):
    """The seconds until all prompts, sent at once, have their answers."""

    async def ask(prompt):
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": 0}
        async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
            assert (await reply.json())["usage"]["completion_tokens"] == max_tokens

    began = time.perf_counter()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
        await asyncio.gather(*map(ask, prompts))
    return time.perf_counter() - began


def cold(args):
    starts = []
    first_tokens = []
    for _ in range(args.rounds):
        began = time.perf_counter()
        with serving(args.first):
            starts.append(time.perf_counter() - began)
        with serving() as (url, _):
            first_tokens.append(asyncio.run(complete(url, args.first, ["Hello"], 1)))
    start = statistics.median(starts)
    first_token = statistics.median(first_tokens)
    return {"start_s": start, "first_token_s": first_token, "ratio": first_token / start, "target": COLD_TARGET}


def busy(args):
    def work(model, label):
        """No two prompts begin alike, so nothing is cached."""
        prompts = [f"{label} {number}. " + "Tell me about rivers. " * 20 for number in range(args.clients)]
        return complete(url, model, prompts, args.tokens)

    async def together(label):
        return max(await asyncio.gather(*(work(model, label) for model in models)))

    models = [args.first, args.second]
    ratios = []
    with serving(*models) as (url, front):
        asyncio.run(together("warming"))
        for number in range(args.rounds):
            alone = sum(asyncio.run(work(model, f"{number} alone")) for model in models)
            ratios.append(asyncio.run(together(f"{number} together")) / alone)
        resident = [engine.memory_info().rss >> 20 for engine in front.children()]
    return {"ratio": statistics.median(ratios), "target": BUSY_TARGET, "each_round": ratios, "engines_mib": resident}


PARTS = {"cold": cold, "busy": busy}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--first", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as `headrace list` names it")
    parser.add_argument("--second", default="openai-community/gpt2")
    parser.add_argument("--clients", type=int, default=8, help="of each model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    results = {name: part(args) for name, part in PARTS.items() if args.only in (None, name)}
    print(json.dumps(results, indent=2))
    sys.exit(any(result["ratio"] > result["target"] for result in results.values()))
