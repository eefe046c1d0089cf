"""A folder as transformers writes it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.files import read_json
from headrace.checkpoints.layout import weight_files
from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.tensor import FloatMatrix, Tensors
from headrace.checkpoints.weights import Matrix


class SafetensorsCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.config_path = folder / "config.json"
        self.config = read_json(self.config_path)
        headers = [read_header(path) for path in weight_files(folder)]
        self._tensors = Tensors(folder, {name: tensor for header in headers for name, tensor in header.items()})

    def has_matrix(self, layer: str) -> bool:
        return f"{layer}.weight" in self._tensors

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        return FloatMatrix(self._tensors[f"{layer}.weight"], (outputs, inputs))

    def has_vector(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return self._tensors[name].expect((size,)).read_float32()
