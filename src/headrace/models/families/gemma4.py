"""Gemma 4. Its full layers have larger heads than those with a window, and may take their values from their keys.

E2B and E4B give each layer an input of its own, and their last layers read the keys and values of earlier ones.
The mixture has experts beside each MLP.
"""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import (
    Activation,
    Attention,
    Block,
    Branch,
    KeyValues,
    LayerInputMlp,
    LayerInputs,
    Model,
    Parallel,
    RmsNorm,
    Rope,
)
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, LayerCount, Positive, Size
from headrace.models.reading.decoder import Decoder, Layer
from headrace.models.reading.rope import divided, of_layer_type, read_positions
from headrace.models.reading.settings import ACTIVATIONS, FULL, SLIDING, ActivationName, DecoderSettings

_DEFAULT_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class _Heads(Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class _Gemma4(DecoderSettings, kw_only=True):
    ALIASES: ClassVar = {"expert_intermediate_size": "moe_intermediate_size"}
    NEUTRAL_VALUES: ClassVar = {"is_causal": (True,), "use_bidirectional_attention": (False, "vision")}

    vocab_size: Count = 262144
    hidden_size: Size = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Count = 131072
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: int | None = 512
    final_logit_softcapping: Positive | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None  # by the layer's number; it replaces the last two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0, le=2**18)] | None = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_layer_config:
            self.per_layer_config = {str(int(number)): heads for number, heads in self.per_layer_config.items()}
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("`vocab_size_per_layer_input` must cover the vocabulary")

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_activation]

    def layer_type(self, layer: int) -> str:
        return FULL if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def default_layer_type(self, layer: int) -> str:
        return SLIDING if (layer + 1) % 6 else FULL

    def shares_key_values(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def heads(self, layer: int) -> tuple[int, int]:
        """Their size, and the number of key heads."""
        own = _Heads()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(str(layer), own)
        elif self.layer_type(layer) == FULL:
            own = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return own.head_dim or self.head_size, own.num_key_value_heads or self.key_heads


class _Unified(_Gemma4, kw_only=True):
    max_position_embeddings: Count = 262144
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0, le=0)] | None = 0


_SETTINGS = {"gemma4": _Gemma4, "gemma4_text": _Gemma4, "gemma4_unified": _Unified, "gemma4_unified_text": _Unified}


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SETTINGS[checkpoint.config["model_type"]])
    settings = decoder.settings
    latest: dict[str, Attention] = {}  # of each type of layer
    blocks = []
    for layer in decoder.layers:
        attention = _attention(layer, latest.get(layer.type))
        latest[layer.type] = attention
        blocks.append(Block(layer.norm("input_layernorm"), attention, layer.norm("post_attention_layernorm")))
        blocks.append(_feed_forward(layer))
        if settings.hidden_size_per_layer_input:
            blocks.append(_layer_input(layer, settings.hidden_size_per_layer_input))
        if layer.has("layer_scalar"):
            blocks[-1] = replace(blocks[-1], sum_scale=float(layer.vector("layer_scalar", 1)[0]))

    model = decoder.model(
        blocks, embedding_gain=math.sqrt(settings.hidden_size), context_length=settings.max_position_embeddings
    )
    return replace(model, logit_cap=settings.final_logit_softcapping, layer_inputs=_layer_inputs(decoder))


def _attention(layer: Layer[_Gemma4], earlier: Attention | None) -> Attention:
    """`earlier` is the last of the same type."""
    settings = layer.settings
    size, key_heads = settings.heads(layer.index)
    layer.check_heads(size, key_heads)
    if earlier and earlier.head_size != size:
        raise layer.error(f"layers of type {layer.type!r} have heads of different sizes")
    if not settings.shares_key_values(layer.index):
        key_values = _key_values(layer, size, key_heads)
    elif earlier:
        key_values = earlier.key_values
        layer.skip("self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm")  # published, but never used
    else:
        raise layer.error(f"`num_kv_shared_layers` leaves layer {layer.index} no keys to read")

    heads = settings.num_attention_heads
    return Attention(
        query=layer.projection("q", heads * size, key_heads * size),
        key_values=key_values,
        output=layer.linear("self_attn.o_proj", settings.hidden_size, heads * size, settings.attention_bias),
        heads=heads,
        score_scale=1.0,
        rope=earlier.rope if earlier else _rope(layer, size),
        query_norm=layer.norm("self_attn.q_norm", size),
    )


def _key_values(layer: Layer[_Gemma4], size: int, heads: int) -> KeyValues:
    settings = layer.settings
    sizes = (settings.num_attention_heads * size, heads * size)
    values_are_keys = settings.attention_k_eq_v and layer.type == FULL
    return KeyValues(
        key=layer.projection("k", *sizes),
        value=None if values_are_keys else layer.projection("v", *sizes),
        heads=heads,
        head_size=size,
        key_norm=layer.norm("self_attn.k_norm", size),
        value_norm=RmsNorm(np.ones(size, np.float32), settings.rms_norm_eps),
        window=settings.window(layer.index),
    )


