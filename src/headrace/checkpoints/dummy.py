"""Random weights in the shapes and formats that a config.json names, for `load_format="dummy"`.

Each matrix keeps the scale of its input, so that activations stay finite however deep the model is.
"""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import Checkpoint, text_settings
from headrace.checkpoints.files import read_json, validate
from headrace.checkpoints.safetensors.packed import ceil_div
from headrace.checkpoints.safetensors.quantization import read_method
from headrace.checkpoints.weights import Factor, FloatRows, FloatType, Matrix, QuantizedForm, QuantizedRows, row_type
from headrace.errors import CheckpointError

_BYTE_OF_ONE = {"int8": 1, "e8m0": 127, "e4m3": 0x38}


class _Formats(msgspec.Struct):
    dtype: FloatType | None = None
    torch_dtype: FloatType | None = None  # the older name


class DummyCheckpoint(Checkpoint):
    def __init__(self, config: dict[str, Any], config_path: Path = Path("config.json")) -> None:
        self.config = text_settings(config, config_path)
        self.config_path = config_path
        formats = validate(self.config, _Formats, config_path)
        self._float_type: FloatType = formats.dtype or formats.torch_dtype or "float16"
        self._method = read_method(config, config_path)

    @classmethod
    def open(cls, folder: Path) -> "DummyCheckpoint":
        if not folder.is_dir():
            raise CheckpointError(f"load_format dummy needs a folder with a config.json, but {folder} is a file")
        return cls(read_json(folder / "config.json"), folder / "config.json")

    def matrix(self, layer: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        seed = zlib.crc32(layer.encode())
        if self._method and layer.startswith("model.layers."):
            return _RandomMatrix((outputs, inputs), self._method.stated_form(layer, inputs) or self._float_type, seed)
        return _RandomMatrix((outputs, inputs), self._float_type, seed)

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return np.full(shape, 0.01 if name.endswith("bias") else 1.0, np.float32)


@dataclass(frozen=True, eq=False)
class _RandomMatrix:
    shape: tuple[int, int]
    form: FloatType | QuantizedForm
    seed: int

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        random = np.random.default_rng((self.seed, start))
        rows = stop - start
        inputs = self.shape[1]
        if isinstance(self.form, QuantizedForm):
            return _random_codes(self.form, rows, inputs, random)

        values = random.standard_normal((rows, inputs), np.float32)
        values /= math.sqrt(inputs)
        if self.form == "bfloat16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(row_type(self.form), copy=False)


def _random_codes(form: QuantizedForm, rows: int, inputs: int, random: np.random.Generator) -> QuantizedRows:
    """Without code 0, the values of the codes lie evenly around zero."""
    codes = random.integers(1, 1 << form.bits, (rows, inputs), np.uint8)
    variance = np.square(form.values[1:], dtype=np.float64).mean()
    groups = ceil_div(inputs, form.group_size)
    base = np.full((rows, ceil_div(groups, form.scale.span)), 1 / math.sqrt(variance * inputs), form.scale.dtype)
    ones = np.full((rows, groups), _BYTE_OF_ONE[form.scale.multiplier_type], np.int8)
    offset = Factor(base, np.zeros_like(ones)) if form.offset else None
    return QuantizedRows(codes, Factor(base, ones if form.scale.has_multiplier else None), offset)
