"""POST /api/pull. The server lets only an operator get here."""

import asyncio
import threading

from headrace.errors import HeadraceError, InvalidRequestError
from headrace.protocols import Json
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.answer import LINES
from headrace.protocols.ollama.body import Body, read_request
from headrace.registry import Registry
from headrace.tasks import on_own_thread, start_shared

_REPORT_SECONDS = 0.1


class PullRequest(Body, kw_only=True):
    name: str = ""  # the older spelling of `model`
    stream: bool = True
    insecure: bool = False


class _Progress:
    """Written by the download's threads, and read on the loop."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._latest: dict[str, tuple[int, int]] = {}
        self._told: dict[str, tuple[int, int]] = {}

    def report(self, digest: str, completed: int, total: int) -> None:
        if self.stopped.is_set():
            raise HeadraceError("the pull was stopped")
        self._latest[digest] = completed, total

    def news(self) -> list[Json]:
        latest = self._latest.copy()
        news = [
            {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", "total": total, "completed": completed}
            for digest, (completed, total) in latest.items()
            if self._told.get(digest) != (completed, total)
        ]
        self._told = latest
        return news


async def pull(registry: Registry, exchange: Exchange) -> None:
    """If the client leaves, the download stops, and the next pull goes on from there."""
    from headrace.settings.pull import Pull  # late, as few servers ever pull

    request = await read_request(exchange, PullRequest)
    registry.check_is_alone("pulling a model")
    if registry.machine is None:
        raise InvalidRequestError("this server has only the models that it was given: start it with none to pull")
    config = registry.machine.pattern.config
    job = Pull(request.model or request.name, request.insecure, None, config.download_dir, config.hf_token)
    job.check()

    async def tell(*lines: Json) -> None:
        if request.stream and lines:
            await exchange.write(b"".join(map(LINES.event, lines)))

    if request.stream:
        await exchange.start_stream(LINES)
    await tell({"status": "pulling manifest"})
    progress = _Progress()
    download = start_shared(on_own_thread(lambda: job.run(progress.report)))
    try:
        while not download.done():
            await asyncio.wait([download], timeout=_REPORT_SECONDS)
            await tell(*progress.news())
    finally:
        progress.stopped.set()
    download.result()
    await registry.refresh()
    last = ("verifying sha256 digest", "writing manifest", "success")
    await tell(*progress.news(), *({"status": status} for status in last))
    if not request.stream:
        await exchange.reply({"status": "success"})
