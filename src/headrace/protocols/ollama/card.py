"""What Ollama's listings say of a model: the facts in its files, and the form in which it was loaded."""

import hashlib
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from headrace.checkpoints.files import open_file, read_json
from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.layout import gguf_parts
from headrace.errors import CheckpointError
from headrace.protocols import Json

if TYPE_CHECKING:
    from headrace.models.blocks import Model


# The values of GGUF's `general.file_type`.
_FILE_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 32: "BF16"}
_FILE_TYPES |= dict(enumerate(["Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"], 11))
_FILE_TYPES |= {4: "MXFP4", 21: "Q2_K_S", 25: "IQ4_NL", 30: "IQ4_XS", 38: "MXFP4", 39: "NVFP4"}
_FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_MAX_HEADER_BYTES = 100_000_000
_PACKED_TYPES = ("I32", "U8")
_LOADED_TYPES = _FLOAT_TYPES | {"int8": "INT8"}
_GGUF_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "vocab_size": "vocab_size",
}


@dataclass(frozen=True)
class Card:
    size: int
    digest: str
    modified_at: str
    details: Json
    model_info: Json

    def details_as(self, loaded: str) -> Json:
        """`loaded` is the engine's description of itself, if there is one."""
        return self.details | {"quantization_level": _loaded_level(self.details["quantization_level"], loaded)}


class _Tensor(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = (0,)  # the entry for metadata has none


def read_card(path: Path) -> Card:
    if path.is_dir():
        files = sorted(path.glob("*.safetensors"))
        info, stored_level = _describe_folder(path)
    else:
        files = gguf_parts(path)
        info, stored_level = _describe_gguf(files)
    sizes = [file.stat().st_size for file in files]
    modified = max(file.stat().st_mtime for file in files or [path])
    details = {
        "parent_model": "",
        "format": "safetensors" if path.is_dir() else "gguf",
        "family": info["general.architecture"],
        "families": [info["general.architecture"]],
        "parameter_size": _short(info["general.parameter_count"]),
        "quantization_level": stored_level,
    }
    digest = hashlib.sha256(f"{path.resolve()} {sizes} {modified}".encode(errors="replace")).hexdigest()
    return Card(sum(sizes), digest, datetime.fromtimestamp(modified, timezone.utc).isoformat(), details, info)


def _loaded_level(stored_level: str, loaded: str) -> str:
    """Quantised weights keep their codes, but a back end may round floats, or cast them."""
    if stored_level not in (*_FLOAT_TYPES.values(), "unknown") or "-bit" in loaded:
        return stored_level
    named = (_LOADED_TYPES[word] for word in re.findall(r"\w+", loaded) if word in _LOADED_TYPES)
    return next(named, stored_level)


def _describe_gguf(parts: list[Path]) -> tuple[Json, str]:
    headers = [read_header(part) for part in parts]
    info = {key: value for key, value in headers[0].metadata.items() if isinstance(value, str | int | float)}
    info["general.parameter_count"] = sum(math.prod(tensor.shape) for header in headers for tensor in header.tensors)
    return info, _FILE_TYPES.get(int(info.get("general.file_type", -1)), "unknown")


def _describe_folder(folder: Path) -> tuple[Json, str]:
    config = read_json(folder / "config.json")
    family = config.get("model_type", "unknown")
    info = {"general.architecture": family, "general.parameter_count": _count_parameters(folder)}
    text_config = config.get("text_config")  # of a model that also takes images
    sizes = text_config if isinstance(text_config, dict) else config
    info |= {f"{family}.{key}": sizes[name] for name, key in _GGUF_KEYS.items() if name in sizes}
    # Gemma 3 leaves the length at its family's default, and clients need it.
    if "model_type" in config and "max_position_embeddings" not in sizes:
        with suppress(CheckpointError):
            info[f"{family}.context_length"] = _outline(folder).context_length
    method = (config.get("quantization_config") or {}).get("quant_method", "").upper()
    return info, method or _FLOAT_TYPES.get(config.get("dtype") or config.get("torch_dtype", ""), "unknown")


def _count_parameters(folder: Path) -> int:
    """From the files' headers, unless they hold packed words. Only then is the model outlined, which takes longer."""
    tensors = [tensor for file in sorted(folder.glob("*.safetensors")) for tensor in _tensors_in(file)]
    if not any(tensor.dtype in _PACKED_TYPES for tensor in tensors):
        return sum(math.prod(tensor.shape) for tensor in tensors)
    matrices = {id(matrix): matrix for matrix in _outline(folder).matrices}  # a tied one counts once
    return sum(math.prod(matrix.shape) for matrix in matrices.values())


def _outline(folder: Path) -> "Model":
    from headrace.models.load import outline_model

    return outline_model(folder)


def _tensors_in(path: Path) -> list[_Tensor]:
    """The engine's own reader needs NumPy, which the front would then load at every start."""
    with open_file(path) as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
    try:
        return list(msgspec.json.decode(header, type=dict[str, _Tensor]).values())
    except (msgspec.DecodeError, UnicodeError) as error:
        raise CheckpointError(f"{path} is not a safetensors file: {error}") from None


def _short(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
