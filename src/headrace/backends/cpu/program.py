"""Lowers a model's coarse operations to a list of native ones over shared buffers."""

from collections.abc import Iterator, Sequence

from headrace.backends.cpu import kernels
from headrace.backends.cpu.weights import PackedMatrix, Weights
from headrace.backends.interface import Chunk
from headrace.errors import CheckpointError
from headrace.models.blocks import Attention, Linear, Mlp, Model, RmsNorm, Rope

LOGIT_ROWS = 72  # computed at a time; a row of logits can be over half a megabyte


class ModelProgram:
    def __init__(
        self,
        model: Model,
        heavy_parts: dict[Mlp, Mlp],
        weights: Weights,
        cache: kernels.KvCache,
        max_rows: int,
    ) -> None:
        self._weights = weights
        self._cache = cache
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int], kernels.Buffer] = {}
        self._angles: dict[Rope, kernels.Buffer] = {}
        self._ops: list[tuple[str, kernels.Op]] = []

        self._hidden = self._buffer("hidden", model.hidden_size)
        if weights[model.embedding.tokens].order is not None:
            raise CheckpointError("the embedding is quantised in groups that the CPU back end cannot look rows up in")
        self._ops.append(("embed", kernels.Embed(weights[model.embedding.tokens].native, self._hidden)))
        attentions = model.attentions
        for block in model.blocks:
            body = block.body
            if isinstance(body, Attention):
                self._add_attention(body, block.pre_norm, attentions.index(body), is_last=body is attentions[-1])
            else:
                self._add_mlps([body, heavy_parts[body]] if body in heavy_parts else [body], block.pre_norm)
        self._program = kernels.Program([op for _, op in self._ops])

        self._logits = kernels.Buffer(LOGIT_ROWS, model.head.weight.shape[0])
        (self._head,) = self._linears(self._hidden, [(model.head, self._logits)], norm=model.final_norm)

    def run(self, pool: kernels.ThreadPool, chunks: Sequence[Chunk]) -> None:
        """Compute the chunks, keeping the last hidden state of each token that a draw reads."""
        batch = kernels.Batch()
        for chunk in chunks:
            batch.add(chunk.tokens, chunk.start, chunk.pages, len(chunk.draws))
        self._program.run(pool, batch)

    def logits(self, pool: kernels.ThreadPool, first: int, count: int) -> kernels.Buffer:
        """The logits of up to LOGIT_ROWS of the kept tokens. The next call overwrites them."""
        self._head.apply(pool, first, count)
        return self._logits

    def seconds_by_op(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for (name, _), seconds in zip(self._ops, self._program.seconds(), strict=True):
            totals[name] = totals.get(name, 0.0) + seconds
        return totals

    def _add_attention(self, block: Attention, norm: RmsNorm, layer: int, is_last: bool) -> None:
        queries = self._buffer("queries", block.heads * block.head_size)
        mixed = self._buffer("mixed", block.heads * block.head_size)
        keys = self._buffer("keys", block.key_values.heads * block.head_size)
        values = self._buffer("values", block.key_values.heads * block.head_size)
        angles = self._angles_of(block.rope)

        targets = [(block.query, queries), (block.key_values.key, keys), (block.key_values.value, values)]
        self._ops += [("qkv", op) for op in self._linears(self._hidden, targets, norm=norm)]
        key_heads = kernels.RotaryHeads(keys, angles, *_norm_arguments(block.key_values.key_norm))
        self._ops.append(("store_kv", kernels.StoreKv(self._cache, layer, key_heads, values)))
        if is_last:  # every key and value is stored now, so the other rows have done their job
            self._ops.append(("keep_rows", kernels.KeepRows([self._hidden, queries, angles])))
        query_heads = kernels.RotaryHeads(queries, angles, *_norm_arguments(block.query_norm))
        self._ops.append(
            ("attend", kernels.Attend(self._cache, layer, query_heads, mixed, block.key_values.window or 0))
        )
        self._ops += [("output", op) for op in self._linears(mixed, [(block.output, self._hidden)])]

    def _add_mlps(self, blocks: list[Mlp], norm: RmsNorm) -> None:
        """Side by side: all read the residual stream before any adds to it. Their widths differ."""
        downs = []
        for block in blocks:
            gate = self._buffer("gate", block.up.weight.shape[0])
            up = self._buffer("up", block.up.weight.shape[0])
            targets = [(block.gate, gate), (block.up, up)]
            self._ops += [("gate_up", op) for op in self._linears(self._hidden, targets, norm=norm)]
            downs += [("down", op) for op in self._linears(up, [(block.down, self._hidden)], gate=gate)]
        self._ops += downs

    def _linears(
        self,
        source: kernels.Buffer,
        targets: list[tuple[Linear, kernels.Buffer]],
        norm: RmsNorm | None = None,
        gate: kernels.Buffer | None = None,
    ) -> Iterator[kernels.Linear]:
        """One operation for each form in which the matrices want `source`. The residual stream is added to."""
        groups: dict[PackedMatrix, list[kernels.Projection]] = {}
        for linear, output in targets:
            packed = self._weights[linear.weight]
            bias = [] if linear.bias is None else linear.bias.tolist()
            leader = next((other for other in groups if other.shares_input_with(packed)), packed)
            groups.setdefault(leader, []).append(
                kernels.Projection(packed.native, output, bias, output is self._hidden)
            )
        for leader, projections in groups.items():
            order = [] if leader.order is None else leader.order.tolist()
            yield kernels.Linear(kernels.LinearInput(source, gate, *_norm_arguments(norm), order), projections)

    def _angles_of(self, rope: Rope) -> kernels.Buffer:
        if rope not in self._angles:
            angles = self._angles[rope] = kernels.Buffer(self._max_rows, 2 * len(rope.frequencies))
            self._ops.append(("rope", kernels.RopeAngles(rope.frequencies.tolist(), rope.gain, angles)))
        return self._angles[rope]

    def _buffer(self, role: str, width: int) -> kernels.Buffer:
        if (role, width) not in self._buffers:
            self._buffers[role, width] = kernels.Buffer(self._max_rows, width)
        return self._buffers[role, width]


def _norm_arguments(norm: RmsNorm | None) -> tuple[list[float], float]:
    return ([], 0.0) if norm is None else (norm.weight.tolist(), norm.eps)
