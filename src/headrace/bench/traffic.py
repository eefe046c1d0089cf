"""Sends jobs to a server, at a given pace and concurrency."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

from headrace.bench.clients.client import Client, ReplyError
from headrace.bench.job import Job, Outcome


@dataclass(frozen=True)
class Load:
    max_concurrency: int | None = None
    request_rate: float = math.inf
    burstiness: float = 1.0  # the shape of a gamma distribution: 1 is Poisson, less is burstier, infinity is even

    def pauses(self, seed: int) -> Iterator[float]:
        """The seconds from each request to the next."""
        if math.inf in (self.request_rate, self.burstiness):
            yield from repeat(1 / self.request_rate)
        draws = random.Random(seed)
        while True:
            yield draws.gammavariate(self.burstiness, 1 / (self.request_rate * self.burstiness))

    def __str__(self) -> str:
        parts = [f"{self.max_concurrency} at once"] if self.max_concurrency else []
        parts += [f"{self.request_rate:g} a second"] if self.request_rate < math.inf else []
        return ", ".join(parts) or "all at once"


async def run_load(
    client: Client, jobs: Sequence[Job], load: Load, seed: int, on_done: Callable[[Outcome], object] = id
) -> list[Outcome]:
    """The outcomes, in the jobs' order. A request's clock starts once it has its place."""
    places = asyncio.Semaphore(load.max_concurrency or len(jobs))

    async def in_turn(job: Job) -> Outcome:
        async with places:
            outcome = await attempt(client, job)
        on_done(outcome)
        return outcome

    tasks = []
    due = time.perf_counter()
    try:
        for job, pause in zip(jobs, load.pauses(seed), strict=False):
            early = due - time.perf_counter()
            if early > 0:
                await asyncio.sleep(early)
            tasks.append(asyncio.create_task(in_turn(job)))
            due += pause  # by the plan and not the clock, so that lateness does not add up
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def attempt(client: Client, job: Job) -> Outcome:
    outcome = Outcome()
    try:
        await client.send(job, outcome)
        outcome.check_types()
    except ReplyError as error:
        outcome.error = str(error)
    except (AttributeError, LookupError, TypeError):
        outcome.error = f"the reply is JSON, but not of the {client.target.backend} protocol"
    outcome.ended = time.perf_counter()
    if not (outcome.error or outcome.pieces or outcome.output_tokens or outcome.results):
        outcome.error = "the reply held no tokens"
    return outcome
