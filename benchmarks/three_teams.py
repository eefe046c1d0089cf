"""One server for three teams: intents, chat, and a bulk job that floods it at the best priority that it may ask for.

    python -m benchmarks.three_teams

The other two must never be refused, and their P95 first token must stay within 3 times that without the flood. Total
throughput, in tokens computed, must keep 90% of what the flood gets alone. There is a flood of long prompts and one of
long answers. Then tenants with shares of 1, 2 and 4 must get the work in that ratio, and the usage in /metrics must be
what their clients were told. Each run has a new server. It all takes under four minutes.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers.server import REAL_MODEL, ROOT, serve_command

WORDS = (ROOT / "tests/data/prose.txt").read_text().split()
INSTRUCTION = "Name the intent of the message. " + " ".join(WORDS[:250])
BEST_PRIORITY = -1000
FLOOD_CLIENTS = 128
SHARE_CLIENTS = 32
SETTLING = 0.15  # the share of a run that its throughput leaves out
SHARES = {"one": 1, "two": 2, "four": 4}
TENANTS = {
    "operator": {"operator": True},
    "intents": {},
    "chat": {},
    "bulk": {"priorities": [BEST_PRIORITY, 0], "max_waiting": 96},
    **{name: {"share": share} for name, share in SHARES.items()},
}


def message(draws, least_words, most_words):
    return {"role": "user", "content": " ".join(draws.choices(WORDS, k=draws.randint(least_words, most_words)))}


def intent(draws):
    return {"messages": [{"role": "system", "content": INSTRUCTION}, message(draws, 5, 25)], "max_tokens": 5}


def chat(draws):
    return {"messages": [message(draws, 20, 60)], "max_tokens": draws.randint(20, 60)}


def document(draws):
    return {"messages": [message(draws, 250, 350)], "max_tokens": 8, "priority": BEST_PRIORITY}


def story(draws):
    return {"messages": [message(draws, 3, 6)], "max_tokens": draws.randint(100, 200), "priority": BEST_PRIORITY}


LIGHT = {"intents": (intent, 3), "chat": (chat, 1)}  # with their requests a second
FLOODS = {"long prompts": document, "long answers": story}


class Run:
    """Each tenant's key is its name."""

    def __init__(self, session):
        self.session = session
        self.waits = defaultdict(list)
        self.told = defaultdict(Counter)
        self.is_ending = False

    async def ask(self, tenant, body, stream=False):
        """Gives the seconds to wait if it is refused."""
        body = body | {"temperature": 0, "ignore_eos": True}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        began = time.perf_counter()
        async with self.session.post("/v1/chat/completions", json=body, headers=bearer(tenant)) as response:
            if response.status in (429, 503):
                self.told[tenant]["refusals"] += 1
                return int(response.headers["retry-after"])
            response.raise_for_status()
            if stream:
                await response.content.readline()  # the first event comes with the first token
                self.waits[tenant].append(time.perf_counter() - began)
                *_, last, _done = (await response.content.read()).strip().split(b"\n\n")
                usage = json.loads(last.removeprefix(b"data: "))["usage"]
            else:
                usage = (await response.json())["usage"]
        self.told[tenant].update(
            requests=1,
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            generation_tokens=usage["completion_tokens"],
        )
        return 0

    async def trickle(self, tenant, seconds):
        """Poisson arrivals, which are the same in every run."""
        workload, rate = LIGHT[tenant]
        draws = random.Random(tenant)
        due = time.perf_counter()
        end = due + seconds
        tasks = []
        while due < end:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self.ask(tenant, workload(draws), stream=True)))
            due += draws.expovariate(rate)
        await asyncio.gather(*tasks)

    async def flood(self, tenant, workload, clients):
        draws = random.Random(tenant)

        async def client():
            while not self.is_ending:
                await asyncio.sleep(await self.ask(tenant, workload(draws)))

        await asyncio.gather(*(client() for _ in range(clients)))

    async def counters(self):
        """By name and tenant."""
        async with self.session.get("/metrics", headers=bearer("operator")) as response:
            families = text_string_to_metric_families(await response.text())
        values = Counter()
        for sample in (sample for family in families for sample in family.samples):
            values[sample.name, sample.labels.get("tenant")] += sample.value
        return values

    async def rates(self, seconds):
        """Of the counters, over the rest of a run once it has settled."""
        await asyncio.sleep(SETTLING * seconds)
        before = await self.counters()
        began = time.perf_counter()
        await asyncio.sleep((1 - SETTLING) * seconds)
        after = await self.counters()
        elapsed = time.perf_counter() - began
        return {key: (value - before[key]) / elapsed for key, value in after.items()}

    def p95(self, tenant):
        return statistics.quantiles(self.waits[tenant], n=20, method="inclusive")[-1]


