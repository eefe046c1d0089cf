"""The memory of what layers remember from step to step."""

import math
from collections.abc import Sequence

from headrace.backends.cpu import kernels
from headrace.backends.cpu.memory_plan import plan_kv_pages
from headrace.backends.cpu.resources import free_memory
from headrace.backends.interface import Chunk, PageCopy
from headrace.backends.memory import Pools
from headrace.config import EngineConfig
from headrace.models.blocks import KeyValues, Model


class Caches:
    """Made before the weights are loaded, so that a model that does not fit is refused at once."""

    def __init__(self, model: Model, config: EngineConfig, weight_bytes: int, step_tokens: int) -> None:
        self._layers = model.key_values
        shape = (len(self._layers), self._layers[0].heads, self._layers[0].head_size)
        sequence_pages = math.ceil((config.max_model_len or model.context_length) / kernels.PAGE_SIZE)
        page_bytes = kernels.KvCache.page_bytes(*shape)
        self.pools = Pools(plan_kv_pages(config, weight_bytes, page_bytes, sequence_pages, free_memory()))
        self.window: int | None = None
        self.max_draft = 0
        self._cache = kernels.KvCache(self.pools.pages, *shape)

    def place_of(self, key_values: KeyValues) -> tuple[kernels.KvCache, int]:
        """The cache, and the layer in it."""
        return self._cache, self._layers.index(key_values)

    def prepare(
        self, pool: kernels.ThreadPool, copies: Sequence[PageCopy], chunks: Sequence[Chunk], batch: kernels.Batch
    ) -> None:
        """Fault in the memory that a step will write, and make its copies."""
        highest_page = max([max(chunk.pages) for chunk in chunks] + [copy.target for copy in copies], default=0)
        self._cache.touch(pool, highest_page + 1)
        self._cache.copy_pages(pool, [(copy.source, copy.target) for copy in copies])
