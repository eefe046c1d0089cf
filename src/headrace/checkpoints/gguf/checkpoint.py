"""A GGUF model, under the names that transformers uses."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.gguf.config import read_config, refuse_unsupported_keys
from headrace.checkpoints.gguf.header import Header, read_header
from headrace.checkpoints.gguf.matrix import GgufMatrix, split_rotary_pairs
from headrace.checkpoints.layout import gguf_parts
from headrace.checkpoints.outline import outline_vector
from headrace.checkpoints.tensor import StoredTensor, Tensors
from headrace.errors import CheckpointError

# Types that are not supported are here too, so that an error can name them.
_TYPE_NAMES = {
    0: "float32", 1: "float16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL",
    21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "bfloat16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip

_NAME_PARTS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


class GgufOutline:
    """What the headers alone say of the tensors."""

    def __init__(self, path: Path) -> None:
        headers = {part: read_header(part) for part in gguf_parts(path)}
        self.config_path = next(iter(headers))
        self._metadata = headers[self.config_path].metadata
        if self._metadata.get("split.count", 0) not in (0, len(headers)):
            raise CheckpointError(f"{path} is a part of a split model, whose files must keep their numbered names")
        stored = [tensor for part, header in headers.items() for tensor in _stored(part, header)]
        self._tensors = Tensors(path, {tensor.name: tensor for tensor in stored})
        self._unused = set(self._tensors.by_name)
        self.config = read_config(self._metadata, self._tensors)

    def matrix(self, layer: str, outputs: int, inputs: int) -> GgufMatrix:
        return GgufMatrix(self._use(f"{layer}.weight"), (outputs, inputs), self._rotary_heads(layer))

    def has_vector(self, name: str) -> bool:
        return _gguf_name(name) in self._tensors

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        self._use(name).expect((size,))
        return outline_vector(size)

    def refuse_what_is_unused(self) -> None:
        """Call it once the model is built. A file holds only what its answers depend on."""
        refuse_unsupported_keys(self._metadata, self._tensors)
        if self._unused:
            raise self._tensors[min(self._unused)].error("is not supported in this architecture")

    def _use(self, name: str) -> StoredTensor:
        tensor = self._tensors[_gguf_name(name)]
        self._unused.discard(tensor.name)
        return tensor

    def _rotary_heads(self, name: str) -> int | None:
        """The number of heads in a tensor whose rows llama.cpp has reordered."""
        heads: int = self.config["num_attention_heads"]
        if self.config["model_type"] not in ("llama", "granite"):
            return None
        if ".k_proj" in name:
            return self.config.get("num_key_value_heads") or heads
        return heads if ".q_proj" in name else None


class GgufCheckpoint(GgufOutline):
    def matrix(self, layer: str, outputs: int, inputs: int) -> GgufMatrix:
        matrix = super().matrix(layer, outputs, inputs)
        matrix.stored.expect_whole()
        return matrix

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        vector = self._use(name).expect((size,)).expect_whole().read_float32()
        heads = self._rotary_heads(name)
        return split_rotary_pairs(vector, size // heads) if heads else vector


def _stored(path: Path, header: Header) -> list[StoredTensor]:
    return [
        StoredTensor(name, path, header.data_start + offset, _TYPE_NAMES.get(type_id, f"number {type_id}"), shape)
        for name, shape, type_id, offset in header.tensors
    ]


def _gguf_name(name: str) -> str:
    for ours, theirs in _NAME_PARTS.items():
        name = name.replace(ours, theirs)
    return name
