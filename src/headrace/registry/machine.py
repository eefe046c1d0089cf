"""The models that are stored on this machine, for a server that was given none."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from headrace.checkpoints.stored import StoredModel
from headrace.registry.model import Model
from headrace.registry.slot import Slot
from headrace.settings.stored_models import stored_models
from headrace.tasks import on_own_thread


class Machine:
    def __init__(self, pattern: Slot, folder: Path | None = None) -> None:
        """Each model gets the settings of `pattern`. `folder` holds more models than the shared stores do."""
        self.pattern = pattern
        self.folder = folder
        self._known: dict[StoredModel, Model] = {}
        self._scanning = asyncio.Lock()
        self._calls = 0
        self._calls_answered = 0  # those that were made before the last scan began

    async def models(self) -> list[Model]:
        """One whose files have not changed is the same object as the last time. All who wait share one scan."""
        self._calls += 1
        call = self._calls
        async with self._scanning:
            if call > self._calls_answered:
                await self._scan()
            return list(self._known.values())

    async def _scan(self) -> None:
        calls = self._calls
        stored = await on_own_thread(lambda: stored_models(self.folder, self.pattern.config.download_dir))
        self._known = {each: self._known.get(each) or self._model_of(each) for each in stored}
        self._calls_answered = calls

    def _model_of(self, stored: StoredModel) -> Model:
        slot = self.pattern.empty_copy()
        slot.config = replace(slot.config, model=stored.source, revision=stored.revision)
        slot.path = stored.path
        return Model(slot, [stored.name], aliases=stored.aliases, created=int(stored.modified))
