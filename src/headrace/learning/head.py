"""From vectors to a score for each label, by kernel ridge regression on the examples.

A score is near 1 for a text that lies among a label's examples, and all are near 0 for one that lies far from any.
The fit has a closed form, and so has what each example would score if it were left out.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indexes = NDArray[np.intp]

_SHARPNESS = 2.8  # an example counts e^-2.8 as much for an unrelated text as for its own
_RIDGE = 0.1
_LARGEST_FIT = 12_000  # examples; its matrix takes 576 MB. More are dealt into several fits, whose mean is taken
_FEWEST_IN_A_FIT = 10  # of one label's examples, if it has that many
_GRID = 2**11


class Evidence(NamedTuple):
    """What a head finds for some texts, a row for each."""

    scores: Floats  # [texts, labels]
    nearness: Floats  # to the nearest example, from 0 to 1

    def of(self, rows: Indexes | slice) -> "Evidence":
        return Evidence(self.scores[rows], self.nearness[rows])


@dataclass(frozen=True)
class Head:
    vectors: Floats  # [examples, width]
    weights: Floats  # [examples, labels]
    decay: float  # of an example's weight, with one minus its cosine

    @property
    def goes_by_nearest(self) -> bool:
        """With one text a label, the nearest is a better guess than any mixture."""
        examples, labels = self.weights.shape
        return bool(examples == labels)

    def weigh(self, vectors: Floats) -> Evidence:
        """A text's row is bit-identical alone or in a batch."""
        kernel = _kernel(_on_grid(vectors), self.vectors, self.decay)
        scores = np.matmul(kernel[:, np.newaxis], self.weights)  # one product for each text
        return Evidence(scores[:, 0], kernel.max(axis=1))

    def cosines(self, vector: Floats) -> Floats:
        """With each example."""
        return self.vectors @ _on_grid(vector)


def decay_for(unrelated: Floats) -> float:
    """Encoders differ in how far apart they put texts that have nothing in common, such as these."""
    cosines = (unrelated @ unrelated.T)[np.triu_indices(len(unrelated), 1)]
    return _SHARPNESS / max(1 - float(cosines.mean()), 1e-3)


def fit_head(vectors: Floats, labels: Indexes, decay: float) -> tuple[Head, Evidence]:
    """Also gives, for each example, what a head that was fitted without it finds. `vectors` have length 1."""
    vectors = _on_grid(vectors)
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    weights = np.zeros_like(targets)
    held_out = Evidence(np.empty_like(targets), np.empty(len(labels), np.float32))
    parts = _deal(labels)
    for rows in parts:
        own_weights, own = _fit(vectors[rows], targets[rows], decay)
        weights[rows] += own_weights / len(parts)
        held_out.scores[rows] = own.scores
        held_out.nearness[rows] = own.nearness
    head = Head(vectors, weights, decay)
    return replace(head, weights=targets) if head.goes_by_nearest else head, held_out


def _fit(vectors: Floats, targets: Floats, decay: float) -> tuple[Floats, Evidence]:
    from scipy import linalg  # late, so that a head from the cache does without it

    kernel = _kernel(vectors, vectors, decay)
    diagonal = kernel.diagonal().copy()
    np.fill_diagonal(kernel, 0)
    nearness = kernel.max(axis=1)
    np.fill_diagonal(kernel, diagonal + _RIDGE)

    # LAPACK works in place only on columns, and the matrix is symmetric.
    factor = linalg.cholesky(kernel.T, lower=True, overwrite_a=True, check_finite=False)
    weights = linalg.cho_solve((factor, True), targets, check_finite=False)
    inverse_factor, _ = linalg.lapack.strtri(factor, lower=True, overwrite_c=True)
    inverse_diagonal = np.einsum("ij,ij->j", inverse_factor, inverse_factor)
    return weights, Evidence(targets - weights / inverse_diagonal[:, np.newaxis], nearness)


def _deal(labels: Indexes) -> list[Indexes]:
    """Each fit gets its share of every label's examples. Those of a rare label are in several."""
    count = math.ceil(len(labels) / _LARGEST_FIT)
    parts: list[list[Indexes]] = [[] for _ in range(count)]
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        copies = min(count, math.ceil(count * _FEWEST_IN_A_FIT / len(rows)))
        dealt = np.repeat(rows, copies)
        for index, part in enumerate(parts):
            part.append(dealt[index::count])
    return [np.concatenate(part) for part in parts]


def _kernel(vectors: Floats, examples: Floats, decay: float) -> Floats:
    kernel: Floats = vectors @ examples.T
    kernel -= 1
    kernel *= decay
    np.exp(kernel, out=kernel)
    return kernel


def _on_grid(vectors: Floats) -> Floats:
    """Products of such unit vectors are exact in float32, so the order of their sums does not matter."""
    return np.round(vectors * _GRID) / np.float32(_GRID)
