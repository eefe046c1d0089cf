"""What the races leave out: start-up, memory, many clients, smooth streams, other prompts and other sampling.

Needs the reference workloads (load.py and race.py), and llama.cpp as they build it for `prompts`.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import aiohttp
import psutil

from headrace import LLM, SamplingParams
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.text.chat_template import ChatTemplate
from headrace.text.encoder import Encoder


def start():
    """Seconds until ready, and the memory of all processes after `intent` at 50 clients."""
    began = time.perf_counter()
    with race.serving(serve) as url:
        ready = time.perf_counter() - began
        figures = load.measure(url, None, load.intent(101), 50)
        pss = sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))
    return {"ready_s": round(ready, 2), "pss_mb": round(pss / 1e6), "failed": figures["failed"]}


def intent_rate(url, clients, requests):
    figures = load.measure(url, None, load.intent(requests + 1), clients)
    assert not figures["failed"], figures
    return figures["requests_per_s"]


def clients():
    """Requests/s on `intent` by the number of clients: the median of three sweeps."""
    levels = (5, 10, 20, 30, 40, 50)
    with race.serving(serve) as url:
        sweeps = [[intent_rate(url, count, 100) for count in levels] for _ in range(3)]
    return dict(zip(levels, map(statistics.median, zip(*sweeps, strict=True)), strict=True))


def crowd():
    """Requests/s on `intent` at 500 clients, between two runs at 30, so that a steady drift of the machine cancels."""
    with race.serving(serve) as url:
        before, many, after = (intent_rate(url, *run) for run in ((30, 1000), (500, 2000), (30, 1000)))
    return {"30": [before, after], "500": many, "share": round(2 * many / (before + after), 3)}


def smooth():
    """Gaps in 64 streams, alone and while an 8,000-token prompt arrives with a short cached request behind it."""

    async def disturbed(url):
        async with aiohttp.ClientSession(url) as http:
            warm, short = load.intent(2)
            await load.send(http, model, warm)
            streams = asyncio.create_task(load.run(url, model, load.chat(64), 64))
            await asyncio.sleep(6)
            text = load.passages(1, 6400)[0]
            long = asyncio.create_task(load.send(http, model, load.Job(load.turns(load.nonce(), text), 1)))
            await asyncio.sleep(0.5)
            behind = await load.send(http, model, short)
            return load.summarise(*await streams), await long, behind

    with race.serving(serve) as url:
        alone = load.measure(url, None, load.chat(65), 64)
        beside, long, behind = asyncio.run(disturbed(url))
    return {
        "gap_p50_p99_ms": [alone["itl_p50_ms"], alone["itl_p99_ms"]],
        "with_long_prompt": [beside["itl_p50_ms"], beside["itl_p99_ms"]],
        "long_tokens": long.usage["prompt_tokens"],
        "long_ttft_s": round(long.arrivals[0] - long.sent, 2),
        "short_ttft_s": round(behind.arrivals[0] - behind.sent, 2),
    }


def prompts():
    """Requests/s on `intent` with four system prompts in turn, each seen once before, against llama.cpp's best."""

    def lap(command):
        jobs = list(itertools.chain(*zip(*(load.intent(26) for _ in range(4)), strict=True)))
        with race.serving(command) as url:
            return load.measure(url, None, jobs, 50, warm_up=4)["requests_per_s"]

    # The last flag replaces `-cram 0`, which turns its prompt cache off.
    theirs = {slots: lap([*race.llama_cpp("135M", slots), "-cram", "2048"]) for slots in (1, 4)}
    ours = lap(serve)
    return {"headrace": ours, "llama.cpp by slots": theirs, "ratio": round(ours / max(theirs.values()), 2)}


def sampling():
    """Tokens/s at temperature 0.7 with top_p 0.9, as a share of greedy: 64 streams, in alternating pairs."""
    llm = LLM(model, kv_cache_memory_bytes=768 << 20)
    conversations = [job.messages for job in load.chat(64)]

    def seconds(**settings):
        began = time.perf_counter()
        llm.chat(conversations, SamplingParams(max_tokens=60, ignore_eos=True, **settings), use_tqdm=False)
        return time.perf_counter() - began

    # Cache the prompts, so that only generation is timed, and fill the KV cache. Until it is full, new answers pay
    # for touching its memory, and repeated greedy ones do not.
    for _ in range(5):
        seconds(temperature=0.7)
    shares = [round(seconds(temperature=0) / seconds(temperature=0.7, top_p=0.9), 3) for _ in range(7)]
    return {"share": statistics.median(shares), "pairs": shares}


def tokenising():
    """Milliseconds to tokenise one `intent` request, by the library alone and as the server does it."""
    assets = load_text_assets(locate(model))
    template, encoder = ChatTemplate(assets.chat_templates["default"], assets.special_tokens), Encoder(assets.tokenizer)
    texts = [template.render(job.messages) for job in load.intent(500)]
    figures, results = {}, []
    for name, encode in {
        "library_ms": lambda text: assets.tokenizer.encode(text, add_special_tokens=False).ids,
        "headrace_ms": lambda text: encoder.encode(text, add_special_tokens=False),
    }.items():
        began = time.perf_counter()
        results.append([encode(text) for text in texts])
        figures[name] = round(1000 * (time.perf_counter() - began) / len(texts), 3)
    return figures | {"same_ids": results[0] == results[1]}


SCENARIOS = {run.__name__: run for run in (start, clients, crowd, smooth, prompts, sampling, tokenising)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, help="the folder of load.py and race.py")
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    sys.path.insert(0, str(args.workloads))
    load, race = importlib.import_module("load"), importlib.import_module("race")
    model, serve = args.model, [sys.executable, "-m", "headrace", "serve", args.model]
    for name in args.scenarios or SCENARIOS:
        print(json.dumps({"scenario": name, **SCENARIOS[name]()}), flush=True)