def _rope(layer: Layer[_Gemma4], head_size: int) -> Rope:
    checkpoint = layer.checkpoint
    config = {"rope_parameters": _DEFAULT_ROPES[layer.type]}
    if checkpoint.config.get("rope_parameters"):
        config = of_layer_type(checkpoint, layer.type)
    length = layer.settings.max_position_embeddings
    rope = read_positions(checkpoint, head_size, length, {"partial_rotary_factor": 1.0}, config).rope
    if checkpoint.is_gguf and layer.type == FULL:
        return replace(rope, frequencies=divided(rope.frequencies, checkpoint, "rope_freqs.weight"))
    return rope


def _feed_forward(layer: Layer[_Gemma4]) -> Block:
    settings = layer.settings
    is_wide = settings.use_double_wide_mlp and settings.shares_key_values(layer.index)
    mlp = layer.mlp("mlp", 2 * settings.intermediate_size if is_wide else settings.intermediate_size)
    before = layer.norm("pre_feedforward_layernorm")
    after = layer.norm("post_feedforward_layernorm")
    if not settings.enable_moe_block:
        return Block(before, mlp, after)

    if not settings.moe_intermediate_size:
        raise layer.error("`moe_intermediate_size` is missing")
    count = settings.num_experts or 0
    router = layer.router("router.proj", count, settings.top_k_experts or 0)
    router_weights = layer.vector("router.scale", settings.hidden_size) / math.sqrt(settings.hidden_size)
    router_norm = RmsNorm(router_weights, settings.rms_norm_eps)
    router = replace(router, norm=router_norm, gains=layer.vector("router.per_expert_scale", count))
    experts = layer.experts("experts", router, settings.moe_intermediate_size)
    dense = Branch(before, mlp, layer.norm("post_feedforward_layernorm_1"))
    sparse = Branch(layer.norm("pre_feedforward_layernorm_2"), experts, layer.norm("post_feedforward_layernorm_2"))
    return Block(None, Parallel((dense, sparse)), after)


def _layer_input(layer: Layer[_Gemma4], size: int) -> Block:
    hidden = layer.settings.hidden_size
    gate = layer.linear("per_layer_input_gate", size, hidden)
    down = layer.linear("per_layer_projection", hidden, size)
    body = LayerInputMlp(gate, down, layer.settings.activation, layer.index)
    return Block(None, body, layer.norm("post_per_layer_input_norm"))


def _layer_inputs(decoder: Decoder[_Gemma4]) -> LayerInputs | None:
    """`(norm(projection(embedding) / sqrt(hidden size)) + sqrt(size) * table[token]) / sqrt(2)`."""
    settings = decoder.settings
    size = settings.hidden_size_per_layer_input
    if not size:
        return None
    width = settings.num_hidden_layers * size
    norm = decoder.norm("per_layer_projection_norm", size)
    return LayerInputs(
        projection=decoder.linear("per_layer_model_projection", width, settings.hidden_size),
        norm=RmsNorm(norm.weight / math.sqrt(2), norm.eps * settings.hidden_size),  # only eps feels the input's scale
        table=decoder.matrix("embed_tokens_per_layer", settings.vocab_size_per_layer_input, width),
        table_gain=math.sqrt(size / 2),
    )


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    """The usual keys describe the full layers, and those that end in `_swa` the others."""
    key_heads = metadata.by_layer("attention.head_count_kv")
    mlp_sizes = metadata.by_layer("feed_forward_length") or [0]
    slides = metadata.get("attention.sliding_window_pattern", list[bool | int], [])
    full_size = metadata.get("attention.key_length")
    sliding_size = metadata.get("attention.key_length_swa")
    heads = {
        str(layer): {"head_dim": sliding_size if is_sliding else full_size, "num_key_value_heads": count}
        for layer, (is_sliding, count) in enumerate(zip(slides, key_heads, strict=False))
    }
    first_full = next((layer for layer, is_sliding in enumerate(slides) if not is_sliding), 0)
    has_values = any(metadata.has_tensor(f"blk.{first_full}.attn_{name}.weight") for name in ("v", "qkv"))
    sliding_rope = {
        "rope_theta": metadata.get("rope.freq_base_swa"),
        "rotary_dim": metadata.get("rope.dimension_count_swa"),
    }
    return {
        "num_key_value_heads": None,
        "per_layer_config": heads,
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "attention_k_eq_v": not has_values,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": metadata.rows("per_layer_token_embd.weight") or 1,
        "enable_moe_block": bool(metadata.get("expert_count")),
        "rope_parameters": {SLIDING: sliding_rope, FULL: {}},
    }


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=[
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    ],
    gguf=GgufDialect(
        {"gemma4": "gemma4"},
        names={
            "model.embed_tokens_per_layer": "per_layer_token_embd",
            "model.per_layer_model_projection": "per_layer_model_proj",
            "model.per_layer_projection_norm": "per_layer_proj_norm",
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm": "post_ffw_norm",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
            **mlp_names("experts", "exps"),
        },
        keys={
            "final_logit_softcapping": "final_logit_softcapping",
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "num_experts": "expert_count",
            "top_k_experts": "expert_used_count",
        },
        settings=_gguf_settings,
        has_windows=True,
    ),
)
