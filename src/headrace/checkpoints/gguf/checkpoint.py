"""A GGUF model, under the names that transformers uses."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.gguf.header import Header, read_header
from headrace.checkpoints.gguf.matrix import GgufMatrix, split_rotary_pairs
from headrace.checkpoints.layout import gguf_parts
from headrace.checkpoints.tensor import StoredTensor, Tensors
from headrace.checkpoints.weights import Matrix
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
_CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rotary_dim": "rope.dimension_count",
}
_ROPE_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


class GgufCheckpoint:
    def __init__(self, path: Path) -> None:
        headers = {part: read_header(part) for part in gguf_parts(path)}
        self.config_path = next(iter(headers))
        metadata = headers[self.config_path].metadata
        if metadata.get("split.count", 0) not in (0, len(headers)):
            raise CheckpointError(f"{path} is a part of a split model, whose files must keep their numbered names")
        self._tensors = Tensors(path, {t.name: t for part, header in headers.items() for t in _stored(part, header)})
        self.config = _config(metadata, self._tensors)

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        return GgufMatrix(self._tensors[_gguf_name(f"{layer}.weight")], (outputs, inputs), self._rotary_heads(layer))

    def has_vector(self, name: str) -> bool:
        return _gguf_name(name) in self._tensors

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        vector = self._tensors[_gguf_name(name)].expect((size,)).expect_whole().read_float32()
        heads = self._rotary_heads(name)
        return split_rotary_pairs(vector, size // heads) if heads else vector

    def _rotary_heads(self, name: str) -> int | None:
        """The number of heads in a tensor whose rows llama.cpp has reordered."""
        heads: int = self.config["num_attention_heads"]
        if self.config["model_type"] != "llama":
            return None
        if ".k_proj" in name:
            return self.config.get("num_key_value_heads") or heads
        return heads if ".q_proj" in name else None


def _stored(path: Path, header: Header) -> list[StoredTensor]:
    return [
        StoredTensor(name, path, header.data_start + offset, _TYPE_NAMES.get(type_id, f"number {type_id}"), shape)
        for name, shape, type_id, offset in header.tensors
    ]


def _gguf_name(name: str) -> str:
    for ours, theirs in _NAME_PARTS.items():
        name = name.replace(ours, theirs)
    return name


def _config(metadata: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if own.get("expert_count"):
        raise CheckpointError(f"{tensors.path} is a mixture of experts, which is not supported")
    config = {ours: own[theirs] for ours, theirs in _CONFIG_KEYS.items() if theirs in own}
    config["model_type"] = architecture
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if "token_embd.weight" in tensors:
        config["vocab_size"] = next(iter(tensors["token_embd.weight"].shape), 0)
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind != "none" and (factor or kind != "linear"):
        details = {ours: own.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
        config["rope_scaling"] = {"rope_type": kind, "factor": factor} | details
    return config
