"""Where the engine's time goes, operation by operation, on random token ids in the shapes of the workloads.

python benchmarks/step_profile.py intent chat --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import random
import time
from collections import Counter
from dataclasses import dataclass

from headrace.backends.cpu.backend import CpuBackend
from headrace.checkpoints.locate import locate
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.messages import Add
from headrace.sampling import SamplingParams

VOCABULARY = range(100, 30000)


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    shared: int
    own: int
    output: int


WORKLOADS = {
    "intent": Workload(100, 50, 750, 27, 6),
    "cold": Workload(10, 5, 0, 777, 6),
    "chat": Workload(64, 64, 0, 234, 239),
    "single": Workload(3, 1, 0, 234, 239),
    "long": Workload(1, 1, 0, 8000, 32),
}


def run(engine: Engine, workload: Workload, params: SamplingParams) -> None:
    prefix = random.choices(VOCABULARY, k=workload.shared)
    sent = finished = 0
    while finished < workload.requests:
        while sent < min(workload.requests, finished + workload.concurrency):
            engine.add(Add(sent, prefix + random.choices(VOCABULARY, k=workload.own), params, []))
            sent += 1
        finished += sum(update.finish_reason is not None for update in engine.step())


def profile(config: EngineConfig, name: str, temperature: float, top_p: float) -> None:
    workload = WORKLOADS[name]
    backend = CpuBackend(config, str(locate(config.model)), 1 << 30, lambda done, total: None)
    engine = Engine(config, backend)
    began = time.perf_counter()
    run(engine, workload, SamplingParams(max_tokens=workload.output, temperature=temperature, top_p=top_p))
    seconds, stats = time.perf_counter() - began, engine.stats()

    native = Counter(backend.seconds_by_op())
    native["python"] = stats.engine_seconds + stats.backend_seconds - sum(native.values())
    print(
        f"{name}: {seconds:.2f} s, {workload.requests / seconds:.1f} requests/s, "
        f"{stats.computed_tokens / seconds:.0f} tokens computed/s, "
        f"{workload.requests * workload.output / seconds:.0f} out/s, {stats.steps} steps"
    )
    for op, spent in native.most_common():
        print(f"  {op:10} {1000 * spent / stats.steps:8.3f} ms a step {spent / seconds:6.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    args = parser.parse_args()
    random.seed(0)
    for name in args.workloads:
        profile(EngineConfig(model=args.model, threads=args.threads), name, args.temperature, args.top_p)


if __name__ == "__main__":
    main()
