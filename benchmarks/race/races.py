"""The four races, and what a side must have done in a lap of one."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.bench.data.shapes import chat_jobs, intent_jobs
from headrace.bench.data.synthetic import words
from headrace.bench.job import Job

_WARM_UP_REQUESTS = 4
_WARM_UP_TOKENS = 6


class Lap(NamedTuple):
    seconds: float
    tokens_in: list[int]  # of each request, as the side itself counted them
    tokens_out: list[int]


@dataclass(frozen=True)
class Race:
    name: str
    title: str
    make_jobs: Callable[[int, int], list[Job]]  # from a count and a seed
    requests: int
    clients: int
    unit: str

    @property
    def jobs(self) -> list[Job]:
        return self.make_jobs(self.requests, 0)

    @property
    def warm_up(self) -> list[Job]:
        """Other requests of the same kind. They go first, untimed, and leave any shared prompt in a side's cache."""
        jobs = self.make_jobs(min(self.clients, _WARM_UP_REQUESTS), 1)
        return [replace(job, max_tokens=_WARM_UP_TOKENS) for job in jobs]

    def cut_to(self, requests: int) -> "Race":
        return replace(self, requests=min(self.requests, requests), clients=min(self.clients, requests))

    def rate(self, lap: Lap) -> float:
        done = {
            "requests/s": len(lap.tokens_in),
            "tokens in/s": sum(lap.tokens_in),
            "tokens out/s": sum(lap.tokens_out),
        }
        return done[self.unit] / lap.seconds

    def fault(self, lap: Lap, ours: Lap) -> str | None:
        """How the lap fell short of the whole job, if it did."""
        wanted = [job.max_tokens for job in self.jobs]
        if lap.tokens_out != wanted:
            return f"its answers had {lap.tokens_out} tokens, and not {wanted}"
        if lap.tokens_in != ours.tokens_in:
            return f"its prompts had {lap.tokens_in} tokens, and headrace's had {ours.tokens_in}"
        return None


def cold_jobs(count: int, seed: int) -> list[Job]:
    """As long as those of `intent`. The words are the system's message, or a template's default one would be shared."""
    draws = random.Random(seed)
    return [Job.of("Summarise the text.", 6, system=words(draws, 755)) for _ in range(count)]


RACES = {
    race.name: race
    for race in (
        Race("intent", "Shared prompt, 50 clients", intent_jobs, 100, 50, "requests/s"),
        Race("cold", "Nothing shared, 5 clients", cold_jobs, 10, 5, "tokens in/s"),
        Race("chat", "Chat, 64 streams", chat_jobs, 64, 64, "tokens out/s"),
        Race("single", "One stream", chat_jobs, 3, 1, "tokens out/s"),
    )
}
