"""The memory of what layers remember from step to step."""

from collections.abc import Sequence

from headrace.backends.cpu import kernels
from headrace.backends.cpu.memory_plan import plan_pools
from headrace.backends.cpu.resources import free_memory
from headrace.backends.interface import Chunk, PageCopy
from headrace.backends.memory import Demand, Groups, Pools
from headrace.config import EngineConfig
from headrace.models.blocks import DeltaNet, KeyValues, Model, Recurrent

MAX_DRAFT = 7
_FLOAT_BYTES = 4


class Caches:
    """Made before the weights are loaded, so that a model that does not fit is refused at once."""

    def __init__(self, model: Model, config: EngineConfig, weight_bytes: int, step_tokens: int) -> None:
        max_length = min(config.max_model_len or model.context_length, model.context_length)
        groups = Groups.of(model, max_length)
        self.window = groups.window
        self.max_draft = _max_draft(groups, config)
        self.pools = plan_pools(config, weight_bytes, demand_of(groups, config, step_tokens), max_length, free_memory())

        self._paged = [
            _PagePool(layers, pages, window)
            for layers, pages, window in [
                (groups.full, self.pools.pages, None),
                (groups.windowed, self.pools.window_pages, groups.window),
            ]
            if layers
        ]

    def place_of(self, key_values: KeyValues) -> tuple[kernels.KvCache, int]:
        """The cache, and the layer in it."""
        (paged,) = [paged for paged in self._paged if key_values in paged.layers]
        return paged.cache, paged.layers.index(key_values)

    def prepare(
        self, pool: kernels.ThreadPool, copies: Sequence[PageCopy], chunks: Sequence[Chunk], batch: kernels.Batch
    ) -> None:
        """Make a step's copies. A bad page table is refused here, before any layer has changed a state."""
        for paged in self._paged:
            paged.prepare(pool, copies, chunks, batch)


class _PagePool:
    def __init__(self, layers: list[KeyValues], pages: int, window: int | None) -> None:
        self.layers = layers
        self.cache = kernels.KvCache(pages, _shapes(layers), window or 0)
        self._of_window = window is not None

    def prepare(
        self, pool: kernels.ThreadPool, copies: Sequence[PageCopy], chunks: Sequence[Chunk], batch: kernels.Batch
    ) -> None:
        self.cache.check(batch)
        own_copies = [(copy.source, copy.target) for copy in copies if copy.of_window == self._of_window]
        tables = [chunk.window_pages if self._of_window else chunk.pages for chunk in chunks]
        pages = [max(table) for table in tables] + [target for _, target in own_copies]
        self.cache.touch(pool, max(pages, default=0) + 1)
        self.cache.copy_pages(pool, own_copies)


def demand_of(groups: Groups, config: EngineConfig, step_tokens: int) -> Demand:
    max_draft = _max_draft(groups, config)
    sizes = Pools(
        pages=_page_bytes(groups.full),
        window_pages=_page_bytes(groups.windowed),
        states=sum(_state_bytes(body, max_draft) for body in groups.recurrent),
    )
    return Demand(sizes, kernels.PAGE_SIZE, groups.window, step_tokens, config.max_num_seqs)


def _max_draft(groups: Groups, config: EngineConfig) -> int:
    """Only states need room for drafts."""
    return 0 if groups.recurrent and config.speculation is False else MAX_DRAFT


def _shapes(layers: list[KeyValues]) -> list[tuple[int, int]]:
    return [(layer.heads, layer.head_size) for layer in layers]


def _page_bytes(layers: list[KeyValues]) -> int:
    return kernels.KvCache.page_bytes(_shapes(layers)) if layers else 0


def _state_bytes(body: Recurrent, max_draft: int) -> int:
    channels, taps = body.convolution.shape
    floats = kernels.Convolve.slot_floats(channels, taps, max_draft)
    if isinstance(body, DeltaNet):
        floats += kernels.DeltaRule.slot_floats(body.value_heads, body.key_size, body.value_size, max_draft)
    return floats * _FLOAT_BYTES
