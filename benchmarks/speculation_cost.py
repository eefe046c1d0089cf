"""What the default speculation costs under load, where it can hardly help.

A few percent are less than a race's noise. So two engines do the same race in one process, with it and without, and
take turns step by step. The first to be loaded changes from round to round.

python -m benchmarks.speculation_cost intent chat
"""

import argparse
import statistics
from dataclasses import replace

from benchmarks.race.races import RACES
from benchmarks.turns import Runner, in_turns
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.config import EngineConfig
from headrace.engine.messages import Add, Speculation, Start
from headrace.sampling import SamplingParams
from headrace.text.chat_template import ChatTemplate
from tests.support.servers.server import REAL_MODEL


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
            for each in runners.values():
                each.begin(as_requests(jobs, assets))
            in_turns(runners.values())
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
