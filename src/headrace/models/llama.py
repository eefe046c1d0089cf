"""Llama, and the families that differ from it only in biases, norms and windows: Mistral, Qwen2 and Qwen3."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import refuse_settings, validate
from headrace.errors import CheckpointError
from headrace.models.blocks import Attention, Block, Embedding, KeyValues, Linear, Mlp, Model, RmsNorm
from headrace.models.number_types import Count, Positive
from headrace.models.rope import read_rope

# Keys that make transformers or vLLM compute what we do not, each with the values at which it changes nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention_chunk_size": (),
    "interleaved_sliding_window": (),
    "is_causal": (True,),
    "llama_4_scaling": (),
    "logit_scale": (1,),
    "use_bidirectional_attention": (False,),
}


class _DualChunks(Struct):
    """Attention that is the usual one until the first chunk ends."""

    chunk_size: Count
    local_size: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.local_size >= self.chunk_size:
            raise ValueError("`local_size` must be less than `chunk_size`")


class _Llama(Struct, kw_only=True):
    """The keys of config.json, with transformers' defaults."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, Meta(gt=0, le=4096)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    dual_chunk_attention_config: _DualChunks | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("`layer_types` needs one entry for each layer")
        if self.has_windows() and self.sliding_window is not None and not 0 < self.sliding_window < 2**31:
            raise ValueError("`sliding_window` must be at least 1, and less than 2**31")

    def needs_bias(self, projection: str) -> bool:
        return self.attention_bias if projection in ("q", "k", "v", "o") else self.mlp_bias

    def has_head_norms(self) -> bool:
        return False

    def has_windows(self) -> bool:
        return "sliding_attention" in (self.layer_types or ())

    def slides_by_default(self, layer: int) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)
        return self.sliding_window if self.has_windows() and slides else None


class _Mistral(_Llama, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096

    def has_windows(self) -> bool:
        return True


class _Qwen(_Llama, kw_only=True):
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def has_windows(self) -> bool:
        return self.use_sliding_window

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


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
    refuse_settings(checkpoint.config, _NEUTRAL_VALUES, checkpoint.config_path)
    hidden = config.hidden_size
    inner = config.intermediate_size
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_dim or hidden // heads
    if heads % kv_heads or head_size not in range(2, 4097, 2):
        shape = f"{heads} heads of size {head_size} with {kv_heads} key heads"
        raise CheckpointError(f"{checkpoint.config_path}: attention cannot have {shape}")
    rope, context_length = read_rope(checkpoint, head_size, config.max_position_embeddings)
    chunks = config.dual_chunk_attention_config
    if chunks:
        context_length = min(context_length, chunks.chunk_size - chunks.local_size)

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

    def attention(layer: int) -> Block:
        block = f"model.layers.{layer}.self_attn"
        pre_norm = norm(f"model.layers.{layer}.input_layernorm")
        query = linear(block, "q", heads * head_size, hidden)
        key_values = KeyValues(
            key=linear(block, "k", kv_heads * head_size, hidden),
            value=linear(block, "v", kv_heads * head_size, hidden),
            heads=kv_heads,
            head_size=head_size,
            key_norm=norm(f"{block}.k_norm", head_size) if config.has_head_norms() else None,
            window=config.window(layer),
        )
        body = Attention(
            query=query,
            key_values=key_values,
            output=linear(block, "o", hidden, heads * head_size),
            heads=heads,
            score_scale=head_size**-0.5,
            rope=rope,
            query_norm=norm(f"{block}.q_norm", head_size) if config.has_head_norms() else None,
        )
        return Block(pre_norm, body)

    def mlp(layer: int) -> Block:
        block = f"model.layers.{layer}.mlp"
        pre_norm = norm(f"model.layers.{layer}.post_attention_layernorm")
        body = Mlp(
            gate=linear(block, "gate", inner, hidden),
            up=linear(block, "up", inner, hidden),
            down=linear(block, "down", hidden, inner),
        )
        return Block(pre_norm, body)

    embedding = checkpoint.matrix("model.embed_tokens", config.vocab_size, hidden)
    head = embedding if config.tie_word_embeddings else checkpoint.matrix("lm_head", config.vocab_size, hidden)
    blocks = [block for layer in range(config.num_hidden_layers) for block in (attention(layer), mlp(layer))]
    return Model(Embedding(embedding), blocks, norm("model.norm"), Linear(head), context_length)
