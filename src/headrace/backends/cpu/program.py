"""A model as one list of native operations."""

from collections.abc import Sequence

from headrace.backends.cpu import kernels
from headrace.backends.cpu.attention import AttentionLowering
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.mlp import add_mlps
from headrace.backends.cpu.weights import Weights
from headrace.backends.interface import Chunk
from headrace.errors import CheckpointError
from headrace.models.blocks import Attention, Mlp, Model

LOGIT_ROWS = 72  # computed at a time; a row of logits can be over half a megabyte


class ModelProgram:
    def __init__(
        self, model: Model, heavy_parts: dict[Mlp, Mlp], weights: Weights, caches: Caches, max_rows: int
    ) -> None:
        builder = Builder(model, weights, max_rows)
        attention = AttentionLowering(builder, caches)
        hidden = builder.lasting_buffer(model.hidden_size)
        if weights[model.embedding.tokens].order is not None:
            raise CheckpointError("the embedding is quantised in groups that the CPU back end cannot look rows up in")
        builder.add("embed", kernels.Embed(weights[model.embedding.tokens].native, hidden))
        for block in model.blocks:
            body = block.body
            source = Source(hidden, norm=block.pre_norm)
            sink = Sink(hidden, adds=True)
            if isinstance(body, Attention):
                attention.add(body, source, sink)
            else:
                assert isinstance(body, Mlp)
                add_mlps(builder, [body, heavy_parts[body]] if body in heavy_parts else [body], source, sink)
        self._names = [name for name, _ in builder.ops]
        self._program = kernels.Program([op for _, op in builder.ops])

        assert model.head
        self._logits = kernels.Buffer(LOGIT_ROWS, model.head.weight.shape[0])
        (self._head,) = builder.linears(Source(hidden, norm=model.final_norm), [(model.head, Sink(self._logits))])

    def run(self, pool: kernels.ThreadPool, chunks: Sequence[Chunk]) -> None:
        """Compute the chunks, keeping the last hidden state of each token that is asked about."""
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
            )
        self._program.run(pool, batch)

    def logits(self, pool: kernels.ThreadPool, first: int, count: int) -> kernels.Buffer:
        """The logits of up to LOGIT_ROWS of the kept tokens. The next call overwrites them."""
        self._head.apply(pool, first, count)
        return self._logits

    def seconds_by_op(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for name, seconds in zip(self._names, self._program.seconds(), strict=True):
            totals[name] = totals.get(name, 0.0) + seconds
        return totals
