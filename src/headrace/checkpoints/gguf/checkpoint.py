"""A GGUF model, under the names that transformers uses."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import HEAD, Checkpoint, in_shape
from headrace.checkpoints.files import unsupported_architecture
from headrace.checkpoints.gguf.blocks import TYPE_NAMES
from headrace.checkpoints.gguf.config import NEUTRAL_VALUES, read_config
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.header import Header, read_header
from headrace.checkpoints.gguf.matrix import GgufMatrix, expert_matrices
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.checkpoints.layout import gguf_parts
from headrace.checkpoints.outline import outline_vector
from headrace.checkpoints.tensor import StoredTensor, Tensors
from headrace.checkpoints.views import ScaledMatrix
from headrace.checkpoints.weights import Matrix
from headrace.errors import CheckpointError

_TOWERS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # Ollama keeps them, and draft layers, in the same file


class GgufOutline(Checkpoint):
    """What the headers alone say of the tensors."""

    is_outline = True
    is_gguf = True

    def __init__(self, path: Path, dialects: Mapping[str, GgufDialect]) -> None:
        """`dialects` has one for each `general.architecture` that is supported."""
        headers = {part: read_header(part) for part in gguf_parts(path)}
        self.config_path = next(iter(headers))
        keys = headers[self.config_path].metadata
        if keys.get("split.count", 0) not in (0, len(headers)):
            raise CheckpointError(f"{path} is a part of a split model, whose files must keep their numbered names")
        stored = [tensor for part, header in headers.items() for tensor in stored_tensors(part, header)]
        self._tensors = Tensors(path, {tensor.name: tensor for tensor in stored})

        self.metadata = Metadata(keys, self._tensors)
        if self.metadata.architecture not in dialects:
            raise unsupported_architecture(path, self.metadata.architecture, dialects)
        self._dialect = dialects[self.metadata.architecture]
        self.pairs_neighbours = self._dialect.pairs_neighbours
        self.config = read_config(self.metadata, self._dialect)
        draft_layers = range(self.metadata.layers, self.metadata.get("block_count", int, 0))
        self._skipped = {f"blk.{layer}" for layer in draft_layers}

    def matrix(self, layer: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        shape = (outputs, inputs)
        tensor = in_shape(self._tensor(f"{layer}.weight"), shape)
        return self._finished(tensor.name, [GgufMatrix(tensor, shape)])[0]

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._read(in_shape(self._tensor(name), shape).expect(shape))

    def stack(self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False) -> list[Matrix]:
        tensor = self._tensor(f"{name}.weight")
        return self._finished(tensor.name, expert_matrices(tensor, count, (outputs, inputs)))

    def embedding_and_head(self, embedding: str, tokens: int, size: int, tied: bool) -> tuple[Matrix, Matrix]:
        return super().embedding_and_head(embedding, tokens, size, not self.has(HEAD))

    def has(self, name: str) -> bool:
        spellings = self._dialect.spellings(name)
        return any(spelling in self._tensors or f"{spelling}.weight" in self._tensors for spelling in spellings)

    def skip(self, name: str) -> None:
        self._skipped.update(self._dialect.spellings(name))

    def refuse_what_is_unread(self) -> None:
        self.metadata.refuse_unread(NEUTRAL_VALUES)
        passed_over = (*_TOWERS, *(f"{name}." for name in self._skipped))
        for name in sorted(self._tensors.unread()):
            if not f"{name}.".startswith(passed_over) and not name.endswith(".input_scale"):
                raise self._tensors[name].error("is not supported in this architecture")

    def _tensor(self, name: str) -> StoredTensor:
        spellings = self._dialect.spellings(name)
        return self._tensors[next((spelling for spelling in spellings if spelling in self._tensors), spellings[0])]

    def _finished(self, name: str, matrices: list[GgufMatrix]) -> list[Matrix]:
        """Checks that the matrices of a tensor are whole, and applies the scale that each may have beside it."""
        self._expect_whole(matrices[-1].stored)
        scale_name = f"{name.removesuffix('.weight')}.scale"
        if scale_name not in self._tensors or self._dialect.names_tensor(scale_name):
            return list(matrices)
        scales = self._read(self._tensors[scale_name].expect((len(matrices),)))
        return [ScaledMatrix(matrix, scale) for matrix, scale in zip(matrices, scales, strict=True)]

    def _expect_whole(self, tensor: StoredTensor) -> None:
        """An outline's file ends after its header."""

    def _read(self, tensor: StoredTensor) -> NDArray[np.float32]:
        return outline_vector(tensor.shape)


class GgufCheckpoint(GgufOutline):
    is_outline = False

    def _expect_whole(self, tensor: StoredTensor) -> None:
        tensor.expect_whole()

    def _read(self, tensor: StoredTensor) -> NDArray[np.float32]:
        return tensor.expect_whole().read_float32()


def stored_tensors(path: Path, header: Header) -> list[StoredTensor]:
    return [
        StoredTensor(name, path, header.data_start + offset, TYPE_NAMES.get(type_id, f"number {type_id}"), shape)
        for name, shape, type_id, offset in header.tensors
    ]
