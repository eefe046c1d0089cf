"""Keeps a number of a batch's requests in flight until none is left."""

import asyncio

from headrace.batch.answering import answer
from headrace.batch.journal import Journal
from headrace.batch.lines import Lines
from headrace.progress import Progress
from headrace.registry import Registry
from headrace.server.app import create_app
from headrace.tasks import together


async def run_batch(
    registry: Registry, lines: Lines, journal: Journal, in_flight: int, seed: int, progress: Progress
) -> None:
    app = create_app(registry)
    waiting = (index for index in lines.in_working_order() if index not in journal)

    async def work() -> None:
        for index in waiting:
            journal.add(index, await answer(app, lines[index], index, seed))
            progress(len(journal), len(lines))
            await asyncio.sleep(0)  # a line that is refused at once awaits nothing

    progress(len(journal), len(lines))
    await together([work() for _ in range(min(in_flight, len(lines) - len(journal)))])
