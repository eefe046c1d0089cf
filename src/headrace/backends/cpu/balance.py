"""Evens out the channels that an encoder's int8 products read.

An encoder's residual stream has a few channels that are up to 50 times the others, and nothing norms it on its way into
a product. The error that rounding brings grows with the length of the input times that of the weights. Dividing a
channel by a number and multiplying its weights by the same leaves the product as it is, and shortens the two together.
"""

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import kernels
from headrace.backends.cpu.blocks import BlockLowering
from headrace.backends.cpu.builder import Builder
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.embedding import add_embedding
from headrace.backends.cpu.weights import Weights
from headrace.checkpoints.exact import read_float32
from headrace.checkpoints.weights import Matrix
from headrace.models.blocks import Attention, Block, Mlp, Model, Vector

# The large channels show whatever the text is, and most at the ends of an input, so the samples are short.
SAMPLE_LENGTHS = (2, 2, 3, 3, 4, 6, 8, 12, 24)
TOKEN_STRIDE = 7919  # a prime, which scatters the samples' tokens over any vocabulary
FLOOR = 0.1  # of the median channel's power, added to each: one that is quiet in the samples may not be so in use


def balance_channels(model: Model, weights: Weights, caches: Caches, pool: kernels.ThreadPool) -> None:
    """Runs samples through the loaded `weights` a block at a time, and rounds those that read the stream again."""
    if model.is_causal or not any(_stream_readers(block, weights) for block in model.blocks):
        return
    batch, rows = _samples(model)
    builder = Builder(model, weights, rows)
    hidden = builder.lasting_buffer(model.hidden_size)
    add_embedding(builder, model.embedding, hidden)
    lowering = BlockLowering(builder, caches, {}, hidden, [])
    for block in model.blocks:
        kernels.Program([op for _, op in builder.ops]).run(pool, batch)
        builder.ops.clear()
        if readers := _stream_readers(block, weights):
            _balance(readers, hidden.array(), weights)
        lowering.add(block)


def _samples(model: Model) -> tuple[kernels.Batch, int]:
    batch = kernels.Batch()
    rows = 0
    for length in SAMPLE_LENGTHS:
        count = min(length, model.context_length)
        batch.add([row * TOKEN_STRIDE % model.vocabulary_size for row in range(rows, rows + count)], 0, [], count)
        rows += count
    return batch, rows


def _stream_readers(block: Block, weights: Weights) -> list[Matrix]:
    """The int8 matrices that read the stream as it is."""
    body = block.body
    if block.pre_norm or not isinstance(body, Attention | Mlp):
        return []
    linears = (body.gate, body.up) if isinstance(body, Mlp) else (body.query, *body.key_values.linears)
    return [linear.weight for linear in linears if linear and weights[linear.weight].is_rounded_here]


def _balance(readers: list[Matrix], inputs: NDArray[np.float32], weights: Weights) -> None:
    floats = [read_float32(matrix, 0, matrix.shape[0]) for matrix in readers]
    # This makes the product of the two lengths least, by the Cauchy-Schwarz inequality.
    gains = np.sqrt(np.sqrt(_relative_powers(np.concatenate(floats)) / _relative_powers(inputs)))
    for matrix, rows in zip(readers, floats, strict=True):
        weights[matrix].input_gains = gains
        weights[matrix].native.write_floats(0, rows / gains)


def _relative_powers(rows: NDArray[np.float32]) -> Vector:
    powers = np.square(rows).mean(axis=0)
    relative: Vector = powers / (np.median(powers) or np.float32(1)) + np.float32(FLOOR)
    return relative
