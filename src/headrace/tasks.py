"""Ways to run work beside the task that asks for it."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def together(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """One's failure ends them all. `asyncio.gather` would leave the others running, and `TaskGroup` needs 3.11."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def start_shared(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """For work that many requests may wait for. It is on no tenant's bill, and may fail after all have left."""
    task = contextvars.Context().run(asyncio.create_task, work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


async def on_own_thread(work: Callable[[], T]) -> T:
    """For what may take minutes. Unlike an executor's, the thread holds up neither tokenising nor the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="models", daemon=True).start()
    return await asyncio.wrap_future(outcome)
