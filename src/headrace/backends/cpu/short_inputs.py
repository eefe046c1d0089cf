"""Runs an encoder's shortest inputs in floats.

What rounding does to each token's state averages out over an input. With a word or two there is too little to average,
and int8 takes the vector several times further from the exact one than it does a sentence's.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from headrace.backends.cpu import kernels
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.program import ModelProgram
from headrace.backends.cpu.weights import PackedMatrix, Weights
from headrace.backends.interface import Chunk
from headrace.checkpoints.weights import FloatRows, FloatType, Matrix, QuantizedForm, to_float32
from headrace.models.blocks import Model, Vector

SHORT_TOKENS = 6  # with those that frame the text
MOST_WEIGHTS = 90_000_000  # twelve layers of width 768. At two bytes each they fit in the engine's working memory


class _Halved:
    """A matrix of floats, as float16."""

    form: FloatType | QuantizedForm = "float16"

    def __init__(self, whole: Matrix) -> None:
        self._whole = whole
        self.shape = whole.shape

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows:
        return to_float32(cast(FloatRows, self._whole.read(start, stop))).astype(np.float16)


class _HalvedWeights(Weights):
    """Holds some matrices in float16, and takes the others from `rounded`."""

    def __init__(self, matrices: list[Matrix], rounded: Weights) -> None:
        self._halved = {id(matrix): _Halved(matrix) for matrix in matrices}
        self._rounded = rounded
        super().__init__(self._halved.values(), keep_floats=True)

    def __getitem__(self, matrix: Matrix) -> PackedMatrix:
        halved = self._halved.get(id(matrix))
        return super().__getitem__(halved) if halved else self._rounded[matrix]


class ShortInputs:
    def __init__(self, program: ModelProgram, pool: kernels.ThreadPool) -> None:
        self._program = program
        self._pool = pool
        self._is_short = np.empty(0, bool)  # for each row of the last step

    @classmethod
    def of(
        cls, model: Model, weights: Weights, caches: Caches, pool: kernels.ThreadPool, threads: int, max_rows: int
    ) -> "ShortInputs | None":
        """None unless the model is a small encoder whose weights we have rounded."""
        matrices = [linear.weight for linear in model.linears]
        if model.is_causal or sum(math.prod(matrix.shape) for matrix in matrices) > MOST_WEIGHTS:
            return None
        if not all(weights[matrix].is_rounded_here for matrix in matrices):
            return None
        halved = _HalvedWeights(matrices, weights)
        halved.load(threads, lambda done, total: None)
        return cls(ModelProgram(model, {}, halved, caches, max_rows), pool)

    def run(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Computes the short ones, and returns the others. Only the model's own program has the adapters."""
        are_short = [len(chunk.tokens) <= SHORT_TOKENS and chunk.adapter is None for chunk in chunks]
        self._is_short = np.repeat(are_short, [chunk.hidden_rows for chunk in chunks])
        short = [chunk for chunk, is_short in zip(chunks, are_short, strict=True) if is_short]
        if short:
            self._program.run(self._pool, self._program.batch_of(short))
        return [chunk for chunk, is_short in zip(chunks, are_short, strict=True) if not is_short]

    def among(self, others: Vector) -> Vector:
        """The hidden states of all the last step's chunks, given those of the others."""
        count = int(self._is_short.sum())
        if not count:
            return others
        states = np.empty((len(self._is_short), others.shape[1]), np.float32)
        states[self._is_short] = self._program.hidden_states(self._pool, 0, count)
        states[~self._is_short] = others
        return states
