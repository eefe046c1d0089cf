"""A model with its caches. Small steps, which launching would dominate, replay a CUDA graph."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.backends.interface import Chunk, PageCopy
from headrace.backends.memory import Pools
from headrace.backends.torch.batch import Batch, Plan, plan_step
from headrace.backends.torch.caches import Caches
from headrace.backends.torch.device import staged, upload
from headrace.backends.torch.graphs import Launches, capture
from headrace.backends.torch.state_positions import StatePositions
from headrace.backends.torch.step_checks import blaming_arguments, check_step
from headrace.backends.torch.transformer import Transformer

# A step is padded to the next of these. From 32 to 192, each is exactly a tile of the quantised product.
GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, *range(192, 513, 32))


class Runner:
    def __init__(self, transformer: Transformer, counts: Pools, step_tokens: int, sequence_pages: int) -> None:
        self.sizes = GRAPH_ROWS[: bisect_left(GRAPH_ROWS, step_tokens) + 1]
        self._transformer = transformer
        self._device = transformer.weights.device
        self._bounds = transformer.bounds(counts)
        self._caches = transformer.new_caches(counts)
        self._states = StatePositions()

        # A graph reads and writes fixed addresses. All of them share these two buffers.
        layout = transformer.layout
        # A step with no adapter has graphs of its own, and so pays nothing for them.
        layouts = [layout._replace(has_adapters=True), layout] if transformer.adapters else [layout]
        blanks = [plan_step([], each, rows) for rows in reversed(self.sizes) for each in layouts]
        longest = max(len(blank.indices) + blank.rows * len(layout.sights) * sequence_pages for blank in blanks)
        # With -1 everywhere, no row has a page table and no tile or move has a row, so capturing changes no cache.
        self._indices = torch.full((longest,), -1, dtype=torch.int32, device=self._device)
        shape = (self.sizes[-1], transformer.hidden_size)
        self._hidden = torch.empty(shape, dtype=transformer.hidden_type, device=self._device)
        steps: list[Launches] = [
            partial(_run_into, self._hidden[: blank.rows], transformer, blank.batch(self._indices), self._caches)
            for blank in blanks
        ]
        if self._device.type == "cuda":
            steps = capture(steps)
        self._replays = {(blank.rows, blank.layout): step for blank, step in zip(blanks, steps, strict=True)}

    def run(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> Tensor:
        """The last hidden states that the draws read, then those that are asked for. Does not wait for the device."""
        with blaming_arguments():
            check_step(copies, chunks, self._bounds)
            plan = self._plan(chunks)
        self._states.record(chunks)
        self._copy(self._caches.full, [copy for copy in copies if not copy.of_window])
        self._copy(self._caches.windowed, [copy for copy in copies if copy.of_window])
        if replay := self._replays.get((plan.rows, plan.layout)):
            self._indices[: len(plan.indices)].copy_(staged(plan.indices, np.int32, self._device), non_blocking=True)
            replay()
            hidden = self._hidden
        else:
            hidden = self._transformer.run(plan.batch(upload(plan.indices, np.int32, self._device)), self._caches)
        return hidden[upload(plan.kept_rows, np.int64, self._device)]

    def _plan(self, chunks: Sequence[Chunk]) -> Plan:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        padded_rows = self.sizes[bisect_left(self.sizes, rows)] if rows <= self.sizes[-1] else None
        layout = self._transformer.layout._replace(has_adapters=any(chunk.adapter is not None for chunk in chunks))
        plan = plan_step(chunks, layout, padded_rows, self._states.accepted)
        if padded_rows and len(plan.indices) > len(self._indices):
            raise ValueError("the step's sequences are longer than max_model_len")
        return plan

    def _copy(self, pool: list[Tensor], copies: list[PageCopy]) -> None:
        if not copies:
            return
        pairs = upload([(copy.source, copy.target) for copy in copies], np.int32, self._device)
        for layers in pool:
            self._transformer.kernels.copy_pages(layers, pairs)


def _run_into(hidden: Tensor, transformer: Transformer, batch: Batch, caches: Caches) -> None:
    hidden.copy_(transformer.run(batch, caches))
