"""Llama, and the families that differ from it only in biases, norms and windows: Mistral, Qwen2 and Qwen3."""

from typing import Literal

from msgspec import Struct

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import validate
from headrace.errors import CheckpointError
from headrace.models.ops import Attention, GatedMlp, Linear, Model, RmsNorm
from headrace.models.rope import read_rope
from headrace.models.settings import Count, Positive


class _Llama(Struct, kw_only=True):
    """The keys of config.json, with transformers' defaults."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    def needs_bias(self, projection: str) -> bool:
        return self.attention_bias if projection in ("q", "k", "v", "o") else self.mlp_bias

    def has_head_norms(self) -> bool:
        return False

    def window(self, layer: int) -> int | None:
        return None


class _Mistral(_Llama, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class _Qwen(_Llama, kw_only=True):
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("`layer_types` needs one entry for each layer")
        if self.use_sliding_window and self.sliding_window is not None and self.sliding_window < 1:
            raise ValueError("`sliding_window` must be at least 1")

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class _Qwen2(_Qwen):
    def needs_bias(self, projection: str) -> bool:
        return projection in ("q", "k", "v")


class _Qwen3(_Qwen, kw_only=True):
    head_dim: Count | None = 128

    def has_head_norms(self) -> bool:
        return True


FAMILIES: dict[str, type[_Llama]] = {"llama": _Llama, "mistral": _Mistral, "qwen2": _Qwen2, "qwen3": _Qwen3}


def build_llama(checkpoint: Checkpoint) -> Model:
    config = validate(checkpoint.config, FAMILIES[checkpoint.config["model_type"]], checkpoint.config_path)
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    kv_heads, head_size = config.num_key_value_heads or heads, config.head_dim or hidden // heads
    if heads % kv_heads or head_size not in range(2, 4097, 2):
        shape = f"{heads} heads of size {head_size} with {kv_heads} key heads"
        raise CheckpointError(f"{checkpoint.config_path}: attention cannot have {shape}")
    rope, context_length = read_rope(checkpoint, head_size, config.max_position_embeddings)

    def norm(name: str, size: int = hidden) -> RmsNorm:
        return RmsNorm(checkpoint.vector(f"{name}.weight", size), config.rms_norm_eps)

    def linear(block: str, projection: str, outputs: int, inputs: int) -> Linear:
        name = f"{block}.{projection}_proj"
        weight = checkpoint.matrix(name, outputs, inputs)
        # No setting announces a bias in GGUF, and some GPTQ exports give every layer one of zeros.
        if not config.needs_bias(projection) and not checkpoint.has_vector(f"{name}.bias"):
            return Linear(weight)
        bias = checkpoint.vector(f"{name}.bias", outputs)
        return Linear(weight, bias if bias.any() else None)

    def attention(layer: int) -> Attention:
        block = f"model.layers.{layer}.self_attn"
        return Attention(
            norm=norm(f"model.layers.{layer}.input_layernorm"),
            query=linear(block, "q", heads * head_size, hidden),
            key=linear(block, "k", kv_heads * head_size, hidden),
            value=linear(block, "v", kv_heads * head_size, hidden),
            output=linear(block, "o", hidden, heads * head_size),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=rope,
            query_norm=norm(f"{block}.q_norm", head_size) if config.has_head_norms() else None,
            key_norm=norm(f"{block}.k_norm", head_size) if config.has_head_norms() else None,
            window=config.window(layer),
        )

    def mlp(layer: int) -> GatedMlp:
        block = f"model.layers.{layer}.mlp"
        return GatedMlp(
            norm=norm(f"model.layers.{layer}.post_attention_layernorm"),
            gate=linear(block, "gate", inner, hidden),
            up=linear(block, "up", inner, hidden),
            down=linear(block, "down", hidden, inner),
        )

    embedding = checkpoint.matrix("model.embed_tokens", config.vocab_size, hidden)
    head = embedding if config.tie_word_embeddings else checkpoint.matrix("lm_head", config.vocab_size, hidden)
    blocks = [block for layer in range(config.num_hidden_layers) for block in (attention(layer), mlp(layer))]
    return Model(embedding, blocks, norm("model.norm"), Linear(head), context_length)
