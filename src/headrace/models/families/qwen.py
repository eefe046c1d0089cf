"""Qwen2 is Llama with biases. Qwen3 has a norm over each head instead, and may have experts.

The text models of the VL models are the same: on text, their RoPE in three dimensions is the usual one.
"""

from dataclasses import replace
from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Experts, Mlp, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, Size
from headrace.models.reading.decoder import Decoder, Layer
from headrace.models.reading.settings import FULL, SLIDING, DecoderSettings


class _Qwen(DecoderSettings, kw_only=True):
    HEAD_NORMS: ClassVar[tuple[str, str] | None] = ("q_norm", "k_norm")

    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def default_layer_type(self, layer: int) -> str:
        return SLIDING if layer >= self.max_window_layers else FULL

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None


class _Qwen2(_Qwen):
    HEAD_NORMS: ClassVar = None

    def needs_bias(self, projection: str) -> bool:
        return projection != "o"


class _Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128


class _Qwen3Moe(_Qwen, kw_only=True):
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}

    intermediate_size: Count = 6144
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def default_layer_type(self, layer: int) -> str:
        return SLIDING

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step != 0
        return self.num_local_experts > 0 and not is_dense


class _Qwen2Vl(_Qwen2):
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 1e6}


class _Qwen3Vl(_Qwen3):
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 5e5}


class _Qwen3VlMoe(_Qwen3Moe, kw_only=True):
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 5e5}
    NEUTRAL_VALUES: ClassVar = DecoderSettings.NEUTRAL_VALUES | {"norm_topk_prob": (True,)}

    norm_topk_prob: bool = True


_SETTINGS: dict[str, type[_Qwen]] = {
    "qwen2": _Qwen2,
    "qwen2_vl": _Qwen2Vl,
    "qwen2_vl_text": _Qwen2Vl,
    "qwen2_5_vl": _Qwen2Vl,
    "qwen2_5_vl_text": _Qwen2Vl,
    "qwen3": _Qwen3,
    "qwen3_moe": _Qwen3Moe,
    "qwen3_vl": _Qwen3Vl,
    "qwen3_vl_text": _Qwen3Vl,
    "qwen3_vl_moe": _Qwen3VlMoe,
    "qwen3_vl_moe_text": _Qwen3VlMoe,
}


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SETTINGS[checkpoint.config["model_type"]])
    blocks = []
    for layer in decoder.layers:
        attention = layer.attention(decoder.rope, decoder.settings.HEAD_NORMS)
        blocks.append(Block(layer.norm("input_layernorm"), attention))
        blocks.append(Block(layer.norm("post_attention_layernorm"), _feed_forward(layer)))
    return decoder.model(blocks)


def _feed_forward(layer: Layer[_Qwen]) -> Mlp | Experts:
    settings = layer.settings
    if not isinstance(settings, _Qwen3Moe) or not settings.has_experts(layer.index):
        return layer.mlp()
    router = layer.router("mlp.gate", settings.num_local_experts, settings.num_experts_per_tok)
    router = replace(router, normalizes=settings.norm_topk_prob)
    return layer.experts("mlp.experts", router, settings.moe_intermediate_size)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    dense = [layer for layer in range(metadata.layers) if metadata.has_tensor(f"blk.{layer}.ffn_down.weight")]
    return {"mlp_only_layers": dense, "norm_topk_prob": metadata.get("norm_top_k_prob", default=True)}


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=[
        "Qwen2ForCausalLM",
        "Qwen2VLForConditionalGeneration",
        "Qwen2_5_VLForConditionalGeneration",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLMoeForConditionalGeneration",
    ],
    gguf=GgufDialect(
        {
            "qwen2": "qwen2",
            "qwen2vl": "qwen2",
            "qwen25vl": "qwen2",
            "qwen3": "qwen3",
            "qwen3moe": "qwen3_moe",
            "qwen3vl": "qwen3",
            "qwen3vlmoe": "qwen3_moe",
        },
        names=mlp_names("mlp.experts", "exps"),
        settings=_gguf_settings,
        has_windows=True,
    ),
)
