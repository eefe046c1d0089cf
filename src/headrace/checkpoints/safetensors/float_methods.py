"""The settings of the tools that write only small floats. Each class is a checkpoint's `quantization_config`."""

from typing import Literal

import msgspec

from headrace.checkpoints.float4 import float4_form
from headrace.checkpoints.safetensors.small_floats import Tile, small_float_matrix
from headrace.checkpoints.tensor import Tensors
from headrace.checkpoints.weights import FloatType, Matrix, QuantizedForm

_MODELOPT_TILE = (128, 128)
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_MODELOPT_MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")


class Fp8(msgspec.Struct):
    """transformers' and vLLM's own."""

    weight_block_size: Tile | None = None
    fmt: Literal["e4m3"] | None = None
    expert_dtype: Literal["fp8"] | None = None

    def stated_form(self, layer: str, inputs: int) -> FloatType:
        return "float8"

    def matrix(self, tensors: Tensors, layer: str, shape: tuple[int, int]) -> Matrix | None:
        return small_float_matrix(tensors, layer, shape, [self.weight_block_size] if self.weight_block_size else [])


class Mxfp4(msgspec.Struct):
    """transformers' own, which quantises only experts."""

    def stated_form(self, layer: str, inputs: int) -> QuantizedForm | None:
        return float4_form("MXFP4", inputs) if ".experts." in layer else None

    def matrix(self, tensors: Tensors, layer: str, shape: tuple[int, int]) -> Matrix | None:
        return small_float_matrix(tensors, layer, shape)


class _ModelOptLayer(msgspec.Struct):
    quant_algo: str


class ModelOpt(msgspec.Struct):
    """NVIDIA's Model Optimizer."""

    quant_algo: str | None = None  # None if only the KV cache was calibrated
    quantized_layers: dict[str, _ModelOptLayer] = {}

    def __post_init__(self) -> None:
        unknown = self._algorithms() - {*_MODELOPT_FP8, *_MODELOPT_MXFP4, *_MODELOPT_NVFP4}
        if unknown:
            raise ValueError(f"`quant_algo` {min(unknown)} is not supported (only FP8, MXFP4 and NVFP4)")

    def stated_form(self, layer: str, inputs: int) -> FloatType | QuantizedForm | None:
        """That of the algorithm with the fewest bits."""
        algorithms = self._algorithms()
        if algorithms.intersection(_MODELOPT_MXFP4):
            return float4_form("MXFP4", inputs)
        if algorithms.intersection(_MODELOPT_NVFP4):
            return float4_form("NVFP4", inputs)
        return "float8" if algorithms else None

    def matrix(self, tensors: Tensors, layer: str, shape: tuple[int, int]) -> Matrix | None:
        return small_float_matrix(tensors, layer, shape, [_MODELOPT_TILE])

    def _algorithms(self) -> set[str]:
        names = [self.quant_algo, *(layer.quant_algo for layer in self.quantized_layers.values())]
        return {name.upper() for name in names if name} - {"MIXED_PRECISION"}
