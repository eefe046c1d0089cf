"""A folder as transformers and the quantising tools write it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.files import read_json, refuse_settings
from headrace.checkpoints.layout import WEIGHTS, WEIGHTS_INDEX, adapter_error, weight_files
from headrace.checkpoints.outline import OutlineMatrix, outline_vector
from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.safetensors.quantization import read_method
from headrace.checkpoints.tensor import FloatMatrix, StoredTensor, Tensors
from headrace.checkpoints.weights import FloatType, Matrix

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_QUANTIZED_HEADS = ("lm_head.qweight", "lm_head.weight_packed")
_FLOAT_TYPES: dict[str, FloatType] = {"float32": "float32", "bfloat16": "bfloat16"}


class SafetensorsOutline:
    """What the settings alone say of the tensors."""

    def __init__(self, folder: Path) -> None:
        self.config_path = folder / "config.json"
        self.config = read_json(self.config_path)
        refuse_settings(self.config, {"transformers_weights": (WEIGHTS, WEIGHTS_INDEX)}, self.config_path)
        self._method = read_method(self.config, self.config_path)

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        form = self._method.stated_form(layer, inputs) if self._method else None
        if form and layer.startswith("model.layers."):
            return OutlineMatrix((outputs, inputs), form)
        stated = str(self.config.get("dtype") or self.config.get("torch_dtype"))
        return OutlineMatrix((outputs, inputs), _FLOAT_TYPES.get(stated, "float16"))

    def has_vector(self, name: str) -> bool:
        return False

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return outline_vector(size)


class SafetensorsCheckpoint(SafetensorsOutline):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        by_name: dict[str, StoredTensor] = {}
        for path in weight_files(folder):
            by_name |= read_header(path)
        for tensor in by_name.values():
            if ".lora_" in tensor.name:
                raise adapter_error(f"{tensor.path}: tensor {tensor.name}")

        if self.config.get("tie_word_embeddings") is True:
            if _EMBEDDING not in by_name and _HEAD in by_name:  # safetensors' own `save_model` keeps this name
                by_name[_EMBEDDING] = by_name.pop(_HEAD)
            self.config["tie_word_embeddings"] = not _has_own_head(by_name)
        self._tensors = Tensors(folder, by_name)

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        quantized = self._method.matrix(self._tensors, layer, (outputs, inputs)) if self._method else None
        return quantized or FloatMatrix(self._tensors[f"{layer}.weight"], (outputs, inputs))

    def has_vector(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return self._tensors[name].expect((size,)).read_float32()


def _has_own_head(by_name: dict[str, StoredTensor]) -> bool:
    """A stored head that differs from the embedding outranks the settings, as in transformers."""
    if any(name in by_name for name in _QUANTIZED_HEADS):
        return True
    return _HEAD in by_name and not by_name[_HEAD].equals(by_name[_EMBEDDING])
