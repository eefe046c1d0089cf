"""The place of one engine, which may be loaded into it and unloaded many times."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from headrace.checkpoints.ollama import find_in_ollama, read_modelfile
from headrace.config import EngineConfig
from headrace.errors import blaming
from headrace.llm.async_llm import AsyncLLM
from headrace.metrics.recorder import Recorder
from headrace.process.model_files import ModelFiles
from headrace.process.supervisor import Supervisor
from headrace.registry.failures import Failures
from headrace.settings.model_path import locate_model
from headrace.tasks import on_own_thread


class Slot:
    def __init__(
        self,
        config: EngineConfig,
        chat_template: str | None = None,
        *,
        on_demand: bool = False,
        origin: str = "",
        pin_files: Sequence[str] = (),
    ) -> None:
        """One that is not `on_demand` loads at the start, and ignores `keep_alive`. Errors name the file `origin`."""
        self.config = config
        self.chat_template = chat_template
        self.on_demand = on_demand
        self.origin = origin
        self.pin_files = pin_files  # where `config.pin_prompt` was read from
        self.stays = False  # it never makes room, so whoever has a lease on it may wait for another that stays
        self.name = config.model  # for logs and metrics: the first of the names that rest on it

        self.llm: AsyncLLM | None = None
        self.path: Path | None = None  # where the model was last found
        self.metrics: Recorder | None = None  # of all its engines so far
        # To the present engine, by model. One that has lost its name leaves with its last lease.
        self.attaching: WeakKeyDictionary[object, asyncio.Task[Any]] = WeakKeyDictionary()
        self._supervisor: Supervisor | None = None
        self.contents: object = None  # differs once other files have been loaded
        self.describing: asyncio.Task[Any] | None = None  # reads its text files, while there is no engine to ask

        # The loader's bookkeeping.
        self.number: int | None = None  # in the order of first loads
        self.leases = 0  # with the requests that wait for it to load
        self.waiting = 0
        self.tenants: set[str] = set()  # who have used the present engine
        self.failures = Failures()
        self.closers = 0  # while any wait for it to fall idle, it gives no new lease
        self.last_used = 0.0
        self.keep_alive = math.inf  # the seconds for which it stays once it is idle
        self.is_retired = False  # no name rests on it any more
        self.expiry: asyncio.TimerHandle | None = None
        self.loading: asyncio.Task[None] | None = None
        self.unloading: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        """It has an engine, which nobody uses or waits for."""
        return self.llm is not None and not self.leases and not self.loading

    @property
    def is_from_ollama(self) -> bool:
        return self.llm.modelfile.is_stored if self.llm else find_in_ollama(self.config.model) is not None

    def empty_copy(self) -> "Slot":
        return Slot(
            self.config, self.chat_template, on_demand=self.on_demand, origin=self.origin, pin_files=self.pin_files
        )

    def succeed(self, old: "Slot") -> None:
        """Go on counting where another engine of the same name leaves off."""
        self.number = old.number
        self.metrics = old.metrics

    def locate(self) -> Path:
        """Blocks, for a download too."""
        path = self.path or locate_model(self.config)
        self.path = path
        return path

    def forget_files(self) -> None:
        """While it has no engine. Its settings may lead to other files by now."""
        self.path = None
        self.describing = None
        self.failures.forget()

    def has_settings_of(self, other: "Slot") -> bool:
        """But for pinned prompts, which can change while an engine runs."""
        is_same_model = replace(self.config, pin_prompt=None) == replace(other.config, pin_prompt=None)
        return is_same_model and self.chat_template == other.chat_template

    def load(self, config: EngineConfig | None = None, turns: int | None = None) -> AsyncLLM:
        """Blocks. `config` is the slot's own with its share of memory, and `turns` is as for `Supervisor`."""
        self._supervisor = Supervisor(turns)
        with blaming(self.origin):
            llm = AsyncLLM(
                config or self.config,
                chat_template=self.chat_template,
                supervisor=self._supervisor,
                shares_settings=True,
            )
        self.path = llm.model_path
        self.describing = None
        self.contents = self._contents_at(llm.model_path)
        if self.metrics:
            llm.metrics.carry_on(self.metrics)
        self.metrics = llm.metrics
        self.llm = llm
        return llm

    def is_out_of_date(self) -> bool:
        """Blocks. Whether its settings now lead to other files than those that it loaded last."""
        return self.contents != self._contents_at(locate_model(self.config))

    def end_process(self) -> None:
        """Blocks until the engine's memory is free. Safe from any thread, and while it loads."""
        if self._supervisor:
            self._supervisor.stop()

    def _contents_at(self, path: Path) -> object:
        return ModelFiles(path).stamps, read_modelfile(self.config.model, path)


async def download(slot: Slot) -> None:
    """If need be. It is done when the operator names a model, so that no request or listing starts it."""
    with blaming(slot.origin):
        await on_own_thread(slot.locate)
