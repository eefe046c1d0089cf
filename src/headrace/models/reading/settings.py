"""The keys of config.json that families share. Each family subclasses them, with the defaults of transformers."""

from typing import Annotated, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import refuse_settings, validate
from headrace.models.blocks import Activation
from headrace.models.number_types import Count, LayerCount, Positive, Size

FULL = "full_attention"
SLIDING = "sliding_attention"

ActivationName = Literal["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

NeutralValues = dict[str, tuple[object, ...]]


class Settings(Struct, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = {}  # other keys, each with the field that it sets
    # Keys that make transformers or vLLM compute what we do not, each with the values at which it changes nothing.
    NEUTRAL_VALUES: ClassVar[NeutralValues] = {}


SettingsT = TypeVar("SettingsT", bound=Settings)


def read_settings(checkpoint: Checkpoint, kind: type[SettingsT]) -> SettingsT:
    config = checkpoint.config
    refuse_settings(config, kind.NEUTRAL_VALUES, checkpoint.config_path)
    renamed = {name: config[alias] for alias, name in kind.ALIASES.items() if config.get(alias) is not None}
    return validate(config | renamed, kind, checkpoint.config_path)


class _DualChunks(Struct):
    """Attention that is the usual one until the first chunk ends."""

    chunk_size: Count
    local_size: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.local_size >= self.chunk_size:
            raise ValueError("`local_size` must be less than `chunk_size`")


class DecoderSettings(Settings, kw_only=True):
    """The defaults are Llama's."""

    NEUTRAL_VALUES: ClassVar[NeutralValues] = {
        "attention_chunk_size": (),
        "interleaved_sliding_window": (),
        "is_causal": (True,),
        "llama_4_scaling": (),
        "logit_scale": (1,),
        "per_layer_config": ({},),
        "use_bidirectional_attention": (False,),
    }
    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    ROPE_DEFAULTS: ClassVar[dict[str, object]] = {}  # see `read_positions`
    NORM_OFFSET: ClassVar[float] = 0.0  # what transformers adds to a norm's weights, and GGUF has added

    vocab_size: Count
    hidden_size: Size
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: ActivationName = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    dual_chunk_attention_config: _DualChunks | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("`layer_types` needs one entry for each layer")
        for layer in range(self.num_hidden_layers):
            if self.layer_type(layer) not in self.LAYER_TYPES:
                raise ValueError(f"`layer_types` has {self.layer_type(layer)!r}")
            window = self.window(layer)
            if window is not None and not 0 < window < 2**31:
                raise ValueError("`sliding_window` must be at least 1, and less than 2**31")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    def needs_bias(self, projection: str) -> bool:
        """For the attention's projection `q`, `k`, `v` or `o`."""
        return self.attention_bias

    def layer_type(self, layer: int) -> str:
        return self.layer_types[layer] if self.layer_types else self.default_layer_type(layer)

    def default_layer_type(self, layer: int) -> str:
        return FULL

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_type(layer) == SLIDING else None
