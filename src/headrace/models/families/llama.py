"""Llama 2 and 3, and the many models with its shape, such as SmolLM2."""

from typing import Any

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Block, Model
from headrace.models.family import Family
from headrace.models.reading.decoder import Decoder
from headrace.models.reading.settings import DecoderSettings


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, DecoderSettings)
    blocks = []
    for layer in decoder.layers:
        blocks.append(Block(layer.norm("input_layernorm"), layer.attention(decoder.rope)))
        blocks.append(Block(layer.norm("post_attention_layernorm"), layer.mlp()))
    return decoder.model(blocks)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    """GGUF calls Mistral and Mixtral "llama" too."""
    if metadata.get("expert_count"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if metadata.get("attention.sliding_window") else {}


FAMILY = Family(
    build,
    model_types=["llama"],
    classes=["LlamaForCausalLM"],
    gguf=GgufDialect(
        {"llama": "llama"},
        names=mlp_names("mlp.experts", "exps"),
        settings=_gguf_settings,
        has_windows=True,
        pairs_neighbours=True,
    ),
)
