"""Waiting that counts ticks and not seconds, so that a machine that is busy, or stands still, fails no soak."""

import asyncio

TICK_SECONDS = 0.1
MOST_TICKS = 1200


async def until(condition, complaint):
    """`condition` is asynchronous, and `complaint` gives the message."""
    for _ in range(MOST_TICKS):
        if await condition():
            return
        await asyncio.sleep(TICK_SECONDS)
    raise AssertionError(complaint())


async def while_it_moves(work, progress, complaint):
    """Awaits `work` for as long as the value of `progress()` keeps changing."""
    task = asyncio.ensure_future(work)
    latest = progress()
    still = 0
    while not task.done():
        await asyncio.wait([task], timeout=TICK_SECONDS)
        still = still + 1 if progress() == latest else 0
        latest = progress()
        assert still < MOST_TICKS, complaint()
    return task.result()
