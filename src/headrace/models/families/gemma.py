"""Gemma 2 and 3: a norm before and after each body, and windows in most layers.

Gemma 2 caps its scores and logits. Gemma 3 has a norm over each head instead, and a RoPE for each type of layer.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.config import rope_scaling
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Activation, Attention, Block, Model, Rope
from headrace.models.family import Family
from headrace.models.number_types import Count, LayerCount, Positive, Size
from headrace.models.reading.decoder import Decoder, Layer
from headrace.models.reading.rope import of_layer_type, read_positions
from headrace.models.reading.settings import ACTIVATIONS, FULL, SLIDING, ActivationName, DecoderSettings

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


class _Gemma(DecoderSettings, kw_only=True):
    """Published files leave out many of the settings that are at their default."""

    NORM_OFFSET: ClassVar = 1.0

    hidden_size: Size = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: Count
    final_logit_softcapping: Positive | None = None

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_activation]

    def default_layer_type(self, layer: int) -> str:
        return SLIDING if (layer + 1) % self.sliding_window_pattern else FULL


class _Gemma2(_Gemma, kw_only=True):
    vocab_size: Count = 256000
    max_position_embeddings: Count = 8192
    sliding_window_pattern: Count = 2
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0


class _Gemma3(_Gemma, kw_only=True):
    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    sliding_window_pattern: Count = 6
    rope_local_base_freq: Positive = 1e4


_SETTINGS: dict[str, type[_Gemma]] = {"gemma2": _Gemma2, "gemma3": _Gemma3, "gemma3_text": _Gemma3}


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SETTINGS[checkpoint.config["model_type"]])
    settings = decoder.settings
    ropes = _ropes(decoder)
    blocks = []
    for layer in decoder.layers:
        attention = _attention(layer, ropes[layer.type])
        blocks.append(Block(layer.norm("input_layernorm"), attention, layer.norm("post_attention_layernorm")))
        blocks.append(
            Block(layer.norm("pre_feedforward_layernorm"), layer.mlp(), layer.norm("post_feedforward_layernorm"))
        )
    model = decoder.model(
        blocks, embedding_gain=math.sqrt(settings.hidden_size), context_length=settings.max_position_embeddings
    )
    return replace(model, logit_cap=settings.final_logit_softcapping)


def _attention(layer: Layer[_Gemma], rope: Rope) -> Attention:
    settings = layer.settings
    if isinstance(settings, _Gemma2):
        attention = replace(layer.attention(rope), score_cap=settings.attn_logit_softcapping)
    else:
        attention = layer.attention(rope, ("q_norm", "k_norm"))
    return replace(attention, score_scale=settings.query_pre_attn_scalar**-0.5)


def _ropes(decoder: Decoder[_Gemma]) -> dict[str, Rope]:
    settings = decoder.settings
    if not isinstance(settings, _Gemma3):
        return {FULL: decoder.rope, SLIDING: decoder.rope}

    def rope(layer_type: str, base: float) -> Rope:
        config = of_layer_type(decoder.checkpoint, layer_type)
        length = settings.max_position_embeddings
        return read_positions(decoder.checkpoint, settings.head_size, length, {"rope_theta": base}, config).rope

    return {FULL: rope(FULL, 1e6), SLIDING: rope(SLIDING, settings.rope_local_base_freq)}


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    """No key gives the scores' scale. It follows the head size, except in the largest models."""
    head_size = metadata.get("attention.key_length", int, 256)
    settings = {"head_dim": head_size, "query_pre_attn_scalar": head_size}
    if metadata.layers == _LAYERS_OF_27B[metadata.architecture]:
        heads = metadata.get("attention.head_count", int) or 1
        settings["query_pre_attn_scalar"] = metadata.get("embedding_length", int, 0) // heads
    if metadata.architecture == "gemma2":
        return settings | {"sliding_window": metadata.get("attention.sliding_window", default=4096) or None}
    if not metadata.get("attention.sliding_window"):
        settings["sliding_window_pattern"] = 1
    if metadata.get("rope.global.freq_base"):  # Ollama's first converter also wrote a cap that the model does not have
        settings["final_logit_softcapping"] = None
    return settings | _gguf_ropes(metadata)


def _gguf_ropes(metadata: Metadata) -> dict[str, Any]:
    """Ollama's files of Gemma 3 have keys of their own, and some leave out the scaling of the long contexts."""
    settings = {
        "rope_theta": metadata.get("rope.freq_base") or metadata.get("rope.global.freq_base"),
        "rope_local_base_freq": metadata.get("rope.freq_base_swa") or metadata.get("rope.local.freq_base") or 1e4,
    }
    ollama_keys = ("mm.tokens_per_image", "vision.block_count", "rope.global.freq_base", "rope.local.freq_base")
    is_ollamas = any(metadata.get(key) for key in ollama_keys)
    is_long = metadata.get("context_length", int, 0) >= 131072
    if is_ollamas and is_long and "factor" not in rope_scaling(metadata):
        settings["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return settings


FAMILY = Family(
    build,
    model_types=_SETTINGS,
    classes=["Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    gguf=GgufDialect(
        {"gemma2": "gemma2", "gemma3": "gemma3"},
        names={
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
        keys={
            "attn_logit_softcapping": "attn_logit_softcapping",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        settings=_gguf_settings,
        has_windows=True,
    ),
)
