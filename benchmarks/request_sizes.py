"""What a request costs the front process as it grows, and how quickly one past a limit is refused.

    python -m benchmarks.request_sizes

The tokenizer and the template are the model's; the back end computes nothing. Each request goes to /tokenize, which
parses, renders and tokenises as generation does but has no context to fit, unless its field is one of generation's.
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.paced_backend import PacedBackend
from headrace import limits
from headrace.backends.interface import Drawn, TokenLogprobs

REPEATS = 7
WORDS = (Path(__file__).parents[1] / "tests/data/prose.txt").read_text().split()
rng = random.Random(0)


class ScoringBackend(PacedBackend):
    """Also scores the labels of a decision, each far below the one before."""

    def step(self, copies, chunks):
        draws = [draw for chunk in chunks for draw in chunk.draws]
        return [
            Drawn(token, TokenLogprobs(0.0, 1, ids, [-9.0 * rank for rank in range(len(ids))]) if ids else None)
            for (token, _), ids in zip(super().step(copies, chunks), (draw.candidates for draw in draws), strict=True)
        ]


def prose(words):
    """Never the same twice, so no cache helps."""
    return " ".join(rng.choices(WORDS, k=words))


def messages(count, words=30):
    return [{"role": ("user", "assistant")[turn % 2], "content": prose(words)} for turn in range(count)]


def schema(fields):
    return {"type": "object", "properties": {f"f{rng.getrandbits(32)}": {"type": "string"} for _ in range(fields)}}


def generation(**fields):
    return "/v1/completions", {"prompt": "Hello", "max_tokens": 1} | fields


def choices(count):
    question = {"type": "choice", "instructions": "", "choices": [{"value": f"{n} {prose(2)}"} for n in range(count)]}
    return "/v1/decisions", {"input": prose(20), "questions": [question]}


GROWING = {  # the usual size, and the request of a given size
    "words in a prompt": (10_000, lambda n: ("/tokenize", {"prompt": prose(n)})),
    "messages": (100, lambda n: ("/tokenize", {"messages": messages(n)})),
    "token ids": (10_000, lambda n: ("/detokenize", {"tokens": rng.choices(range(40_000), k=n)})),
    "prompts": (32, lambda n: generation(prompt=[prose(200) for _ in range(n)])),
    "n": (12, lambda n: generation(n=n, max_tokens=32)),
    "stop strings": (6, lambda n: generation(stop=[f"{'a' * 1000}{k}" for k in range(n)], max_tokens=64)),
    "fields in a schema": (50, lambda n: generation(guided_json=schema(n))),
    "labels": (25, choices),
}
FULL = limits.MAX_BODY_BYTES - 100
REFUSED = {
    "one prompt": lambda: b'{"prompt": "%b"}' % (b"a" * FULL),
    "nesting": lambda: b"[" * FULL,
    "empty arrays": lambda: b'{"a": [%b0]}' % (b"[]," * (FULL // 3)),
    "numbers": lambda: b'{"a": [%b0]}' % (b"0," * (FULL // 2)),
}


def measure(process, port, path, body, status=200):
    """The front's CPU seconds, and the bytes by which its resident memory rose at the peak."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    status_file = Path(f"/proc/{process.pid}/status")
    status_file.with_name("clear_refs").write_text("5")
    resident, began = process.memory_info().rss, cpu_seconds(process)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, data, {"content-type": "application/json"})
    reply = connection.getresponse()
    text = reply.read()
    connection.close()
    assert reply.status == status, text[:300]
    peak = int(re.search(r"VmHWM:\s*(\d+)", status_file.read_text())[1]) << 10
    return cpu_seconds(process) - began, max(0, peak - resident)


def cpu_seconds(process):
    return time.clock_gettime((~process.pid << 3) | 2)  # Linux's clock of another process's CPU time


def summary(samples):
    seconds, rises = zip(*samples, strict=True)
    return f"{sorted(seconds)[len(seconds) // 2] * 1000:.1f} ms | {max(rises) / 2**20:.1f} MiB"


@contextmanager
def serving(model):
    """A new server for each row, as memory that an earlier one freed would hide a rise."""
    command = [sys.executable, "-m", "headrace", "serve", model, "--port", "0"]
    command += ["--backend", "benchmarks.request_sizes:ScoringBackend"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            yield partial(measure, psutil.Process(server.pid), port)
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    print("| Size | CPU | Memory | Ten times: CPU | Memory |\n| --- | --- | --- | --- | --- |")
    for name, (usual, make) in GROWING.items():
        with serving(model) as send:
            send(*make(2))  # loads what the route imports on first use
            costs = (summary(send(*make(size)) for _ in range(REPEATS)) for size in (usual, 10 * usual))
            print(f"| {usual:,} {name} | {' | '.join(costs)} |", flush=True)
    print("\n| 16 MiB of | CPU to refuse it | Memory |\n| --- | --- | --- |")
    for name, make in REFUSED.items():
        with serving(model) as send:
            print(f"| {name} | {summary(send('/v1/completions', make(), 400) for _ in range(3))} |")


if __name__ == "__main__":
    main()
