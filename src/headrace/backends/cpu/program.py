"""A model as one list of native operations, and what is read from its last hidden states."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import kernels
from headrace.backends.cpu.adapters import Adapters
from headrace.backends.cpu.blocks import BlockLowering
from headrace.backends.cpu.builder import Builder, Source
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.embedding import add_embedding, add_layer_inputs
from headrace.backends.cpu.head import Head
from headrace.backends.cpu.heavy_units import SplitMlp
from headrace.backends.cpu.weights import Weights
from headrace.backends.interface import Chunk
from headrace.models.blocks import Mlp, Model


class ModelProgram:
    """A run keeps the last hidden state of each token that a draw reads or a chunk asks for, in their order."""

    def __init__(
        self,
        model: Model,
        splits: Mapping[Mlp, SplitMlp],
        weights: Weights,
        caches: Caches,
        max_rows: int,
        adapters: Adapters | None = None,
    ) -> None:
        builder = Builder(model, weights, max_rows, adapters)
        hidden = builder.lasting_buffer(model.hidden_size)
        self._embed = add_embedding(builder, model.embedding, hidden)
        layer_inputs = add_layer_inputs(builder, model.layer_inputs, hidden) if model.layer_inputs else []
        blocks = BlockLowering(builder, caches, splits, hidden, layer_inputs)
        for block in model.blocks:
            blocks.add(block)
        self._program = builder.finish()
        self.op_names = [name for name, _ in builder.ops]

        final = Source(hidden, norm=model.final_norm)
        self._head = Head(builder, final, model.head, model.logit_cap) if model.head else None
        self._states = kernels.Buffer(max_rows, model.hidden_size)
        self._write_states = kernels.Transfer(final.native(), kernels.RowSink(self._states))

    @property
    def head(self) -> Head:
        if self._head is None:
            raise ValueError("the model has no head, so no token can be drawn")
        return self._head

    def batch_of(self, chunks: Sequence[Chunk]) -> kernels.Batch:
        """Refuses tokens and positions that the model does not have."""
        batch = kernels.Batch()
        for chunk in chunks:
            batch.add(
                chunk.tokens,
                chunk.start,
                chunk.pages,
                len(chunk.draws) + chunk.hidden_rows,
                chunk.window_pages,
                chunk.drafted,
                chunk.states,
                chunk.second_segment,
                chunk.adapter,
            )
        self._embed.check(batch)
        return batch

    def run(self, pool: kernels.ThreadPool, batch: kernels.Batch) -> None:
        self._program.run(pool, batch)

    def hidden_states(self, pool: kernels.ThreadPool, first: int, count: int) -> NDArray[np.float32]:
        """Of some of the kept tokens, after the final norm. The next call overwrites them."""
        self._write_states.apply(pool, first, count)
        return self._states.array()[:count]

    def seconds_by_op(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for name, seconds in zip(self.op_names, self._program.seconds(), strict=True):
            totals[name] = totals.get(name, 0.0) + seconds
        return totals

    def jobs_by_op(self) -> dict[str, list[kernels.Job]]:
        jobs: dict[str, list[kernels.Job]] = {}
        for name, own in zip(self.op_names, self._program.jobs(), strict=True):
            jobs.setdefault(name, []).extend(own)
        return jobs
