"""A file as llama.cpp's convert_lora_to_gguf.py writes it."""

from pathlib import Path

from headrace.checkpoints.adapters.stored import Factors, StoredAdapter, matrix_shape, paired
from headrace.checkpoints.files import refuse_settings, validate
from headrace.checkpoints.gguf.checkpoint import stored_tensors
from headrace.checkpoints.gguf.header import read_any_header
from headrace.checkpoints.gguf.matrix import GgufMatrix
from headrace.checkpoints.tensor import StoredTensor
from headrace.errors import CheckpointError

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {"adapter.type": ("lora",), "adapter.alora.invocation_tokens": ((),)}


def read_gguf(path: Path) -> StoredAdapter:
    header = read_any_header(path)
    keys = header.metadata
    if keys.get("general.type") != "adapter":
        raise CheckpointError(f"{path} is not an adapter: its `general.type` is not 'adapter'")
    refuse_settings(keys, _NEUTRAL_VALUES, path)
    alpha = validate(keys.get("adapter.lora.alpha", 0), float, path)

    halves: dict[str, dict[str, StoredTensor]] = {"a": {}, "b": {}}
    for tensor in stored_tensors(path, header):
        layer, _, half = tensor.name.rpartition(".weight.lora_")
        if half not in halves:
            raise tensor.error("is not supported: an adapter may hold only the `lora_a` and `lora_b` of linear layers")
        halves[half][layer] = tensor

    layers = {}
    for layer, down, up in paired(halves["a"], halves["b"]):
        gain = alpha / down.shape[0] if alpha else 1.0
        layers[layer] = Factors(down, _matrix(down), _matrix(up), gain)
    return StoredAdapter(path, layers, str(keys.get("general.architecture")))


def _matrix(tensor: StoredTensor) -> GgufMatrix:
    matrix = GgufMatrix(tensor, matrix_shape(tensor))
    matrix.stored.expect_whole()
    return matrix
