"""Finds a layer's matrix, or a stack of experts' matrices, among a folder's tensors, in whatever format it has."""

import math
from dataclasses import replace

from headrace.checkpoints.safetensors.quantization import Method
from headrace.checkpoints.tensor import FloatMatrix, StoredTensor, Tensors
from headrace.checkpoints.weights import Matrix

_PARTS = (
    *("weight", "weight_packed", "qweight"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_zero_point", "weight_g_idx"),
    *("scales", "qzeros", "g_idx"),
)
# A stack is often a parameter rather than a module, and then the names of its parts end in these ways instead.
_PARAMETER_ENDINGS = {
    "": "weight",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
_STACK_ENDINGS = {f".{part}": part for part in _PARTS} | _PARAMETER_ENDINGS

# What quantisers keep for rounding activations and the KV cache, which a back end does in its own way.
_BY_PRODUCTS = (
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale"),
    *("output_scale", "output_zero_point", ".prob_scale", ".kv_scale"),
    *(f".{projection}_{factor}" for projection in "qkv" for factor in ("scale", "zero_point", "global_scale")),
    *(".k_proj.k_bias", ".v_proj.v_bias"),
    *(".weight_shape", ".weight_zero_point"),  # the settings say both
)


class StoredMatrices:
    def __init__(self, tensors: Tensors, method: Method | None) -> None:
        self._tensors = tensors
        self._method = method

    def matrix(self, layer: str, shape: tuple[int, int], transposed: bool = False) -> Matrix:
        """With `transposed`, floats are stored as [inputs, outputs]."""
        quantized = self._method.matrix(self._tensors, layer, shape) if self._method else None
        if quantized:
            return quantized
        floats = self._tensors[f"{layer}.weight"]
        return FloatMatrix(floats.transposed() if transposed else floats, shape)

    def experts(self, name: str, count: int, shape: tuple[int, int], transposed: bool = False) -> list[Matrix]:
        """The matrices of a stack.

        One that is a plain parameter may be [count, inputs, outputs]. Where it is square, `transposed` says so.
        """
        endings = [ending for ending in _STACK_ENDINGS if name + ending in self._tensors]
        stacks = {_STACK_ENDINGS[ending]: self._tensors[name + ending] for ending in endings or [""]}
        if "_blocks" in endings:
            stacks["weight_packed"] = _join_groups(stacks["weight_packed"])
        if "" not in endings:
            transposed = False
        elif len(set(stacks["weight"].shape[1:])) == 2:
            transposed = stacks["weight"].shape[-1] == shape[0]

        matrices = []
        for index in range(count):
            parts = {f"{name}.{part}": _of_expert(stack, index, count) for part, stack in stacks.items()}
            if transposed:
                parts = {key: part.transposed() if len(part.shape) == 2 else part for key, part in parts.items()}
            matrices.append(StoredMatrices(Tensors(self._tensors.path, parts), self._method).matrix(name, shape))
        return matrices

    def unread(self) -> list[str]:
        """The tensors that nothing has taken, but for those that hold no weights."""
        return [name for name in self._tensors.unread() if not (self._method and name.endswith(_BY_PRODUCTS))]


def _join_groups(blocks: StoredTensor) -> StoredTensor:
    """[experts, outputs, groups, bytes of a group] becomes [experts, outputs, bytes]."""
    return replace(blocks, shape=(*blocks.shape[:2], math.prod(blocks.shape[2:])))


def _of_expert(stack: StoredTensor, index: int, count: int) -> StoredTensor:
    if math.prod(stack.shape) == 1:  # one scale serves them all
        return replace(stack, shape=())
    if stack.shape[:1] != (count,):
        raise stack.error(f"has shape {list(stack.shape)}, but the model's settings call for {count} experts")
    return stack.part(index)
