"""GPT-2: learned positions, LayerNorm, biases everywhere, and an MLP without a gate."""

from typing import ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.models.blocks import Attention, Block, Embedding, KeyValues, Linear, Mlp, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, LayerCount, Positive, Size
from headrace.models.reading.settings import ACTIVATIONS, ActivationName, Settings, read_settings
from headrace.models.reading.weights import Weights, split


class _Gpt2(Settings, kw_only=True):
    ALIASES: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    NEUTRAL_VALUES: ClassVar = {"add_cross_attention": (False,), "is_causal": (True,)}

    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Size = 768
    n_layer: LayerCount = 12
    n_head: Size = 12
    n_inner: Count | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_embd % (2 * self.n_head):
            raise ValueError("`n_embd` must give each of the `n_head` heads an even size")


def build(checkpoint: Checkpoint) -> Model:
    settings = read_settings(checkpoint, _Gpt2)
    root = Weights(checkpoint, "transformer")
    hidden = settings.n_embd
    eps = settings.layer_norm_epsilon
    blocks = []
    for index in range(settings.n_layer):
        layer = root.at(f"h.{index}")
        blocks.append(Block(layer.layer_norm("ln_1", hidden, eps), _attention(layer, index, settings)))
        blocks.append(Block(layer.layer_norm("ln_2", hidden, eps), _mlp(layer, settings)))

    tied = settings.tie_word_embeddings
    table, head = checkpoint.embedding_and_head("transformer.wte", settings.vocab_size, hidden, tied)
    embedding = Embedding(table, positions=root.matrix("wpe", settings.n_positions, hidden))
    return Model(embedding, blocks, root.layer_norm("ln_f", hidden, eps), Linear(head), settings.n_positions)


def _attention(layer: Weights, index: int, settings: _Gpt2) -> Attention:
    hidden = settings.n_embd
    size = hidden // settings.n_head
    scale = size**-0.5 if settings.scale_attn_weights else 1.0
    if settings.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    layer.skip("attn.bias", "attn.masked_bias")  # the causal mask
    query, key, value = split(_linear(layer, "attn.c_attn", 3 * hidden, hidden), [hidden] * 3)
    output = _linear(layer, "attn.c_proj", hidden, hidden)
    return Attention(query, KeyValues(key, value, settings.n_head, size), output, settings.n_head, scale, rope=None)


def _mlp(layer: Weights, settings: _Gpt2) -> Mlp:
    hidden = settings.n_embd
    size = settings.n_inner or 4 * hidden
    up = _linear(layer, "mlp.c_fc", size, hidden)
    down = _linear(layer, "mlp.c_proj", hidden, size)
    return Mlp(None, up, down, ACTIVATIONS[settings.activation_function])


def _linear(layer: Weights, name: str, outputs: int, inputs: int) -> Linear:
    return layer.linear(name, outputs, inputs, bias=True, transposed=True)


FAMILY = Family(
    build,
    model_types=["gpt2"],
    classes=["GPT2LMHeadModel"],
    gguf=GgufDialect(
        {"gpt2": "gpt2"},
        names={
            "transformer.wte": "token_embd",
            "transformer.wpe": "position_embd",
            "transformer.ln_f": "output_norm",
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
        },
        keys={"n_inner": "feed_forward_length", "layer_norm_epsilon": "attention.layer_norm_epsilon"},
    ),
)
