"""Stand-ins for tensors that have not been fetched. They give a model its shapes, and so its size."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import FloatType, QuantizedForm


@dataclass(frozen=True, eq=False)
class OutlineMatrix:
    shape: tuple[int, int]
    form: FloatType | QuantizedForm

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> NoReturn:
        raise TypeError("an outline has no weights to read")


def outline_vector(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Ones that take no memory."""
    return np.broadcast_to(np.float32(1), shape)
