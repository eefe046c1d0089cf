"""Mistral is Llama with windows. Mixtral has experts, and Ministral 3 has queries that grow with their position."""

from dataclasses import replace
from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.config import rope_scaling
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Experts, Mlp, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, Positive, Size
from headrace.models.reading.decoder import NUMBERED_MLP, Decoder, Layer
from headrace.models.reading.settings import SLIDING, DecoderSettings

_MINISTRAL_3_ROPE = {  # for settings that name none
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class _Mistral(DecoderSettings, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096

    def default_layer_type(self, layer: int) -> str:
        return SLIDING


class _Mixtral(_Mistral, kw_only=True):
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 1e6}

    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2


class _Ministral3(_Mistral, kw_only=True):
    ROPE_DEFAULTS: ClassVar = {"llama_4_scaling_beta": 0.0}

    head_dim: Size | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None


_SETTINGS = {
    "mistral": _Mistral,
    "ministral": _Mistral,
    "mistral3": _Mistral,  # the wrapper of Mistral Small 3.1 and Ministral 3
    "mixtral": _Mixtral,
    "ministral3": _Ministral3,
}


def build(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if config["model_type"] == "ministral3" and not config.get("rope_parameters") and not config.get("rope_scaling"):
        config["rope_parameters"] = _MINISTRAL_3_ROPE
    decoder = Decoder(checkpoint, _SETTINGS[config["model_type"]])
    blocks = []
    for layer in decoder.layers:
        attention = replace(layer.attention(decoder.rope), query_growth=decoder.positions.query_growth)
        blocks.append(Block(layer.norm("input_layernorm"), attention))
        blocks.append(Block(layer.norm("post_attention_layernorm"), _feed_forward(layer)))
    return decoder.model(blocks)


def _feed_forward(layer: Layer[_Mistral]) -> Mlp | Experts:
    settings = layer.settings
    if not isinstance(settings, _Mixtral):
        return layer.mlp()
    module = "block_sparse_moe" if layer.has("block_sparse_moe") else "mlp"
    router = layer.router(f"{module}.gate", settings.num_local_experts, settings.num_experts_per_tok)
    return layer.experts(f"{module}.experts", router, settings.intermediate_size, NUMBERED_MLP)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    """The second key of each pair is Ollama's."""
    growth = metadata.get("attention.temperature_scale"), metadata.get("rope.scaling_beta")
    gain = metadata.get("rope.scaling.yarn_log_multiplier"), metadata.get("rope.scaling.mscale_all_dim")
    scaling = rope_scaling(metadata) | {
        "llama_4_scaling_beta": growth[0] or growth[1],
        "mscale": 1.0,
        "mscale_all_dim": gain[0] or gain[1],
    }
    return {"rope_scaling": scaling}


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=[
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "MixtralForCausalLM",
        "Ministral3ForCausalLM",
        "Mistral3ForConditionalGeneration",
    ],
    gguf=GgufDialect({"mistral3": "ministral3"}, settings=_gguf_settings, has_windows=True, pairs_neighbours=True),
)
