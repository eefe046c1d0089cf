"""What one client's demanding requests cost everybody else. Each scenario starts a server of its own.

python -m benchmarks.mixed_load deep_queue priority
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager

import aiohttp
import psutil

from headrace import AsyncEngineArgs, AsyncLLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 45
SHORT = "The capital of France is"
rng = random.Random(0)


def unique_prompt(tokens):
    return rng.choices(range(1000, 40_000), k=tokens)


class Server:
    def __init__(self, process, http):
        self._process = process
        self._http = http
        self.background = []

    def megabytes(self):
        """Of the front, the engine and their helpers."""
        processes = [self._process, *self._process.children(recursive=True)]
        return round(sum(process.memory_info().rss for process in processes) / 1e6)

    async def complete(self, prompt, key="a", **fields):
        """The status, and the seconds to the first token or to the refusal. It reads the reply to its end."""
        body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, "stream": True} | fields
        began = time.perf_counter()
        async with self._http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}) as reply:
            await reply.content.readany()
            seconds = time.perf_counter() - began
            await reply.read()
        return reply.status, round(seconds, 2)

    async def first_token_seconds(self, prompt=SHORT, **fields):
        try:
            status, seconds = await asyncio.wait_for(self.complete(prompt, **fields), PATIENCE_SECONDS)
        except asyncio.TimeoutError:
            return f"more than {PATIENCE_SECONDS}"
        return seconds if status == 200 else f"status {status}"

    def send(self, count, make_prompt, **fields):
        """Requests that nobody waits for."""
        tasks = [asyncio.create_task(self.complete(make_prompt(), **fields)) for _ in range(count)]
        self.background += tasks
        return tasks

    async def gauge(self, name):
        async with self._http.get("/metrics", headers={"authorization": "Bearer a"}) as reply:
            return float(re.search(rf"^vllm:num_requests_{name}\S* (\S+)", await reply.text(), re.MULTILINE)[1])

    async def until(self, name, count):
        while await self.gauge(name) < count:
            await asyncio.sleep(0.2)

    async def longest_gap_during(self, tasks):
        """Of one stream beside these requests, in seconds."""
        body = {"prompt": SHORT, "max_tokens": 8000, "ignore_eos": True, "stream": True}
        longest = 0.0
        async with self._http.post("/v1/completions", json=body) as reply:
            last = time.perf_counter()
            async for _ in reply.content.iter_any():
                longest = max(longest, time.perf_counter() - last)
                last = time.perf_counter()
                if all(task.done() for task in tasks):
                    break
        return round(longest, 2)


@asynccontextmanager
async def serving(*flags):
    command = [sys.executable, "-m", "headrace", "serve", MODEL, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            start_line = next(line for line in process.stderr if line.startswith("Serving"))
            url = re.search(r"http://[\d.]+:\d+", start_line)[0]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
                server = Server(psutil.Process(process.pid), http)
                await server.complete(SHORT)
                yield server
                for task in server.background:
                    task.cancel()
                await asyncio.gather(*server.background, return_exceptions=True)
        finally:
            process.kill()


async def deep_queue():
    """A short prompt behind waiting ones of 750 tokens."""
    figures = {}
    for depth in (100, 400, 2000):
        async with serving() as server:
            server.send(depth, lambda: unique_prompt(750))
            await server.until("waiting", 0.9 * depth)
            figures[f"first_token_s_behind_{depth}"] = await server.first_token_seconds()
    return figures


async def tenants():
    """One key floods a small queue at the best priority, and another sends one request."""
    async with serving("--api-key", "a", "b", "--max-num-queued-reqs", 100) as server:
        server.send(130, lambda: unique_prompt(750), priority=-1000, max_tokens=100)
        await server.until("waiting", 90)
        return {"first_token_s": await server.first_token_seconds(key="b")}


async def target():
    """Under a target of 2 s with 8 slots, 40 answers of one word and then 32 of 250 tokens."""
    async with serving("--max-ttft", 2, "--max-num-seqs", 8) as server:
        for _ in range(40):
            await server.complete(SHORT, max_tokens=250, stop=" ")
        results = await asyncio.gather(*server.send(32, lambda: unique_prompt(30), max_tokens=250))
    served = [seconds for status, seconds in results if status == 200]
    refused = [seconds for status, seconds in results if status == 503]
    return {
        "served": len(served),
        "latest_first_token_s": max(served),
        "refused": len(refused),
        "latest_refusal_s": max(refused, default=None),
    }


async def streams():
    """A prompt of 750 tokens beside 250 streams."""
    async with serving() as server:
        server.send(250, lambda: unique_prompt(2), max_tokens=2000)
        await server.until("running", 250)
        return {"first_token_s": await server.first_token_seconds(unique_prompt(750))}


async def priority():
    """A better priority, while two requests with 128 choices hold every slot."""
    async with serving() as server:
        server.send(2, lambda: SHORT, n=128, max_tokens=2000)
        await server.until("running", 256)
        return {"first_token_s": await server.first_token_seconds(priority=-10)}


async def choices():
    """200 waiting requests with a prompt of 7,000 tokens, with one choice each and with 128."""
    figures = {}
    for count in (1, 128):
        async with serving() as server:
            before = server.megabytes()
            server.send(200, lambda: unique_prompt(7000), n=count)
            await server.until("waiting", 198 * count)
            figures[f"added_mb_with_{count}"] = server.megabytes() - before
    return figures


async def logprobs():
    """A stream beside a whole reply of 32 choices, 500 tokens and 20 alternatives."""
    async with serving() as server:
        tasks = server.send(1, lambda: SHORT, n=32, max_tokens=500, logprobs=20, stream=False)
        return {"longest_gap_s": await server.longest_gap_during(tasks)}


async def long_prompts():
    """Eight prompts of 990,000 Chinese characters, far past the context, and a short one."""
    texts = ["".join(map(chr, rng.choices(range(0x4E00, 0x9FA0), k=990_000))) for _ in range(8)]
    async with serving() as server:
        tasks = server.send(8, texts.pop)
        await asyncio.sleep(0.2)
        beside = await server.first_token_seconds(SHORT * 10)
        results = await asyncio.gather(*tasks)
        assert {status for status, _ in results} == {400}, results
        return {"latest_refusal_s": max(seconds for _, seconds in results), "first_token_s": beside}


async def long_regex():
    """A stream beside the regex a{100000} with 128 choices; then the memory that ten larger ones leave."""
    async with serving() as server:
        await server.complete(SHORT, structured_outputs={"regex": "b"})
        tasks = server.send(1, lambda: SHORT, n=128, structured_outputs={"regex": "a{100000}"})
        gap = await server.longest_gap_during(tasks)
        before = server.megabytes()
        for extra in range(10):
            await server.complete(SHORT, structured_outputs={"regex": f"a{{{1_000_000 + extra}}}"})
        return {"longest_gap_s": gap, "added_mb": server.megabytes() - before}


async def slow_schemas():
    """An ordinary schema, after six with 2,000 patterns each whose clients have left."""

    def slow_schema(number):
        return {"type": "object", "patternProperties": {f"^{number}x{at}y.*$": {} for at in range(2000)}}

    async with serving() as server:
        for number in range(6):
            server.send(1, lambda: SHORT, structured_outputs={"json": slow_schema(number)})
        await asyncio.sleep(1)
        for task in server.background:
            task.cancel()
        return {"first_token_s": await server.first_token_seconds(structured_outputs={"json": {"type": "boolean"}})}


async def cancelling():
    """Seconds to cancel queued prompts, newest first."""
    figures = {}
    llm = AsyncLLM(AsyncEngineArgs(model=MODEL))
    for count in (4000, 48_000):
        for number in range(count):
            prompt = {"prompt_token_ids": unique_prompt(20)}
            await llm.add_request(str(number), prompt, SamplingParams(max_tokens=4000), refusable=False)
        while llm.stats.waiting < count - 300:
            await asyncio.sleep(0.05)
        began = time.perf_counter()
        await llm.abort(map(str, reversed(range(count))))
        while llm.stats.waiting or llm.stats.running:
            await asyncio.sleep(0.01)
        figures[f"seconds_for_{count}"] = round(time.perf_counter() - began, 2)
    llm.shutdown()
    return figures


SCENARIOS = {
    run.__name__: run
    for run in (
        deep_queue,
        tenants,
        target,
        streams,
        priority,
        choices,
        logprobs,
        long_prompts,
        long_regex,
        slow_schemas,
        cancelling,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; default: all")
    for name in parser.parse_args().scenarios or SCENARIOS:
        print(json.dumps({"scenario": name, **asyncio.run(SCENARIOS[name]())}), flush=True)
