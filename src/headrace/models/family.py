"""What each file in `families` declares."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.models.blocks import Model


@dataclass(frozen=True)
class Family:
    build: Callable[[Checkpoint], Model]
    model_types: Collection[str]  # in config.json, those of multimodal wrappers too
    classes: Collection[str]  # in its `architectures`
    gguf: GgufDialect | None = None
