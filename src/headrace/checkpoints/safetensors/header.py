"""The header of a safetensors file. The format's own library needs PyTorch to read bfloat16."""

import math
from pathlib import Path
from typing import Annotated

import msgspec

from headrace.checkpoints.files import cut_off, open_file
from headrace.checkpoints.tensor import StoredTensor
from headrace.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {  # (our name, bytes); a tensor of another type is an error only if the model uses it
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8", 1),
    "F8_E8M0": ("e8m0", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I32": ("int32", 4),
}

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def read_header(path: Path) -> dict[str, StoredTensor]:
    with open_file(path) as file:
        file_size = path.stat().st_size
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > _MAX_HEADER_BYTES:
            raise CheckpointError(f"{path} is not a safetensors file")
        if data_start > file_size:
            raise cut_off(path, data_start)
        try:
            header = msgspec.json.decode(file.read(data_start - 8), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in header.items()}
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CheckpointError(f"{path} has a damaged header: {error}") from None
    needed = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > file_size:
        raise cut_off(path, needed)
    return {name: _stored(name, entry, path, data_start) for name, entry in entries.items()}


def _stored(name: str, entry: _Entry, path: Path, data_start: int) -> StoredTensor:
    begin, end = entry.data_offsets
    dtype, element_bytes = _DTYPES.get(entry.dtype, (entry.dtype, None))
    tensor = StoredTensor(name, path, data_start + begin, dtype, entry.shape)
    if element_bytes and end - begin != math.prod(entry.shape) * element_bytes:
        raise tensor.error(f"has {end - begin:,} bytes, which does not fit its shape {list(entry.shape)}")
    return tensor
