"""Lowers what a model makes of its tokens before the first block."""

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source, native_norm
from headrace.checkpoints.exact import read_float32
from headrace.checkpoints.weights import Matrix
from headrace.errors import CheckpointError
from headrace.models.blocks import Embedding, LayerInputs, Model


def packed_matrices(model: Model) -> list[Matrix]:
    """All but the small tables that `add_embedding` keeps as plain rows."""
    embedding = model.embedding
    return [
        matrix for matrix in model.matrices if matrix is not embedding.positions and matrix is not embedding.segments
    ]


def add_embedding(builder: Builder, embedding: Embedding, hidden: kernels.Buffer) -> kernels.Embed:
    """The result can check a batch."""
    positions = _plain_rows(embedding.positions)
    segments = _plain_rows(embedding.segments)
    embed = kernels.Embed(_packed_table(builder, embedding.tokens), hidden, embedding.gain, positions, segments)
    builder.add("embed", embed)
    if embedding.norm:
        builder.add_transfer("embed", Source(hidden, norm=embedding.norm), Sink(hidden))
    return embed


def add_layer_inputs(builder: Builder, inputs: LayerInputs, hidden: kernels.Buffer) -> list[kernels.Buffer]:
    """A buffer for each slice."""
    width = inputs.table.shape[1]
    slice_width = len(inputs.norm.weight)
    projected = builder.buffer("projected", width)
    looked_up = builder.buffer("looked_up", width)
    slices = [builder.lasting_buffer(slice_width) for _ in range(width // slice_width)]
    builder.add_linears("layer_inputs", Source(hidden), [(inputs.projection, Sink(projected))])
    builder.add("layer_inputs", kernels.Embed(_packed_table(builder, inputs.table), looked_up, inputs.table_gain))
    builder.add("layer_inputs", kernels.SplitSlices(projected, native_norm(inputs.norm), looked_up, slices))
    return slices


def _packed_table(builder: Builder, table: Matrix) -> kernels.Matrix:
    packed = builder.weights[table]
    if packed.order is not None:
        raise CheckpointError("the embedding is quantised in groups that the CPU back end cannot look rows up in")
    return packed.native


def _plain_rows(table: Matrix | None) -> kernels.Buffer | None:
    if table is None:
        return None
    rows = kernels.Buffer(*table.shape)
    rows.array()[:] = read_float32(table, 0, table.shape[0])
    return rows
