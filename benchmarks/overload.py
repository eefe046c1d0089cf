"""What `--max-ttft` does when a server is offered three times its capacity.

The peak is that of a server without the flag and with a fixed number of clients, before each round of overload and
after it, since a machine's speed drifts. A share of the peak is the median of the rounds.
Throughput is in tokens that were computed, since short requests are admitted more often than long ones.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import time
import urllib.request
from urllib.parse import urlsplit

import uvloop

from benchmarks.race.races import RACES
from benchmarks.serving import serving
from tests.support.servers.server import HEADRACE, REAL_MODEL

WORKLOADS = ("intent", "cold", "chat")
SETTLING = 0.25  # the share of a run that its throughput leaves out


def requests_of(workload):
    """Without end, and no two alike. Bare bytes, so that the clients take little from the server's cores."""
    for number, job in enumerate(itertools.cycle(RACES[workload].make_jobs(3000, 0))):
        *system, user = job.messages
        messages = [*system, user | {"content": f"{number} {user['content']}"}]
        fields = {"messages": messages, "max_tokens": job.max_tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps(fields | {"stream": True}).encode()
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        yield f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


class Run:
    def __init__(self, url, requests):
        self.url, self.requests = url, requests
        self.waits, self.refusals = [], []  # seconds to the first token, and to the 503
        self.unanswered = 0
        self.draws = random.Random(0)

    async def send(self):
        request, began = next(self.requests), time.perf_counter()
        self.unanswered += 1
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.url).port)
        try:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            if refused := head.startswith(b"HTTP/1.1 503"):
                assert b"retry-after" in head, head
            else:
                await reader.readuntil(b'"choices"')
            (self.refusals if refused else self.waits).append(time.perf_counter() - began)
            self.unanswered -= 1
            rest = await reader.read()
            assert refused or b'"finish_reason":"length"' in rest, rest
        finally:
            writer.close()

    async def closed_loop(self, clients):
        async def client():
            while True:
                await self.send()

        await asyncio.gather(*(client() for _ in range(clients)))

    async def poisson(self, rate, seconds):
        """Ends once every request has had its first token or its refusal."""
        tasks, due = [], time.perf_counter()
        end = due + seconds
        try:
            while (due := due + self.draws.expovariate(rate)) < end:
                await asyncio.sleep(due - time.perf_counter())
                tasks.append(asyncio.create_task(self.send()))
            await asyncio.sleep(0)
            while self.unanswered:
                await asyncio.sleep(0.1)
                for task in filter(asyncio.Task.done, tasks):
                    task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def rates(self, seconds):
        """Tokens a second, as the server counts them: uncached in prompts, and generated."""
        await asyncio.sleep(SETTLING * seconds)
        before = await asyncio.to_thread(self._counters)
        await asyncio.sleep((1 - SETTLING) * seconds)
        elapsed, *tokens = (new - old for new, old in zip(await asyncio.to_thread(self._counters), before, strict=True))
        return [count / elapsed for count in tokens]

    def _counters(self):
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            page = reply.read().decode()
        prompt, cached, generated = (
            float(re.search(rf"^vllm:{name}_total\S* (\S+)", page, re.MULTILINE)[1])
            for name in ("prompt_tokens", "prompt_tokens_cached", "generation_tokens")
        )
        return time.perf_counter(), prompt - cached, generated


async def measure(workload, plain_url, guarded_url):
    requests = requests_of(workload)
    for url in (plain_url, guarded_url):  # as a long-running server is found: with any shared prefix cached
        await Run(url, requests).send()

    async def peak():
        run = Run(plain_url, requests)
        clients = asyncio.create_task(run.closed_loop(RACES[workload].clients))
        rates = await run.rates(args.seconds / 2)
        assert not clients.done(), clients.exception()
        clients.cancel()
        await asyncio.sleep(1)
        return rates

    run, before, shares, generated_shares = Run(guarded_url, requests), await peak(), [], []
    for _ in range(args.rounds):
        capacity = before[1] / RACES[workload].jobs[0].max_tokens
        rates, _ = await asyncio.gather(run.rates(args.seconds), run.poisson(3 * capacity, args.seconds))
        await asyncio.sleep(1)
        after = await peak()
        shares.append(2 * sum(rates) / sum(before + after))
        generated_shares.append(2 * rates[1] / (before[1] + after[1]))
        before = after
    waits = sorted(run.waits)
    return {
        "workload": workload,
        "admitted": len(waits),
        "refused": len(run.refusals),
        "share_of_peak": round(statistics.median(shares), 3),
        "each_round": [round(share, 2) for share in shares],
        "generated_share_of_peak": round(statistics.median(generated_shares), 3),
        "share_in_time": round(sum(wait <= args.max_ttft for wait in waits) / len(waits), 3),
        "ttft_p50_p95_max_s": [round(waits[int(share * (len(waits) - 1))], 2) for share in (0.5, 0.95, 1)],
        "refusal_p50_ms": round(1000 * statistics.median(run.refusals or [0])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--max-ttft", type=float, default=2)
    parser.add_argument("--seconds", type=float, default=30, help="of overload; each peak takes half as long")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    serve = [*HEADRACE, "serve", args.model]
    with serving(serve) as plain, serving([*serve, "--max-ttft", str(args.max_ttft)]) as guarded:
        for name in args.names or WORKLOADS:
            print(json.dumps(uvloop.run(measure(name, plain, guarded))), flush=True)
