"""What each protocol costs, with 64 streams at once. Run it from the repository's root:

    python -m benchmarks.delivery engine --paths openai openai:whole triton-grpc inside-grpc
    python -m benchmarks.delivery paced

`engine` runs the chat workload (about 234 tokens in and 239 out) and prints each path's share of `LLM.generate`'s
tokens/s. A path streams, unless its name ends in `:whole`. Runs of `LLM.generate` and of a path alternate. The path
gets the prompts of the run before it and must give the same texts. Its time is compared with the mean of the two runs
around it, so that a steady drift of the machine cancels. The client shares the machine, so its CPU time, divided by the
cores, is taken off the path's time.

`paced` replaces the model by a back end that gives each stream a token every 3 ms, and never makes up for a late
step. There the client runs at the lowest priority, so that it takes no core from the server that it measures. The
paths take turns, and the last table has the median CPU time that each costs the server for a token.
"""

import argparse
import itertools
import os
import secrets
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from benchmarks import delivery_clients as clients
from benchmarks.paced_backend import STEP_SECONDS
from headrace import LLM, AsyncEngineArgs, RequestOutput, SamplingParams
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.text.chat_format import ChatFormat
from tests.support.servers.server import REAL_MODEL, ROOT, free_port, serve_command
from tests.support.servers.triton import add_model, pool_size_flag, real_triton

CLIENTS = {
    "openai": clients.OpenAI(),
    "responses": clients.Responses(),
    "anthropic": clients.Anthropic(),
    "triton-http": clients.TritonHttp(),
    "triton-grpc": clients.TritonGrpc(),
    "inside-http": clients.TritonHttp(),  # these two in a real Triton
    "inside-grpc": clients.TritonGrpc(),
    "ollama": clients.Ollama(),
    "fastchat": clients.FastChat(),
}
WHOLE = ":whole"
PATHS = {
    # Ollama and FastChat cannot ignore EOS, so a real model would end their answers early.
    "engine": [name + form for name in CLIENTS if name not in ("ollama", "fastchat") for form in ("", WHOLE)],
    "paced": list(CLIENTS),
}
CORES = len(os.sched_getaffinity(0))
PASSAGE_WORDS = 164


class Run(NamedTuple):
    seconds: float
    client_cpu: float
    server_cpu: float  # of all its processes but the engine's
    engine_cpu: float
    messages: int
    arrivals: list[list[float]]


class Direct(NamedTuple):
    """A run of `LLM.generate`."""

    jobs: list[clients.Job]
    outputs: list[RequestOutput]
    seconds: float


class Pair(NamedTuple):
    direct_seconds: float  # what `LLM.generate` would have taken at the time of the run
    run: Run

    @property
    def share(self):
        return self.direct_seconds / (self.run.seconds - self.run.client_cpu / CORES)


class Workload:
    def __init__(self, args):
        assets = load_text_assets(locate(args.model))
        self._chat = ChatFormat(assets.chat_templates, assets.special_tokens, AsyncEngineArgs(model=args.model))
        words = itertools.cycle(args.text.read_text().replace("<unk> ", "").split())
        self._passages = [" ".join(itertools.islice(words, PASSAGE_WORDS)) for _ in range(args.streams)]

    def jobs(self, tokens, count=None):
        """Each opens with a new word, so that nothing is cached from an earlier run."""
        jobs = []
        for passage in self._passages[:count]:
            ask = f"Write a long, detailed essay that develops this passage: {passage}"
            messages = [{"role": "system", "content": f"{secrets.token_hex(3)}."}, {"role": "user", "content": ask}]
            jobs.append(clients.Job(messages, self._chat.render(messages), tokens))
        return jobs


def start_servers(paths, settings, triton_threads, stack):
    """The server of each path. Both kinds read the same model repository."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    add_model(scratch / "models", clients.MODEL, settings)
    inside = own = None
    if any(path.startswith("inside") for path in paths):
        inside = stack.enter_context(real_triton(scratch / "models", scratch, pool_size_flag(triton_threads)))
    if not all(path.startswith("inside") for path in paths):
        port = free_port()
        own = stack.enter_context(serve_command("--model-repository", scratch / "models", "--grpc-port", port))
        own.grpc_address = f"127.0.0.1:{port}"
        own.request("GET", "/health")
    return {path: inside if path.startswith("inside") else own for path in paths}


def cpu_seconds(server):
    """Of the server's processes but the engine's, and of the engine's."""
    parent, seconds = psutil.Process(server.process.pid), [0.0, 0.0]
    for process in (parent, *parent.children(recursive=True)):
        seconds["headrace.engine" in process.cmdline()] += sum(process.cpu_times()[:2])
    return seconds


def run_path(path, server, jobs, outputs=None):
    """`outputs` are those of `LLM.generate` for the same jobs."""
    client, stream = CLIENTS[path.removesuffix(WHOLE)], not path.endswith(WHOLE)
    their_cpu, our_cpu, start = cpu_seconds(server), time.process_time(), time.perf_counter()
    replies = uvloop.run(client.run(server, jobs, stream))
    seconds, our_cpu = time.perf_counter() - start, time.process_time() - our_cpu
    messages = list(map(client.messages, replies))
    if outputs and list(map(client.text, messages)) != [output.outputs[0].text for output in outputs]:
        raise SystemExit(f"{path} gave other texts than LLM.generate")
    their_cpu = [after - before for after, before in zip(cpu_seconds(server), their_cpu, strict=True)]
    return Run(seconds, our_cpu, *their_cpu, sum(map(len, messages)), [r.times for r in replies])


