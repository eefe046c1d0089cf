"""LFM2 and 2.5: short gated convolutions in most layers, and attention in the others. The MLP may be a mixture."""

from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Activation, Block, Body, Experts, Mlp, Model, ShortConvolution
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, Positive, Size
from headrace.models.reading.decoder import NUMBERED_MLP, Decoder, Layer, with_sigmoid
from headrace.models.reading.settings import FULL, DecoderSettings
from headrace.models.reading.weights import split

_CONVOLUTION = "conv"


class _Lfm2(DecoderSettings, kw_only=True):
    ALIASES: ClassVar = {
        "block_ff_dim": "intermediate_size",
        "conv_L_cache": "convolution_width",
        "norm_eps": "rms_norm_eps",
        "num_experts": "num_local_experts",
        "tie_embedding": "tie_word_embeddings",
    }
    LAYER_TYPES: ClassVar = (FULL, _CONVOLUTION)
    NEUTRAL_VALUES: ClassVar = DecoderSettings.NEUTRAL_VALUES | {"conv_bias": (False,)}
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 1e6}

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Count = 128000
    rms_norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    convolution_width: Size = 3
    full_attn_idxs: list[int] | None = None

    @property
    def activation(self) -> Activation:
        return "silu"

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size

    def default_layer_type(self, layer: int) -> str:
        return FULL if self.full_attn_idxs is None or layer in self.full_attn_idxs else _CONVOLUTION


class _Dense(_Lfm2, kw_only=True):
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of


class _Mixture(_Lfm2, kw_only=True):
    num_dense_layers: int = 2
    num_local_experts: ExpertCount = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0


_SETTINGS: dict[str, type[_Lfm2]] = {"lfm2": _Dense, "lfm2_vl": _Dense, "lfm2_moe": _Mixture}


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SETTINGS[checkpoint.config["model_type"]])
    blocks = []
    for layer in decoder.layers:
        mixer: Body
        if layer.type == _CONVOLUTION:
            mixer = _convolution(layer)
        else:
            mixer = layer.attention(decoder.rope, ("q_layernorm", "k_layernorm"), output="out_proj")
        blocks.append(Block(layer.norm("operator_norm"), mixer))
        blocks.append(Block(layer.norm("ffn_norm"), _feed_forward(layer)))
    return decoder.model(blocks, final_norm="embedding_norm")


def _convolution(layer: Layer[_Lfm2]) -> ShortConvolution:
    hidden = layer.settings.hidden_size
    input_gate, output_gate, value = split(layer.linear("conv.in_proj", 3 * hidden, hidden), [hidden] * 3)
    taps = layer.vector("conv.conv.weight", hidden, layer.settings.convolution_width)
    return ShortConvolution(input_gate, output_gate, value, taps, layer.linear("conv.out_proj", hidden, hidden))


def _feed_forward(layer: Layer[_Lfm2]) -> Mlp | Experts:
    settings = layer.settings
    if not isinstance(settings, _Mixture) or layer.index < settings.num_dense_layers:
        return layer.mlp("feed_forward", settings.mlp_size, NUMBERED_MLP)
    count = settings.num_local_experts
    router = layer.router("feed_forward.gate", count, settings.num_experts_per_tok)
    bias = layer.vector("feed_forward.expert_bias", count) if settings.use_expert_bias else None
    router = with_sigmoid(router, bias, settings.norm_topk_prob, settings.routed_scaling_factor)
    return layer.experts("feed_forward.experts", router, settings.moe_intermediate_size, NUMBERED_MLP)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    key_heads = metadata.by_layer("attention.head_count_kv")
    metadata.accept("expert_gating_func", 2)  # the sigmoid
    return {
        "layer_types": [FULL if count else _CONVOLUTION for count in key_heads],
        "num_key_value_heads": max(key_heads, default=0) or None,
        "intermediate_size": metadata.rows("blk.0.ffn_up.weight") or 1,  # the key is wrong in some of Ollama's files
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": metadata.get("leading_dense_block_count", default=0),
        "use_expert_bias": metadata.has_tensor(f"blk.{metadata.layers - 1}.exp_probs_b.bias"),
    }


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=["Lfm2ForCausalLM", "Lfm2MoeForCausalLM", "Lfm2VlForConditionalGeneration"],
    gguf=GgufDialect(
        {"lfm2": "lfm2", "lfm2moe": "lfm2_moe"},
        names={
            "model.embedding_norm": ("token_embd_norm", "output_norm"),
            "operator_norm": "attn_norm",
            "self_attn.q_layernorm": "attn_q_norm",
            "self_attn.k_layernorm": "attn_k_norm",
            "self_attn.out_proj": "attn_output",
            "conv.in_proj": "shortconv.in_proj",
            "conv.conv": "shortconv.conv",
            "conv.out_proj": "shortconv.out_proj",
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w3": "ffn_up",
            "feed_forward.w2": "ffn_down",
            "feed_forward.gate": "ffn_gate_inp",
            "feed_forward.expert_bias": "exp_probs_b.bias",
            **mlp_names("feed_forward.experts", "exps"),
        },
        keys={"conv_L_cache": "shortconv.l_cache", "routed_scaling_factor": "expert_weights_scale"},
        settings=_gguf_settings,
    ),
)
