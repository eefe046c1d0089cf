"""Granite 3 and 4 without Mamba layers: Llama with four multipliers, and with experts, a shared MLP or both."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Experts, Mlp, Model, Parallel
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount
from headrace.models.reading.decoder import Decoder, Layer, MlpNames, beside
from headrace.models.reading.settings import FULL, DecoderSettings

_Multiplier = Annotated[float, Meta(ge=1e-6, le=1e6)]
_FUSED = MlpNames(gate_and_up="input_linear", down="output_linear")


class _Dense(DecoderSettings, kw_only=True):
    embedding_multiplier: _Multiplier = 1.0
    attention_multiplier: _Multiplier | None = 1.0  # None: one over the root of the head size
    residual_multiplier: _Multiplier = 1.0
    logits_scaling: _Multiplier = 1.0

    def has_rope(self) -> bool:
        return True


class _Mixture(_Dense, kw_only=True):
    num_local_experts: ExpertCount | None = 8
    num_experts_per_tok: ExpertCount | None = 2
    shared_intermediate_size: Annotated[int, Meta(ge=0, lt=2**31)] = 0


class _Hybrid(_Mixture, kw_only=True):
    LAYER_TYPES: ClassVar = (FULL, "attention")

    shared_intermediate_size: Count = 1024
    position_embedding_type: str | None = None

    def __post_init__(self) -> None:
        if not self.layer_types or set(self.layer_types) & {"mamba", "linear_attention"}:
            raise ValueError("Granite with Mamba layers")
        super().__post_init__()

    def has_rope(self) -> bool:
        return self.position_embedding_type == "rope"


_SETTINGS = {"granite": _Dense, "granitemoe": _Mixture, "granitemoeshared": _Mixture, "granitemoehybrid": _Hybrid}


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SETTINGS[checkpoint.config["model_type"]])
    settings = decoder.settings
    scale = settings.residual_multiplier
    blocks = []
    for layer in decoder.layers:
        attention = layer.attention(decoder.rope if settings.has_rope() else None)
        attention = replace(attention, score_scale=settings.attention_multiplier or attention.score_scale)
        blocks.append(Block(layer.norm("input_layernorm"), attention, scale=scale))
        blocks.append(Block(layer.norm("post_attention_layernorm"), _feed_forward(layer), scale=scale))

    model = decoder.model(blocks, embedding_gain=settings.embedding_multiplier)
    if not checkpoint.wants_logits:
        return model
    norm = decoder.norm("norm")
    return replace(model, final_norm=replace(norm, weight=norm.weight / settings.logits_scaling))


def _feed_forward(layer: Layer[_Dense]) -> Mlp | Experts | Parallel:
    settings = layer.settings
    if not isinstance(settings, _Mixture):
        return layer.also_named(layer.mlp(), "shared_mlp", _FUSED)  # GGUF has Granite 4's shared MLP as a plain one
    if not settings.shared_intermediate_size:
        return _experts(layer, settings)
    shared = layer.mlp("shared_mlp", settings.shared_intermediate_size, _FUSED)
    return beside(_experts(layer, settings), shared) if settings.num_local_experts else layer.also_named(shared, "mlp")


def _experts(layer: Layer[_Dense], settings: _Mixture) -> Experts:
    """They have had two sets of names in transformers."""
    router_name = "router.layer" if layer.has("block_sparse_moe.router.layer") else "router"
    module = "block_sparse_moe" if layer.has("block_sparse_moe.input_linear") else "block_sparse_moe.experts"
    count = settings.num_local_experts or 0
    router = layer.router(f"block_sparse_moe.{router_name}", count, settings.num_experts_per_tok or 0)
    return layer.experts(module, router, settings.intermediate_size, _FUSED)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    if metadata.architecture == "granitehybrid" and 0 in metadata.by_layer("attention.head_count_kv"):
        return {"model_type": "granitemoehybrid", "num_key_value_heads": None}  # Mamba layers, which are refused
    metadata.accept("rope.scaling.finetuned", True)  # here false turns RoPE off
    settings = {"attention_multiplier": metadata.get("attention.scale") or None}
    if metadata.get("expert_count"):
        return settings | {"model_type": "granitemoe"}
    # Granite 4 has only its shared MLP, which is stored as a plain one.
    return settings | {"intermediate_size": metadata.rows("blk.0.ffn_up.weight")}


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=[
        "GraniteForCausalLM",
        "GraniteMoeForCausalLM",
        "GraniteMoeSharedForCausalLM",
        "GraniteMoeHybridForCausalLM",
    ],
    gguf=GgufDialect(
        {"granite": "granite", "granitemoe": "granite", "granitehybrid": "granite"},
        names={
            "block_sparse_moe.router": "ffn_gate_inp",
            "shared_mlp.output_linear": "ffn_down_shexp",
            **mlp_names("shared_mlp", "shexp"),
            **mlp_names("block_sparse_moe.experts", "exps"),
        },
        keys={
            "embedding_multiplier": "embedding_scale",
            "logits_scaling": "logit_scale",
            "residual_multiplier": "residual_scale",
            "shared_intermediate_size": "expert_shared_feed_forward_length",
        },
        settings=_gguf_settings,
        pairs_neighbours=True,
        unsure_adapters=["granitehybrid"],  # the converter may have taken their attention for Mamba layers
    ),
)
