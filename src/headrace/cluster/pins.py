"""Changes the replicas' pins while they run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from headrace.cluster.gateway import PATIENCE_SECONDS
from headrace.cluster.replica import Replica
from headrace.errors import ConfigError

_REPEAT_SECONDS = 5


class ReplicaPins:
    def __init__(self, replicas: DeploymentHandle[Replica]) -> None:
        self._replicas = replicas
        self._texts: list[str] | None = None  # if they are no longer those that a replica starts with
        self._turn = asyncio.Lock()

    async def replace(self, texts: list[str]) -> None:
        async with self._turn:
            answers = await self._tell(texts)
            for answer in answers:
                if isinstance(answer, str):
                    raise ConfigError(answer)
            if None not in answers:
                raise ConfigError("no replica is ready")
            self._texts = texts

    @asynccontextmanager
    async def repeating(self) -> AsyncIterator[None]:
        """A replica that replaces another starts with the first pins, and has to be told."""
        task = asyncio.create_task(self._repeat())
        try:
            yield
        finally:
            task.cancel()

    async def _repeat(self) -> None:
        while True:
            await asyncio.sleep(_REPEAT_SECONDS)
            async with self._turn:
                if self._texts is not None:
                    await self._tell(self._texts)

    async def _tell(self, texts: list[str]) -> list[object]:
        with suppress(TimeoutError, RayServeException):
            asked = self._replicas.broadcast("pin", texts)
            return list(await asked.results_async(timeout_s=PATIENCE_SECONDS, return_exceptions=True))
        return []