def bearer(tenant):
    return {"authorization": f"Bearer {tenant}"}


@asynccontextmanager
async def new_run(model):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tenants.yaml")
        tenants = {name: fields | {"keys": [name]} for name, fields in TENANTS.items()}
        file.write_text(json.dumps({"version": 1, "tenants": tenants}))
        with serve_command(model, "--tenants", file, "--shutdown-timeout", 0) as server:
            async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
                yield Run(session)


async def measure(model, seconds, flood=None, light=()):
    """The run, and the tokens that were computed a second."""
    async with new_run(model) as run:
        for tenant in light:  # as on a server that has been up for a while
            workload, _ = LIGHT[tenant]
            await run.ask(tenant, workload(random.Random(0)))
        flooding = asyncio.create_task(run.flood("bulk", flood, FLOOD_CLIENTS if flood else 0))
        try:
            await asyncio.sleep(1)
            rates, *_ = await asyncio.gather(run.rates(seconds), *(run.trickle(tenant, seconds) for tenant in light))
            if flooding.done():
                flooding.result()
        finally:
            flooding.cancel()
            await asyncio.wait([flooding])
    return run, rates["vllm:iteration_tokens_total_sum", None]


def verdict(holds, figures):
    print(f"{'ok    ' if holds else 'MISSED'} {figures}", flush=True)
    return holds


async def floods(model, seconds):
    calm, _ = await measure(model, seconds, light=LIGHT)
    verdicts = []
    for name, flood in FLOODS.items():
        _, peak = await measure(model, seconds / 2, flood)
        mixed, throughput = await measure(model, seconds, flood, LIGHT)
        print(f"A flood of {name}, refused {mixed.told['bulk']['refusals']} times:")
        for tenant in LIGHT:
            refused = mixed.told[tenant]["refusals"]
            ratio = mixed.p95(tenant) / calm.p95(tenant)
            waits = f"{1000 * mixed.p95(tenant):.0f} ms against {1000 * calm.p95(tenant):.0f} ms ({ratio:.2f} times)"
            figures = f"{tenant}: {len(mixed.waits[tenant])} answered, {refused} refused, P95 first token {waits}"
            verdicts.append(verdict(not refused and ratio <= 3, figures))
        figures = f"throughput: {throughput:.0f} tokens/s against {peak:.0f} ({throughput / peak:.0%})"
        verdicts.append(verdict(throughput >= 0.9 * peak, figures))
    return all(verdicts)


async def shares(model, seconds):
    async with new_run(model) as run:
        flooding = asyncio.gather(*(run.flood(tenant, chat, SHARE_CLIENTS) for tenant in SHARES))
        rates = await run.rates(seconds)
        run.is_ending = True
        await flooding
        counters = await run.counters()

    def figure(values, name, tenant):
        return values[f"headrace:tenant_{name}_total", tenant]

    work = {}
    for tenant in SHARES:
        uncached = figure(rates, "prompt_tokens", tenant) - figure(rates, "cached_tokens", tenant)
        work[tenant] = uncached + figure(rates, "generation_tokens", tenant)
    print("Shares of 1, 2 and 4:")
    verdicts = []
    for tenant, share in SHARES.items():
        part = sum(SHARES.values()) * work[tenant] / sum(work.values())
        verdicts.append(verdict(abs(part / share - 1) <= 0.1, f"{tenant}: {work[tenant]:.0f} tokens/s, or {part:.2f}"))
        told = dict(run.told[tenant])
        counted = {name: int(figure(counters, name, tenant)) for name in told}
        verdicts.append(verdict(bool(told) and counted == told, f"{tenant}: told {told}, counted {counted}"))
    return all(verdicts)


PARTS = {"floods": floods, "shares": shares}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--seconds", type=float, default=36, help="of a run (default: %(default)s)")
    args = parser.parse_args()
    verdicts = [uvloop.run(part(args.model, args.seconds)) for name, part in PARTS.items() if args.only in (None, name)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
