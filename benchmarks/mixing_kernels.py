"""The speed of attention with large heads, of bidirectional attention and of the delta net, as in `kernels.py`.

python -m benchmarks.mixing_kernels --threads 1 2 4
"""

import argparse
import math
import time

from benchmarks.kernels import (
    BATCHES,
    REPEATS,
    WORKING_SET,
    Attention,
    best_seconds,
    measure_peak,
    random_buffer,
    report,
)
from headrace.backends.cpu import kernels
from headrace.backends.cpu.resources import usable_cores

LARGE_HEADS = [(8, 2, 256), (8, 1, 512)]  # heads, KV heads, head size
ENCODER_STEPS = [(12, 32, 40, 12), (12, 32, 2, 256), (12, 64, 1, 2048)]  # heads, head size, inputs, their length
DELTA_STEPS = {"decode 1": (1, 1), "decode 64": (64, 1), "prefill": (1, 256)}  # sequences, and tokens of each
DELTA_HEADS = 16
DELTA_SIZE = 128
STATE_FLOATS = DELTA_HEADS * DELTA_SIZE * DELTA_SIZE


def time_large_heads(pool, peak):
    for heads, kv_heads, size in LARGE_HEADS:
        for batch_name, shape in BATCHES.items():
            attention = Attention((heads, kv_heads, size), shape, pool)
            name = f"attention {heads}/{kv_heads} x {size}, {batch_name}"
            report(name, attention.seconds(pool), attention.multiply_adds, peak["int16"], attention.bytes, peak)


def time_encoders(pool, peak):
    for heads, size, inputs, length in ENCODER_STEPS:
        rows = inputs * length
        queries, keys, values = (kernels.Heads(random_buffer(rows, heads * size), size) for _ in range(3))
        attend = kernels.AttendBothWays(queries, keys, values, size**-0.5, [], kernels.Buffer(rows, heads * size))
        batch = kernels.Batch()
        for _ in range(inputs):
            batch.add([0] * length, 0, [], 0)
        name = f"encoder {heads} x {size}, {inputs} of {length}"
        multiply_adds = rows * length * 2 * heads * size
        report(name, best_seconds([attend], pool, batch), multiply_adds, peak["float32"], 0, peak)


def delta_seconds(sequences, tokens, pool):
    """For one of enough layers that no state stays in a cache."""
    rows = sequences * tokens
    width = DELTA_HEADS * DELTA_SIZE
    heads = kernels.DeltaHeads(range(DELTA_HEADS), [0.01] * DELTA_HEADS, DELTA_SIZE, DELTA_SIZE, [1] * DELTA_SIZE, 1e-6)
    buffers = [random_buffer(rows, columns) for columns in (3 * width, DELTA_HEADS, DELTA_HEADS, width)]
    layers = math.ceil(WORKING_SET / (4 * STATE_FLOATS * rows))
    program = kernels.Program([kernels.DeltaRule(heads, *buffers, sequences, 0) for _ in range(layers)])

    times = []
    for step in range(1 + REPEATS):
        batch = kernels.Batch()
        for slot in range(sequences):
            batch.add([0] * tokens, step * tokens, [], 0, states=(slot if step else None, slot))
        began = time.perf_counter()
        program.run(pool, batch)
        times.append(time.perf_counter() - began)
    return min(times[1:]) / layers


def time_delta_rule(pool, peak):
    for name, (sequences, tokens) in DELTA_STEPS.items():
        seconds = delta_seconds(sequences, tokens, pool)
        multiply_adds = sequences * tokens * 4 * STATE_FLOATS  # decay, recall, update and result
        read = sequences * 4 * STATE_FLOATS  # and as much is written
        report(f"delta rule, {name}", seconds, multiply_adds, peak["float32"], read, peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[usable_cores()])
    args = parser.parse_args()

    instruction_set = kernels.select()
    for threads in args.threads:
        print(f"{instruction_set}, threads: {threads}")
        peak = measure_peak(instruction_set, threads)
        pool = kernels.ThreadPool(threads)
        time_large_heads(pool, peak)
        time_encoders(pool, peak)
        time_delta_rule(pool, peak)


if __name__ == "__main__":
    main()
