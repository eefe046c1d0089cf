"""GLM-4: RoPE over half of each head, in pairs of neighbours. From GLM-4-0414 on, a norm follows each body too."""

from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, Positive, Size
from headrace.models.reading.decoder import Decoder
from headrace.models.reading.settings import DecoderSettings


class _Glm4(DecoderSettings, kw_only=True):
    ROPE_DEFAULTS: ClassVar = {"partial_rotary_factor": 0.5}

    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1.5625e-7
    attention_bias: bool = True

    def needs_bias(self, projection: str) -> bool:
        return self.attention_bias and projection != "o"


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _Glm4)
    has_post_norms = checkpoint.config["model_type"] == "glm4"
    blocks = []
    for layer in decoder.layers:
        attention = layer.attention(decoder.rope, pairs_neighbours=True)
        after_attention = layer.norm("post_self_attn_layernorm") if has_post_norms else None
        after_mlp = layer.norm("post_mlp_layernorm") if has_post_norms else None
        blocks.append(Block(layer.norm("input_layernorm"), attention, after_attention))
        blocks.append(Block(layer.norm("post_attention_layernorm"), layer.mlp(), after_mlp))
    return decoder.model(blocks)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    metadata.accept("rope.dimension_sections")  # no value: only the vision model has it, and pairs channels otherwise
    return {}


FAMILY = Family(
    build,
    model_types=["glm", "glm4"],
    classes=["GlmForCausalLM", "Glm4ForCausalLM"],
    gguf=GgufDialect(
        {"chatglm": "glm", "glm4": "glm4"},
        names={
            "post_self_attn_layernorm": "post_attention_norm",
            "mlp.gate_up_proj": "ffn_up",
            "post_mlp_layernorm": "post_ffw_norm",
        },
        settings=_gguf_settings,
    ),
)
