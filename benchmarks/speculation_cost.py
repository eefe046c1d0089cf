"""What the default speculation costs under load, where it can hardly help.

A few percent are less than a race's noise. So two engines do the same race in one process, with it and without, and
take turns step by step. The first to be loaded changes from round to round.

python -m benchmarks.speculation_cost intent chat
"""

import argparse
import statistics
import time
from collections import deque
from dataclasses import replace

from benchmarks.race.races import RACES
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.config import EngineConfig
from headrace.engine.messages import Add, Speculation, Start
from headrace.engine.startup import start_engine
from headrace.sampling import SamplingParams
from headrace.text.chat_template import ChatTemplate
from tests.support.servers.server import REAL_MODEL


class Runner:
    """An engine that works through some requests, a fixed number at a time."""

    def __init__(self, start, clients):
        self.engine, _ = start_engine(start, lambda done, total: None)
        self._clients = clients

    def begin(self, requests):
        self.seconds = 0.0
        self.answers = {request.request: [] for request in requests}
        self._waiting = deque(requests)
        self._running = 0

    @property
    def is_done(self):
        return not (self._waiting or self._running)

    def step(self):
        began = time.perf_counter()
        while self._waiting and self._running < self._clients:
            self.engine.add(self._waiting.popleft())
            self._running += 1
        updates = self.engine.step()
        self.seconds += time.perf_counter() - began
        for update in updates:
            self.answers[update.request] += update.tokens
            self._running -= update.finish_reason is not None


def in_turns(runners, requests):
    for runner in runners:
        runner.begin(requests)
    while busy := [runner for runner in runners if not runner.is_done]:
        min(busy, key=lambda runner: runner.seconds).step()


def as_requests(jobs, assets):
    template = ChatTemplate(assets.chat_templates["default"], assets.special_tokens)
    prompts = [assets.tokenizer.encode(template.render(job.messages), add_special_tokens=False).ids for job in jobs]
    params = [SamplingParams(temperature=0, max_tokens=job.max_tokens) for job in jobs]
    return [Add(number, *request, []) for number, request in enumerate(zip(prompts, params, strict=True))]


def measure(race, model, rounds):
    path = locate(model)
    assets = load_text_assets(path)

    def runner(is_on):
        config = EngineConfig(model=model, speculation=is_on)
        return Runner(Start(config, str(path), assets.tokenizer.get_vocab_size(), [], Speculation(is_on)), race.clients)

    costs = []
    for number in range(rounds):
        runners = {is_on: runner(is_on) for is_on in ((False, None) if number % 2 else (None, False))}
        for jobs in (race.warm_up, race.jobs):
            in_turns(runners.values(), as_requests(jobs, assets))
        default, plain = runners[None], runners[False]
        if default.answers != plain.answers:
            raise SystemExit("speculation changed an answer")
        costs.append(default.seconds / plain.seconds - 1)
    stats = default.engine.stats()
    each = ", ".join(f"{cost:+.1%}" for cost in costs)
    print(f"{race.name}, {race.clients} clients: the default takes {statistics.median(costs):+.1%} time ({each})")
    print(f"  the last round had {stats.drafts.drafts} drafts in {stats.steps} steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="+", choices=RACES)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--clients", type=int, help="default: the race's own")
    parser.add_argument("--requests", type=int, help="likewise")
    args = parser.parse_args()
    for race in map(RACES.get, args.races):
        race = replace(race, clients=args.clients or race.clients, requests=args.requests or race.requests)
        measure(race, args.model, args.rounds)


if __name__ == "__main__":
    main()
