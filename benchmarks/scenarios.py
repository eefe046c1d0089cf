"""What the races leave out: start-up, memory, many clients, smooth streams, other prompts and other sampling."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.race.sides import LlamaCpp, as_gguf
from benchmarks.serving import duration, run, send, serving
from headrace import LLM, SamplingParams
from headrace.bench.data.shapes import chat_jobs, intent_jobs
from headrace.bench.data.synthetic import words
from headrace.bench.figures import summarize
from headrace.bench.job import Job
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.text.chat_template import ChatTemplate
from headrace.text.encoder import Encoder
from tests.support.servers.peers import llama_server_program
from tests.support.servers.server import HEADRACE, REAL_MODEL

_desks = itertools.count(1000)


def headrace(args):
    return [*HEADRACE, "serve", args.model]


def new_intents(count):
    """Behind a system prompt that no server has seen."""
    tag = f"Desk {next(_desks)}. "
    return [job.opening_with(tag) for job in intent_jobs(count, seed=0)]


def requests_per_second(url, warm_up, jobs, clients):
    run(url, warm_up, clients)
    return round(len(jobs) / duration(run(url, jobs, clients)), 2)


def intent_rate(url, clients, requests):
    first, *jobs = new_intents(requests + 1)
    return requests_per_second(url, [first], jobs, clients)


def start(args):
    """Seconds until ready, and the memory of all processes after `intent` at 50 clients."""
    began = time.perf_counter()
    with serving(headrace(args)) as url:
        ready = time.perf_counter() - began
        intent_rate(url, 50, 100)
        pss = sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))
    return {"ready_s": round(ready, 2), "pss_mb": round(pss / 1e6)}


def clients(args):
    """Requests/s on `intent` by the number of clients: the median of three sweeps."""
    levels = (5, 10, 20, 30, 40, 50)
    with serving(headrace(args)) as url:
        sweeps = [[intent_rate(url, count, 100) for count in levels] for _ in range(3)]
    return dict(zip(levels, map(statistics.median, zip(*sweeps, strict=True)), strict=True))


def crowd(args):
    """Requests/s on `intent` at 500 clients, between two runs at 30, so that a steady drift of the machine cancels."""
    with serving(headrace(args)) as url:
        before, many, after = (intent_rate(url, *level) for level in ((30, 1000), (500, 2000), (30, 1000)))
    return {"30": [before, after], "500": many, "share": round(2 * many / (before + after), 3)}


def smooth(args):
    """Gaps in 64 streams, alone and while an 8,000-token prompt arrives with a short cached request behind it."""

    def gaps(outcomes):
        figures = summarize(outcomes, percentiles=(50, 99), goodput_ms={})
        return [round(figures["p50_itl_ms"], 1), round(figures["p99_itl_ms"], 1)]

    async def disturbed(url, delay):
        warm, short = new_intents(2)
        await send(url, [warm])
        streams = asyncio.create_task(send(url, chat_jobs(64, seed=1)))
        await asyncio.sleep(delay)
        long = asyncio.create_task(send(url, [Job.of(words(random.Random(0), 8000), 1)]))
        await asyncio.sleep(0.5)
        behind = await send(url, [short])
        return await streams, *await long, *behind

    with serving(headrace(args)) as url:
        alone = run(url, chat_jobs(64, seed=0))
        all_have_begun = max(outcome.ttft for outcome in alone)
        beside, long, behind = asyncio.run(disturbed(url, all_have_begun))
    return {
        "gap_p50_p99_ms": gaps(alone),
        "with_long_prompt": gaps(beside),
        "long_tokens": long.prompt_tokens,
        "long_ttft_s": round(long.ttft, 2),
        "short_ttft_s": round(behind.ttft, 2),
    }


def prompts(args):
    """Requests/s on `intent` with four system prompts in turn, each seen once before, against llama.cpp's best."""
    llama_cpp = LlamaCpp(args.llama_server or llama_server_program(), args.gguf or as_gguf(args.model))
    jobs = list(itertools.chain(*zip(*(new_intents(26) for _ in range(4)), strict=True)))

    def lap(command):
        with serving(command) as url:
            return requests_per_second(url, jobs[:4], jobs[4:], 50)

    def with_prompt_cache(slots):
        return llama_cpp.command(f"--parallel {slots} --ctx-size {slots * 1024} --no-kv-unified --cache-ram 2048")

    theirs = {slots: lap(with_prompt_cache(slots)) for slots in (1, 4)}
    ours = lap(headrace(args))
    return {"headrace": ours, "llama.cpp by slots": theirs, "ratio": round(ours / max(theirs.values()), 2)}


def sampling(args):
    """Tokens/s at temperature 0.7 with top_p 0.9, as a share of greedy: 64 streams, in alternating pairs."""
    llm = LLM(args.model, kv_cache_memory_bytes=768 << 20)
    conversations = [job.messages for job in chat_jobs(64, seed=0)]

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


def tokenising(args):
    """Milliseconds to tokenise one `intent` request, by the library alone and as the server does it."""
    assets = load_text_assets(locate(args.model))
    template, encoder = ChatTemplate(assets.chat_templates["default"], assets.special_tokens), Encoder(assets.tokenizer)
    texts = [template.render(job.messages) for job in intent_jobs(500, seed=0)]
    figures, results = {}, []
    for name, encode in {
        "library_ms": lambda text: assets.tokenizer.encode(text, add_special_tokens=False).ids,
        "headrace_ms": lambda text: encoder.encode(text, add_special_tokens=False),
    }.items():
        began = time.perf_counter()
        results.append([encode(text) for text in texts])
        figures[name] = round(1000 * (time.perf_counter() - began) / len(texts), 3)
    return figures | {"same_ids": results[0] == results[1]}


SCENARIOS = {each.__name__: each for each in (start, clients, crowd, smooth, prompts, sampling, tokenising)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--llama-server", type=Path, help="for `prompts`; default: the one that the races build")
    parser.add_argument("--gguf", type=Path, help="likewise, its model")
    args = parser.parse_args()
    for name in args.scenarios or SCENARIOS:
        print(json.dumps({"scenario": name, **SCENARIOS[name](args)}), flush=True)


if __name__ == "__main__":
    main()
