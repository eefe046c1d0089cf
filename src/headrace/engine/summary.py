"""The arithmetic of pooling. Each input is computed alone and in order, so no batch or chunk changes a bit of it."""

import math

import numpy as np

from headrace.models.blocks import Dense, Vector
from headrace.pooling import Method


class Summary:
    """Of an input's hidden states so far. Those before position `skipped` do not count."""

    def __init__(self, methods: tuple[Method, ...], skipped: int) -> None:
        self._methods = methods
        self._skipped = skipped
        self._parts: dict[Method, Vector] = {}
        self._length = 0

    def add(self, rows: Vector, position: int) -> None:
        """The states of the next tokens, of which the first is at `position`."""
        self._length = position + len(rows)
        counted = rows[max(0, self._skipped - position) :]
        if len(counted):
            for method in self._methods:
                self._parts[method] = self._fold(method, counted)

    def vector(self, layers: tuple[Dense, ...]) -> Vector:
        vector = np.concatenate([self._parts[method] / self._divisor(method) for method in self._methods])
        for layer in layers:
            vector = _apply(layer, vector)
        return vector

    def _fold(self, method: Method, rows: Vector) -> Vector:
        if method == "cls":
            return self._parts.get(method, np.array(rows[0]))
        if method == "last":
            return np.array(rows[-1])
        if method == "weighted_mean":
            weights = np.arange(self._length - len(rows), self._length, dtype=np.float32) + 1
            rows = rows * weights[:, None]
        if method in self._parts:
            rows = np.vstack([self._parts[method], rows])
        # NumPy reduces the first axis a row at a time.
        folded: Vector = rows.max(axis=0) if method == "max" else rows.sum(axis=0)
        return folded

    def _divisor(self, method: Method) -> float:
        count = self._length - self._skipped
        match method:
            case "mean":
                return count
            case "mean_sqrt_len":
                return math.sqrt(count)
            case "weighted_mean":
                return count * (self._skipped + 1 + self._length) / 2
            case _:
                return 1


def _apply(layer: Dense, vector: Vector) -> Vector:
    result = layer.weight @ vector
    if layer.bias is not None:
        result += layer.bias
    if layer.activation == "tanh":
        np.tanh(result, out=result)
    elif layer.activation == "relu":
        np.maximum(result, 0, out=result)
    return result
