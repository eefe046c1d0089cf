"""A folder as transformers and the quantising tools write it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import HEAD, Checkpoint, enclosing_names, in_shape, text_settings
from headrace.checkpoints.files import read_json, refuse_settings
from headrace.checkpoints.layout import WEIGHTS, WEIGHTS_INDEX, adapter_error, weight_files
from headrace.checkpoints.outline import OutlineMatrix, outline_vector
from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.safetensors.matrices import StoredMatrices
from headrace.checkpoints.safetensors.quantization import read_method
from headrace.checkpoints.tensor import StoredTensor, Tensors
from headrace.checkpoints.weights import FloatType, Matrix

_FLOAT_TYPES: dict[str, FloatType] = {"float32": "float32", "bfloat16": "bfloat16"}
_TEXT_MODEL = "language_model"
# What a name may have in place of its root, such as `model`.
_ROOTS = (
    "{root}.language_model.",  # a multimodal model's two ways
    "language_model.{root}.",
    "{root}.language_model.language_model.language_model.",  # how some versions of transformers saved Qwen3.5
    "{root}.",
    "language_model.",  # a model that was saved without a head
    "",
)
_MAX_NAME_PARTS = 32
# What trainers save besides weights, and the KV cache's scales, which a model of floats may have too.
_BUFFERS = ("inv_freq", "cos_cached", "sin_cached", "position_ids", "k_scale", "v_scale", "kv_scale")
_OTHER_MODULES = frozenset(["mtp", "v_head", "visual"])  # draft layers, the value head of training, and a stray tower


class SafetensorsOutline(Checkpoint):
    """What the settings alone say of the tensors."""

    is_outline = True

    def __init__(self, folder: Path) -> None:
        self.config_path = folder / "config.json"
        whole = read_json(self.config_path)
        refuse_settings(whole, {"transformers_weights": (WEIGHTS, WEIGHTS_INDEX)}, self.config_path)
        self.config = text_settings(whole, self.config_path)
        self._method = read_method(whole, self.config_path)

    def matrix(self, layer: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        quantized = self._method.stated_form(layer, inputs) if self._method and ".layers." in layer else None
        stated = str(self.config.get("dtype") or self.config.get("torch_dtype"))
        return OutlineMatrix((outputs, inputs), quantized or _FLOAT_TYPES.get(stated, "float16"))

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return outline_vector(shape)


class SafetensorsCheckpoint(SafetensorsOutline):
    is_outline = False

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        by_name: dict[str, StoredTensor] = {}
        for path in weight_files(folder):
            by_name |= read_header(path)
        for tensor in by_name.values():
            if ".lora_" in tensor.name:
                raise adapter_error(f"{tensor.path}: tensor {tensor.name}")
            if tensor.name.count(".") > _MAX_NAME_PARTS:
                raise tensor.error("is not supported in this architecture")
        self._tensors = Tensors(folder, by_name)
        self._matrices = StoredMatrices(self._tensors, self._method)
        self._names = {enclosing for name in by_name for enclosing in enclosing_names(name)}
        self._skipped: set[str] = set()

    def matrix(self, layer: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        return self._matrices.matrix(self._stored_name(layer), (outputs, inputs), transposed)

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return in_shape(self._tensors[self._stored_name(name)], shape).expect(shape).read_float32()

    def stack(self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False) -> list[Matrix]:
        return self._matrices.experts(self._stored_name(name), count, (outputs, inputs), transposed)

    def embedding_and_head(self, embedding: str, tokens: int, size: int, tied: bool) -> tuple[Matrix, Matrix]:
        if tied and self.has(HEAD):
            if not self.has(embedding):  # safetensors' own `save_model` keeps only the head's name
                embedding = HEAD
            else:
                tied = self._are_equal(embedding, HEAD)  # a head that differs outranks the settings, as in transformers
        return super().embedding_and_head(embedding, tokens, size, tied)

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._names

    def skip(self, name: str) -> None:
        self._skipped.add(self._stored_name(name))

    def refuse_what_is_unread(self) -> None:
        has_towers = _TEXT_MODEL in self._names or f"model.{_TEXT_MODEL}" in self._names
        for name in sorted(self._matrices.unread()):
            is_in_tower = has_towers and _TEXT_MODEL not in name and not name.startswith(HEAD)
            *modules, last = name.split(".")
            is_never_read = last in _BUFFERS or not _OTHER_MODULES.isdisjoint(modules)
            if not is_in_tower and not is_never_read and self._skipped.isdisjoint(enclosing_names(name)):
                raise self._tensors[name].error("is not supported in this architecture")

    def _stored_name(self, name: str) -> str:
        root, _, rest = name.partition(".")
        if root == HEAD:
            return f"{_TEXT_MODEL}.{name}" if f"{_TEXT_MODEL}.{HEAD}" in self._names else name
        child = rest.partition(".")[0]
        for form in _ROOTS:
            prefix = form.format(root=root)
            if prefix + child in self._names:
                return prefix + rest
        return name

    def _are_equal(self, first_layer: str, second_layer: str) -> bool:
        first = self._tensors.get(f"{self._stored_name(first_layer)}.weight")
        second = self._tensors.get(f"{self._stored_name(second_layer)}.weight")
        return first is not None and second is not None and first.equals(second)
