"""What a family asks of a checkpoint, whatever its format."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.files import validate
from headrace.checkpoints.tensor import StoredTensor
from headrace.checkpoints.weights import Matrix

HEAD = "lm_head"


class Checkpoint(ABC):
    """Settings and tensors go by the names that transformers gives them in a model of text alone.

    A missing or misshapen tensor raises. Matrices stay on disk.
    """

    config: dict[str, Any]  # as in config.json
    config_path: Path  # the file to name when a setting is wrong
    is_outline = False  # if so, its tensors have shapes and no values
    is_gguf = False  # llama.cpp's converter changes some values, as their families know
    pairs_neighbours = False  # whether the channels of a head that RoPE turns together have been put side by side
    wants_logits = True  # if not, the final norm must hold no factor that belongs to the head
    wanted_context: int | None = None  # some models have other frequencies for a long context

    @abstractmethod
    def matrix(self, layer: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        """The weight of a layer such as `model.layers.0.mlp.up_proj`.

        `transposed` says that transformers stores it as [inputs, outputs].
        """

    @abstractmethod
    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small tensor such as `model.norm.weight`. It may be stored with further axes of length 1."""

    def stack(self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False) -> list[Matrix]:
        """The matrices in one tensor such as `model.layers.0.mlp.experts.down_proj`."""
        return [self.matrix(f"{name}.{index}", outputs, inputs) for index in range(count)]

    def embedding_and_head(self, embedding: str, tokens: int, size: int, tied: bool) -> tuple[Matrix, Matrix]:
        """One matrix twice, if they are the same. `tied` is what the settings say."""
        table = self.matrix(embedding, tokens, size)
        return table, table if tied else self.matrix(HEAD, tokens, size)

    def has(self, name: str) -> bool:
        """Whether a tensor or a layer is there. Without weights, only the settings say what a model has."""
        return False

    def skip(self, name: str) -> None:  # noqa: B027
        """Lets a tensor, or all those of a layer, go unread."""

    def refuse_what_is_unread(self) -> None:  # noqa: B027
        """Call it once the model is built: the answers might depend on what is left."""


def text_settings(config: dict[str, Any], source: Path) -> dict[str, Any]:
    """The settings of the text model, which a multimodal model keeps under `text_config`."""
    text = validate(config.get("text_config") or {}, dict[str, Any], source)
    if not text:
        return config
    outer = {key: config[key] for key in ("model_type", "dtype", "torch_dtype", "tie_word_embeddings") if key in config}
    settings = outer | {key: value for key, value in text.items() if value is not None or key not in outer}
    if config.get("tie_word_embeddings") is True:
        settings["tie_word_embeddings"] = True
    settings["architectures"] = config.get("architectures")
    settings["outer_model_type"] = config.get("model_type")
    return settings


def enclosing_names(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def in_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """The tensor with `shape`, if its own differs only in axes of length 1."""
    is_same = [length for length in tensor.shape if length != 1] == [length for length in shape if length != 1]
    return replace(tensor, shape=shape) if is_same else tensor
