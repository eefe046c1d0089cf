"""What an architecture asks of a checkpoint, whatever its format."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Matrix


class Checkpoint(Protocol):
    """Settings and tensors go by the names that transformers gives them. A missing or misshapen tensor raises."""

    config: dict[str, Any]  # as in config.json
    config_path: Path  # the file to name when a setting is wrong

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        """The weight of a layer such as `model.layers.0.mlp.up_proj`, still on disk."""

    def has_vector(self, name: str) -> bool: ...

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        """A tensor such as `model.norm.weight`."""