def generate(llm, jobs):
    return llm.generate([job.prompt for job in jobs], SamplingParams(**jobs[0].sampling), use_tqdm=False)


def against_the_engine(args, workload, stack):
    settings = {"model": args.model, "kv_cache_memory_bytes": 1 << 30}
    tokens = args.tokens or 239
    servers, llm = start_servers(args.paths, settings, args.triton_threads, stack), LLM(**settings)
    stack.callback(llm.shutdown)
    generate(llm, workload.jobs(tokens))  # each engine first touches its KV cache's memory
    for server, path in {server: path for path, server in servers.items()}.items():
        run_path(path, server, workload.jobs(tokens))

    def direct():
        jobs, start = workload.jobs(tokens), time.perf_counter()
        outputs = generate(llm, jobs)
        return Direct(jobs, outputs, time.perf_counter() - start)

    pairs, after = {path: [] for path in servers}, direct()
    for number in range(1, args.rounds + 1):
        for path, server in servers.items():
            before, run = after, run_path(path, server, after.jobs, after.outputs)
            after = direct()
            pairs[path].append(Pair((before.seconds + after.seconds) / 2, run))
            print(f"{path}: {run.seconds:.2f} s, between {before.seconds:.2f} and {after.seconds:.2f}", flush=True)
        print(f"\nMedians of {number} of {args.rounds} rounds\n{table(pairs, args.streams * tokens)}\n", flush=True)


def table(pairs, tokens):
    rows = ["| Path | Share | Each round | Before subtracting | LLM.generate tokens/s | Client CPU s | Server CPU s |"]
    for path, own in pairs.items():
        figures = [(direct / run.seconds, tokens / direct, run.client_cpu, run.server_cpu) for direct, run in own]
        raw, speed, ours, theirs = map(statistics.median, zip(*figures, strict=True))
        share = statistics.median(pair.share for pair in own)
        each = " ".join(f"{pair.share * 100:.1f}" for pair in own)
        rows.append(f"| {path} | {share:.1%} | {each} | {raw:.1%} | {speed:,.0f} | {ours:.2f} | {theirs:.2f} |")
    return "\n".join(rows)


def at_a_gpus_pace(args, workload, stack):
    settings = {"model": args.model, "backend": "benchmarks.paced_backend:PacedBackend"}
    tokens = args.tokens or 2000
    servers, llm = start_servers(args.paths, settings, args.triton_threads, stack), LLM(**settings)
    stack.callback(llm.shutdown)
    os.nice(19)  # only now, or the servers would inherit it
    jobs = workload.jobs(tokens)

    def direct():
        """With no protocol at all, which shows how well the machine itself keeps time."""
        outputs = generate(llm, jobs)
        times = [output.metrics for output in outputs]
        pace = max(each.finished_time - each.first_token_time for each in times) / (tokens - 1)
        print(f"| LLM.generate | {pace * 1000:.2f} | | | | |", flush=True)
        return outputs

    print(f"| Path | ms a token (of {STEP_SECONDS * 1e3:g}) | Messages/s | P99 gap, ms | Server cores | Engine cores |")
    outputs = direct()
    for path, server in servers.items():
        run_path(path, server, workload.jobs(2))
    costs = {path: [] for path in servers}
    for path, server in [*servers.items()] * args.rounds:
        run = run_path(path, server, jobs, outputs)
        costs[path].append(run.server_cpu / (len(jobs) * tokens))
        pace = max(times[-1] - times[0] for times in run.arrivals) / (tokens - 1)  # of the slowest stream
        gaps = [later - earlier for times in run.arrivals for earlier, later in itertools.pairwise(times)]
        p99, rate = statistics.quantiles(gaps, n=100)[-1], run.messages / run.seconds
        cores = f"{run.server_cpu / run.seconds:.2f} | {run.engine_cpu / run.seconds:.2f}"
        print(f"| {path} | {pace * 1000:.2f} | {rate:,.0f} | {p99 * 1000:.0f} | {cores} |", flush=True)
    direct()
    print(f"\n{cost_table(costs)}")


def cost_table(costs):
    """`costs` has each path's CPU seconds for a token, by round. Ratios are taken within a round."""
    first = next(iter(costs))
    rows = [f"| Path | Server CPU a token, µs | Over {first} | Each round |"]
    for path, own in costs.items():
        ratios = [cost / base for cost, base in zip(own, costs[first], strict=True)]
        each = " ".join(f"{ratio:.2f}" for ratio in ratios)
        rows.append(f"| {path} | {statistics.median(own) * 1e6:.1f} | {statistics.median(ratios):.2f} | {each} |")
    return "\n".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=PATHS)
    parser.add_argument("--paths", nargs="+", metavar="PATH", help=f"of {', '.join(CLIENTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, help="in each answer (default: 239, or 2000 when paced)")
    parser.add_argument("--triton-threads", type=int, default=32, help="in its Python pool (default: 32, as Triton's)")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--text", type=Path, default=ROOT / "tests/data/prose.txt", help="where passages come from")
    args = parser.parse_args()
    args.paths = args.paths or PATHS[args.mode]
    if unknown := [path for path in args.paths if path not in PATHS[args.mode]]:
        parser.error(f"{args.mode} has no path {unknown[0]}: choose from {', '.join(PATHS[args.mode])}")
    with ExitStack() as stack:
        (at_a_gpus_pace if args.mode == "paced" else against_the_engine)(args, Workload(args), stack)


if __name__ == "__main__":
    main()
