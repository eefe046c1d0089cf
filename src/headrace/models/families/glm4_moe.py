"""GLM-4.5 to 4.7: RoPE over half of each head, then experts that a sigmoid chooses, beside shared ones."""

from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Experts, Mlp, Model, Parallel
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, Positive, Size
from headrace.models.reading.decoder import Decoder, Layer, beside, with_sigmoid
from headrace.models.reading.settings import DecoderSettings


class _Glm4Moe(DecoderSettings, kw_only=True):
    ALIASES: ClassVar = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
    NEUTRAL_VALUES: ClassVar = DecoderSettings.NEUTRAL_VALUES | {"n_group": (1,)}
    ROPE_DEFAULTS: ClassVar = {"partial_rotary_factor": 0.5}

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: int = 1
    n_routed_experts: ExpertCount = 128
    n_shared_experts: ExpertCount = 1
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    num_nextn_predict_layers: ExpertCount = 1  # draft layers, stored after the others

    def needs_bias(self, projection: str) -> bool:
        return self.attention_bias and projection != "o"


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _Glm4Moe)
    settings = decoder.settings
    blocks = []
    for layer in decoder.layers:
        attention = layer.attention(decoder.rope, ("q_norm", "k_norm") if settings.use_qk_norm else None)
        blocks.append(Block(layer.norm("input_layernorm"), attention))
        blocks.append(Block(layer.norm("post_attention_layernorm"), _feed_forward(layer)))
    for draft in range(settings.num_nextn_predict_layers):
        decoder.skip(f"layers.{settings.num_hidden_layers + draft}")
    return decoder.model(blocks)


def _feed_forward(layer: Layer[_Glm4Moe]) -> Mlp | Experts | Parallel:
    settings = layer.settings
    if layer.index < settings.first_k_dense_replace:
        return layer.mlp()
    size = settings.moe_intermediate_size
    router = layer.router("mlp.gate", settings.n_routed_experts, settings.num_experts_per_tok)
    bias = layer.vector("mlp.gate.e_score_correction_bias", settings.n_routed_experts)
    router = with_sigmoid(router, bias, settings.norm_topk_prob, settings.routed_scaling_factor)
    experts = layer.experts("mlp.experts", router, size)
    if not settings.n_shared_experts:
        return experts
    return beside(experts, layer.mlp("mlp.shared_experts", settings.n_shared_experts * size))


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    metadata.accept("expert_gating_func", 0, 2)  # none or the sigmoid
    return {
        "use_qk_norm": metadata.has_tensor("blk.0.attn_q_norm.weight"),
        "first_k_dense_replace": metadata.get("leading_dense_block_count", default=0),
        "n_shared_experts": metadata.get("expert_shared_count", default=0),
        "norm_topk_prob": metadata.get("expert_weights_norm", default=False),
        "num_nextn_predict_layers": 0,
    }


FAMILY = Family(
    build,
    model_types=["glm4_moe"],
    classes=["Glm4MoeForCausalLM"],
    gguf=GgufDialect(
        {"glm4moe": "glm4_moe"},
        names={
            "post_attention_layernorm": "post_attention_norm",
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
            **mlp_names("mlp.shared_experts", "shexp"),
            **mlp_names("mlp.experts", "exps"),
        },
        keys={"routed_scaling_factor": "expert_weights_scale"},
        settings=_gguf_settings,
    ),
)
