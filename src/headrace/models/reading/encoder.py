"""The parts that encoders share, under the names that BERT gave them. Each block normalises its sum."""

from typing import ClassVar, NamedTuple

import numpy as np

from headrace.checkpoints.views import RowRun, RowSelection
from headrace.checkpoints.weights import Matrix
from headrace.models.blocks import Attention, Block, DistanceBias, Embedding, KeyValues, LayerNorm, Linear, Mlp, Rope
from headrace.models.number_types import Count, LayerCount, Positive, Size
from headrace.models.reading.settings import ACTIVATIONS, ActivationName, NeutralValues, Settings
from headrace.models.reading.weights import Weights

# What the tasks of pre-training have left in a checkpoint.
TRAINING_HEADS = ("cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector")


class EncoderSettings(Settings, kw_only=True):
    """The defaults are BERT's."""

    NEUTRAL_VALUES: ClassVar[NeutralValues] = {
        "add_cross_attention": (False,),
        "is_decoder": (False,),
        "position_embedding_type": ("absolute",),
    }

    vocab_size: Count = 30522
    hidden_size: Size = 768
    intermediate_size: Count = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Count = 512
    type_vocab_size: int = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: ActivationName = "gelu"

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("`hidden_size` must give each of the `num_attention_heads` heads an even size")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class LayerNames(NamedTuple):
    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    query_key_value: str = "attention.self.qkv"  # where one matrix holds all three
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    gate: str | None = None
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"

    def in_gguf(self) -> dict[str, str]:
        gate = {self.gate: "ffn_gate"} if self.gate else {}
        return gate | {
            self.query: "attn_q",
            self.key: "attn_k",
            self.value: "attn_v",
            self.query_key_value: "attn_qkv",
            self.output: "attn_output",
            self.attention_norm: "attn_output_norm",
            self.up: "ffn_up",
            self.down: "ffn_down",
            self.mlp_norm: "layer_output_norm",
        }


class Encoder:
    def __init__(self, root: Weights, settings: EncoderSettings, has_biases: bool = True) -> None:
        self._root = root
        self._settings = settings
        self._has_biases = has_biases
        root.skip("pooler")  # only a classifier reads it
        Weights(root.checkpoint).skip(*TRAINING_HEADS)

    def embedding(self, positions: Matrix | None, segments: int, norm: str = "embeddings.LayerNorm") -> Embedding:
        """`segments` is how many rows of token types are in use. With one, both texts of a pair take it."""
        root = self._root
        settings = self._settings
        hidden = settings.hidden_size
        types: Matrix | None = None
        if segments:
            stored = root.matrix("embeddings.token_type_embeddings", settings.type_vocab_size, hidden)
            types = RowSelection(stored, np.array([0, 1 if segments > 1 else 0]))
        tokens = root.matrix("embeddings.word_embeddings", settings.vocab_size, hidden)
        return Embedding(tokens, positions=positions, segments=types, norm=self._norm(root, norm))

    def positions(self, first: int = 0) -> Matrix:
        """The table from its row `first` on."""
        rows = self._settings.max_position_embeddings
        if not 0 <= first < rows:
            raise self._root.error(f"`max_position_embeddings` is {rows}, but positions begin at {first}")
        table = self._root.matrix("embeddings.position_embeddings", rows, self._settings.hidden_size)
        return RowRun(table, first, rows - first)

    def blocks(self, names: LayerNames, rope: Rope | None = None, bias: DistanceBias | None = None) -> list[Block]:
        blocks = []
        for index in range(self._settings.num_hidden_layers):
            layer = self._root.at(f"{names.layers}.{index}")
            attention = self._attention(layer, names, rope, bias)
            blocks.append(Block(None, attention, sum_norm=self._norm(layer, names.attention_norm)))
            blocks.append(Block(None, self._mlp(layer, names), sum_norm=self._norm(layer, names.mlp_norm)))
        return blocks

    def _attention(self, layer: Weights, names: LayerNames, rope: Rope | None, bias: DistanceBias | None) -> Attention:
        hidden = self._settings.hidden_size
        heads = self._settings.num_attention_heads
        size = self._settings.head_size
        sizes = dict.fromkeys((names.query, names.key, names.value), hidden)
        query, key, value = (layer.part(name, names.query_key_value, sizes, hidden, self._has_biases) for name in sizes)
        output = self._linear(layer, names.output, hidden, hidden)
        key_values = KeyValues(key, value, heads, size)
        return Attention(query, key_values, output, heads, size**-0.5, rope, causal=False, distance_bias=bias)

    def _mlp(self, layer: Weights, names: LayerNames) -> Mlp:
        hidden = self._settings.hidden_size
        size = self._settings.intermediate_size
        gate = self._linear(layer, names.gate, size, hidden) if names.gate else None
        up = self._linear(layer, names.up, size, hidden)
        return Mlp(gate, up, self._linear(layer, names.down, hidden, size), ACTIVATIONS[self._settings.hidden_act])

    def _linear(self, layer: Weights, name: str, outputs: int, inputs: int) -> Linear:
        return layer.linear(name, outputs, inputs, self._has_biases)

    def _norm(self, module: Weights, name: str) -> LayerNorm:
        size = self._settings.hidden_size
        eps = self._settings.layer_norm_eps
        if module.has(f"{name}.gamma"):  # as the first checkpoints, from TensorFlow, have it
            return LayerNorm(module.vector(f"{name}.gamma", size), module.vector(f"{name}.beta", size), eps)
        return module.layer_norm(name, size, eps)


def classes_of(*stems: str) -> list[str]:
    tasks = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
    return [stem + task for stem in stems for task in tasks]
