"""Work that many requests may wait for, and that belongs to none of them."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def start_shared(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """It is on no tenant's bill, and may fail after all who waited for it have left."""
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
