"""Qwen3.5, 3.6 and 3.8: three gated delta nets, then one layer of gated attention. The MLP may be a mixture."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Attention, Block, DeltaNet, KeyValues, Mlp, Model, Parallel, RmsNorm, Rope
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, Size
from headrace.models.reading.decoder import Decoder, Layer, beside
from headrace.models.reading.settings import FULL, DecoderSettings
from headrace.models.reading.weights import select_outputs

_DELTA = "linear_attention"


class _Dense(DecoderSettings, kw_only=True):
    LAYER_TYPES: ClassVar = (FULL, _DELTA)
    NEUTRAL_VALUES: ClassVar = DecoderSettings.NEUTRAL_VALUES | {
        "attn_output_gate": (True,),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
        "output_gate_type": ("swish", "silu"),
    }
    NORM_OFFSET: ClassVar = 1.0
    ROPE_DEFAULTS: ClassVar = {"partial_rotary_factor": 0.25}

    head_dim: Size | None = 256
    max_position_embeddings: Count = 32768
    hidden_act: Literal["silu", "swish"] = "silu"
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    gguf_cycles_key_heads: bool = False  # the converter orders value heads so that they take the key heads in turn

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("`linear_num_value_heads` must be a multiple of `linear_num_key_heads`")

    def default_layer_type(self, layer: int) -> str:
        return _DELTA if (layer + 1) % self.full_attention_interval else FULL


class _Mixture(_Dense, kw_only=True):
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}

    intermediate_size: Count = 1  # no layer has it
    num_local_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512


_SETTINGS = {"qwen3_5": _Dense, "qwen3_5_text": _Dense, "qwen3_5_moe": _Mixture, "qwen3_5_moe_text": _Mixture}


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SETTINGS[checkpoint.config["model_type"]])
    rope = decoder.rope
    blocks = []
    for layer in decoder.layers:
        mixer = _delta_net(layer) if layer.type == _DELTA else _attention(layer, rope)
        blocks.append(Block(layer.norm("input_layernorm"), mixer))
        blocks.append(Block(layer.norm("post_attention_layernorm"), _feed_forward(layer)))
    return decoder.model(blocks)


def _attention(layer: Layer[_Dense], rope: Rope) -> Attention:
    settings = layer.settings
    heads = settings.num_attention_heads
    size = settings.head_size
    query_and_gate, key, value = layer.projections(2 * heads * size, settings.key_heads * size)
    outputs = np.arange(2 * heads * size).reshape(heads, 2, size)  # each head's query, then its gate
    return Attention(
        query=select_outputs(query_and_gate, outputs[:, 0].ravel()),
        key_values=KeyValues(key, value, settings.key_heads, size, layer.norm("self_attn.k_norm", size)),
        output=layer.linear("self_attn.o_proj", settings.hidden_size, heads * size, settings.attention_bias),
        heads=heads,
        score_scale=size**-0.5,
        rope=rope,
        query_norm=layer.norm("self_attn.q_norm", size),
        gate=select_outputs(query_and_gate, outputs[:, 1].ravel()),
    )


def _delta_net(layer: Layer[_Dense]) -> DeltaNet:
    settings = layer.settings
    module = layer.at("linear_attn")
    hidden = settings.hidden_size
    key_heads = settings.linear_num_key_heads
    heads = settings.linear_num_value_heads
    values = heads * settings.linear_value_head_dim
    channels = 2 * key_heads * settings.linear_key_head_dim + values

    rates = module.vector("A_log", heads)
    if settings.gguf_cycles_key_heads:
        key_head_of = tuple(head % key_heads for head in range(heads))
    else:
        key_head_of = tuple(head * key_heads // heads for head in range(heads))
    return DeltaNet(
        qkv=module.linear("in_proj_qkv", channels, hidden),
        convolution=module.vector("conv1d.weight", channels, settings.linear_conv_kernel_dim),
        decay=replace(module.linear("in_proj_a", heads, hidden), bias=module.vector("dt_bias", heads)),
        decay_rates=-rates if layer.checkpoint.is_gguf else np.exp(rates),  # GGUF holds -exp(A_log)
        strength=module.linear("in_proj_b", heads, hidden),
        gate=module.linear("in_proj_z", values, hidden),
        norm=RmsNorm(module.vector("norm.weight", settings.linear_value_head_dim), settings.rms_norm_eps),  # no offset
        output=module.linear("out_proj", hidden, values),
        key_head_of=key_head_of,
        key_size=settings.linear_key_head_dim,
        value_size=settings.linear_value_head_dim,
    )


def _feed_forward(layer: Layer[_Dense]) -> Mlp | Parallel:
    settings = layer.settings
    if not isinstance(settings, _Mixture):
        return layer.mlp()
    router = layer.router("mlp.gate", settings.num_local_experts, settings.num_experts_per_tok)
    experts = layer.experts("mlp.experts", router, settings.moe_intermediate_size)
    shared = layer.mlp("mlp.shared_expert", settings.shared_expert_intermediate_size)
    shared_gate = layer.linear("mlp.shared_expert_gate", 1, settings.hidden_size)
    return beside(experts, replace(shared, output_gate=shared_gate))


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    is_delta = [metadata.has_tensor(f"blk.{layer}.ssm_a") for layer in range(metadata.layers)]
    value_heads = metadata.get("ssm.time_step_rank", int) or 1
    return {
        "layer_types": [_DELTA if delta else FULL for delta in is_delta],
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv"), default=0) or None,
        "linear_value_head_dim": metadata.get("ssm.inner_size", int, 0) // value_heads,
        "gguf_cycles_key_heads": metadata.get("ssm.v_head_reordered", default=True),
        "norm_topk_prob": metadata.get("norm_top_k_prob"),
    }


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=[
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    ],
    gguf=GgufDialect(
        {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"},
        names={
            "post_attention_layernorm": "post_attention_norm",
            "linear_attn.in_proj_qkv": "attn_qkv",
            "linear_attn.in_proj_z": "attn_gate",
            "linear_attn.in_proj_a": "ssm_alpha",
            "linear_attn.in_proj_b": "ssm_beta",
            "linear_attn.dt_bias": ("ssm_dt.bias", "ssm_dt"),
            "linear_attn.A_log": "ssm_a",
            "linear_attn.conv1d": "ssm_conv1d",
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": "ssm_out",
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
            **mlp_names("mlp.shared_expert", "shexp"),
            **mlp_names("mlp.experts", "exps"),
        },
        keys={
            "linear_conv_kernel_dim": "ssm.conv_kernel",
            "linear_key_head_dim": "ssm.state_size",
            "linear_num_key_heads": "ssm.group_count",
            "linear_num_value_heads": "ssm.time_step_rank",
            "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        },
        settings=_gguf_settings,
    ),
)
