"""Phi-3, 3.5 and 4: Llama with fused matrices. RoPE may turn only a part of each head, and may be `longrope`."""

from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, Positive
from headrace.models.reading.decoder import Decoder
from headrace.models.reading.settings import SLIDING, DecoderSettings


class _Phi3(DecoderSettings, kw_only=True):
    ROPE_DEFAULTS: ClassVar = {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096}

    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5

    def default_layer_type(self, layer: int) -> str:
        return SLIDING

    def window(self, layer: int) -> int | None:
        """Many of these models name a window that is longer than their context."""
        window = super().window(layer)
        return None if window is None or window >= self.max_position_embeddings else window


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _Phi3)
    blocks = []
    for layer in decoder.layers:
        blocks.append(Block(layer.norm("input_layernorm"), layer.attention(decoder.rope)))
        blocks.append(Block(layer.norm("post_attention_layernorm"), layer.mlp()))
    return decoder.model(blocks)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    """Only its tensors say that a file has `longrope`."""
    if not metadata.has_tensor("rope_factors_long.weight"):
        return {}
    scaling = {
        "rope_type": "longrope",
        "original_max_position_embeddings": metadata.get("rope.scaling.original_context_length"),
        "attention_factor": metadata.get("rope.scaling.attn_factor"),
    }
    return {"rope_scaling": scaling}


FAMILY = Family(
    build,
    model_types=["phi3"],
    classes=["Phi3ForCausalLM"],
    gguf=GgufDialect({"phi3": "phi3"}, names={"mlp.gate_up_proj": "ffn_up"}, settings=_gguf_settings, has_windows=True),
)
