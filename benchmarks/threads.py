"""How steps of the CPU back end scale with threads, and how each operation would spread over 64.

    python -m benchmarks.threads                          # Qwen2-7B's shapes in int8, which take 10 GB
    python -m benchmarks.threads --config config.json     # another model's, if it has no windows or recurrent layers

The weights are random, so it needs no network. On a machine that has none, bring what `make gpu-wheels` fetches, and
build the kernels with the machine's own CMake, ninja, nanobind and scikit-build-core:

    pip install --no-index --no-deps --no-build-isolation --target build/site . -C cmake.define.HEADRACE_KERNELS=native
    pip install --no-index --no-deps --find-links wheels --target build/site msgspec
    PYTHONPATH=build/site python -m benchmarks.threads
"""

import argparse
import json
import math
import platform
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.gpu.setting import QWEN2_7B
from headrace.backends.cpu import kernels
from headrace.backends.cpu.resources import usable_cores
from headrace.sampling import SamplingParams
from tests.support.backends.long_streams import chunks_after_context, noise_backend, traced_jobs

# Sequences, the context of each, and its new tokens.
LONG_STREAM = (1, 8000, 1)
STEPS = {"1 stream at 8,000": LONG_STREAM, "64 streams at 256": (64, 256, 1), "256 of a prompt": (1, 512, 256)}
SAMPLED = SamplingParams(temperature=0.7, top_p=0.9)
SMALL_SHARE = 0.01  # an operation above this must have a task for each thread


def describe_cpu():
    file = Path("/proc/cpuinfo")
    first_cpu = file.read_text().split("\n\n")[0] if file.exists() else ""
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_cpu.split("\n"))}
    print(f"CPU: {fields.get('model name') or platform.machine()}; usable cores: {usable_cores()}")
    print(f"Flags: {fields.get('flags') or fields.get('Features') or 'unknown'}")


def best_seconds(backend, chunks, threads, rounds):
    backend.pool = kernels.ThreadPool(threads)
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        backend.step([], chunks)
        times.append(time.perf_counter() - began)
    return min(times)


def print_scaling(backend, thread_counts, rounds):
    print(f"\nMilliseconds a step, and the gain over the first column\n{'Threads':18}", end="")
    print("".join(f"{threads:18}" for threads in thread_counts))
    for name, shape in STEPS.items():
        chunks = chunks_after_context(backend, *shape, SAMPLED)
        times = [best_seconds(backend, chunks, threads, rounds) for threads in thread_counts]
        print(f"{name:18}" + "".join(f"{1000 * each:11.1f} {times[0] / each:5.1f}x" for each in times), flush=True)


def spread_seconds(job, threads):
    """If its tasks were equal, and neither memory nor handing them out held the threads up."""
    return job.seconds / job.tasks * math.ceil(job.tasks / threads)


def print_tasks(backend, threads):
    """An operation has a line for each size of its jobs. Returns those that are neither spread out nor small."""
    jobs = defaultdict(list)
    for name, own in traced_jobs(backend, chunks_after_context(backend, *LONG_STREAM, SAMPLED), threads).items():
        for job in own:
            jobs[name, job.tasks].append(job)
    alone = {key: sum(job.seconds for job in own) for key, own in jobs.items()}
    spread = {key: sum(spread_seconds(job, threads) for job in own) for key, own in jobs.items()}

    print(f"\nOne stream at 8,000 tokens, cut up for {threads} threads and timed on one")
    print(f"{'Operation':18}{'Tasks':>8}{'Share':>10}{'Share if perfectly spread':>28}")
    too_narrow = []
    for name, tasks in jobs:
        share = alone[name, tasks] / sum(alone.values())
        print(f"{name:18}{tasks:8}{share:10.2%}{spread[name, tasks] / sum(spread.values()):28.2%}")
        if tasks < threads and share >= SMALL_SHARE:
            too_narrow.append(name)
    print(f"These tasks allow a gain of {sum(alone.values()) / sum(spread.values()):.1f}x at most.")
    return too_narrow


def main():
    cores = usable_cores()
    doublings = [1 << power for power in range((cores - 1).bit_length())]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", type=Path, help="a model's config.json")
    parser.add_argument("--layers", type=int, help="fewer than the model has, to save time and memory")
    parser.add_argument("--threads", type=int, nargs="*", default=[*doublings, cores], help="none: only count tasks")
    parser.add_argument("--planned", type=int, default=64, help="the threads that tasks are counted for")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    config = json.loads(args.config.read_text()) if args.config else QWEN2_7B
    backend = noise_backend(config | {"num_hidden_layers": args.layers or config["num_hidden_layers"]})
    if backend.info.state_count or backend.info.window:
        parser.error("the model has windows or recurrent layers, whose contexts cannot be made by copying pages")
    describe_cpu()
    print(f"Back end: {backend.info.description}")
    if args.threads:
        print_scaling(backend, args.threads, args.rounds)
    if too_narrow := print_tasks(backend, args.planned):
        raise SystemExit(f"too few tasks: {', '.join(too_narrow)}")


if __name__ == "__main__":
    main()
