"""SmolLM3: Llama without RoPE in every fourth layer."""

from typing import ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.models.blocks import Block, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, Size
from headrace.models.reading.decoder import Decoder
from headrace.models.reading.settings import FULL, SLIDING, DecoderSettings


class _SmolLm3(DecoderSettings, kw_only=True):
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 2e6}

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[bool | int] | None = None  # despite its name, 0 for a layer without RoPE
    no_rope_layer_interval: Count = 4

    def __post_init__(self) -> None:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("`no_rope_layers` needs one entry for each layer")
        super().__post_init__()

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[layer])

    def default_layer_type(self, layer: int) -> str:
        return SLIDING if self.use_sliding_window and not self.has_rope(layer) else FULL


def build(checkpoint: Checkpoint) -> Model:
    decoder = Decoder(checkpoint, _SmolLm3)
    blocks = []
    for layer in decoder.layers:
        rope = decoder.rope if decoder.settings.has_rope(layer.index) else None
        blocks.append(Block(layer.norm("input_layernorm"), layer.attention(rope)))
        blocks.append(Block(layer.norm("post_attention_layernorm"), layer.mlp()))
    return decoder.model(blocks)


FAMILY = Family(
    build,
    model_types=["smollm3"],
    classes=["SmolLM3ForCausalLM"],
    gguf=GgufDialect({"smollm3": "smollm3"}, pairs_neighbours=True),
)
