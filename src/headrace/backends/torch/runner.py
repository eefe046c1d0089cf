"""A model with its KV cache. Small steps, which launching would dominate, replay a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.backends.interface import Chunk, PageCopy
from headrace.backends.torch.batch import Batch, plan_step
from headrace.backends.torch.device import staged, upload
from headrace.backends.torch.transformer import Transformer

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # a step is padded to the next of these


class Runner:
    def __init__(self, transformer: Transformer, page_count: int, step_tokens: int, sequence_pages: int) -> None:
        self._transformer = transformer
        self._device = device = transformer.weights.device
        self._cache = transformer.new_cache(page_count)

        # A graph reads and writes fixed addresses. All of them share these two buffers, and their working memory.
        self._sizes = GRAPH_ROWS[: bisect_left(GRAPH_ROWS, step_tokens) + 1]
        blanks = {rows: plan_step([], transformer.tile_rows, rows) for rows in reversed(self._sizes)}
        longest = max(len(blank.indices) + rows * sequence_pages for rows, blank in blanks.items())
        self._indices = torch.empty(longest, dtype=torch.int32, device=device)
        self._hidden = self._cache.new_empty((self._sizes[-1], transformer.hidden_size))
        recorder = _Recorder() if device.type == "cuda" else None
        self._replays: dict[int, Callable[[], None]] = {}
        for rows, blank in blanks.items():  # the largest first, so that the others fit in its memory
            self._fill(blank.indices)  # all padding, so recording leaves the cache alone
            step = partial(_run_into, self._hidden[:rows], transformer, blank.batch(self._indices), self._cache)
            self._replays[rows] = recorder.record(step) if recorder else step

    def run(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> Tensor:
        """The last hidden state of the token that each draw reads. Does not wait for the device."""
        for source, target in copies:
            self._cache[:, :, target] = self._cache[:, :, source]
        if (rows := sum(len(chunk.tokens) for chunk in chunks)) <= self._sizes[-1]:
            plan = plan_step(chunks, self._transformer.tile_rows, self._sizes[bisect_left(self._sizes, rows)])
            self._fill(plan.indices)
            self._replays[plan.rows]()
            hidden = self._hidden
        else:
            plan = plan_step(chunks, self._transformer.tile_rows)
            hidden = self._transformer.run(plan.batch(upload(plan.indices, np.int32, self._device)), self._cache)
        return hidden[upload(plan.draw_rows, np.int64, self._device)]

    def _fill(self, indices: NDArray[np.int32]) -> None:
        self._indices[: len(indices)].copy_(staged(indices, np.int32, self._device), non_blocking=True)


def _run_into(hidden: Tensor, transformer: Transformer, batch: Batch, cache: Tensor) -> None:
    hidden.copy_(transformer.run(batch, cache))


class _Recorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # compiling kernels and setting up cuBLAS and NCCL cannot be captured
        graph = torch.cuda.CUDAGraph()
        # Entering waits for the device. NCCL's watchdog calls CUDA from its own thread, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        return graph.replay
