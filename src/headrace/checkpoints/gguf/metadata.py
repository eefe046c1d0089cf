"""The settings in a GGUF file's header."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from headrace.checkpoints.files import refuse_settings
from headrace.checkpoints.tensor import Tensors
from headrace.errors import CheckpointError

_Layers = Annotated[int, msgspec.Meta(ge=0, le=4096)]


class Metadata:
    """Keys go without the architecture's name in front. It remembers which have been read."""

    def __init__(self, keys: dict[str, Any], tensors: Tensors) -> None:
        self.architecture = str(keys.get("general.architecture"))
        self.path = tensors.path
        self._keys = keys
        self._tensors = tensors
        self._read: set[str] = set()

    def get(self, key: str, kind: Any = Any, default: Any = None) -> Any:
        full_key = f"{self.architecture}.{key}"
        self._read.add(key)
        if full_key not in self._keys:
            return default
        try:
            return msgspec.convert(self._keys[full_key], kind)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.path}: `{full_key}` is wrong or not supported: {error}") from None

    @property
    def layers(self) -> int:
        """Without the draft layers, which come last."""
        return int(self.get("block_count", _Layers, 0) - self.get("nextn_predict_layers", _Layers, 0))

    def by_layer(self, key: str) -> list[int]:
        """A count that is given once, or for each layer. It is 0 where it is missing."""
        counts = self.get(key, int | list[int], 0)
        if isinstance(counts, int):
            return [counts] * self.layers
        if len(counts) < self.layers:
            raise CheckpointError(f"{self.path}: `{self.architecture}.{key}` needs one entry for each layer")
        return list(counts[: self.layers])

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def rows(self, name: str) -> int | None:
        """The outputs of a matrix, or of each in a stack; None if there is no such tensor."""
        tensor = self._tensors.by_name.get(name)
        return tensor.shape[-2] if tensor and len(tensor.shape) > 1 else None

    def accept(self, key: str, *values: object) -> None:
        """Refuses any other value of a key."""
        self.refuse_unread({key: values})
        self._read.add(key)

    def refuse_unread(self, neutral: Mapping[str, tuple[object, ...]]) -> None:
        """Refuses each key of `neutral` that nothing has read, unless it has one of the values listed for it."""
        unread = {f"{self.architecture}.{key}": values for key, values in neutral.items() if key not in self._read}
        refuse_settings(self._keys, unread, self.path)
