"""A folder as transformers and the quantising tools write it."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.files import read_json, read_optional_json, validate
from headrace.checkpoints.layout import weight_files
from headrace.checkpoints.safetensors.awq import Awq
from headrace.checkpoints.safetensors.compressed_tensors import CompressedTensors
from headrace.checkpoints.safetensors.gptq import Gptq
from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.tensor import FloatMatrix, Tensors
from headrace.checkpoints.weights import Matrix
from headrace.errors import CheckpointError

_Method = Gptq | Awq | CompressedTensors
_METHODS: dict[str, type[_Method]] = {"gptq": Gptq, "awq": Awq, "compressed-tensors": CompressedTensors}


class SafetensorsCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.config_path = folder / "config.json"
        self.config = read_json(self.config_path)
        self._method = _read_method(self.config, self.config_path)
        headers = [read_header(path) for path in weight_files(folder)]
        self._tensors = Tensors(folder, {name: tensor for header in headers for name, tensor in header.items()})

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        quantized = self._method.matrix(self._tensors, layer, (outputs, inputs)) if self._method else None
        return quantized or FloatMatrix(self._tensors[f"{layer}.weight"], (outputs, inputs))

    def has_vector(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return self._tensors[name].expect((size,)).read_float32()


def _read_method(config: dict[str, Any], config_path: Path) -> _Method | None:
    source, settings = config_path, config.get("quantization_config") or config.get("compression_config")
    for name in ("quantize_config.json", "quant_config.json"):  # where older tools put it
        if not settings:
            source = config_path.with_name(name)
            settings = read_optional_json(source)
    if not settings:
        return None
    settings = validate(settings, dict[str, Any], source)
    method = str(settings.get("quant_method", "awq" if "w_bit" in settings else "gptq")).lower()
    if method not in _METHODS:
        raise CheckpointError(f"{source}: quantisation {method!r} is not supported (only {', '.join(_METHODS)})")
    return validate(settings, _METHODS[method], source)
