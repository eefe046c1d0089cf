"""gpt-oss: experts with biases and a clamped gate, attention with sinks, and a window in every other layer."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.config import rope_scaling
from headrace.checkpoints.gguf.dialect import GgufDialect, mlp_names
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Activation, Block, ClampedGate, Experts, Linear, Mlp, Model
from headrace.models.family import Family
from headrace.models.number_types import Count, ExpertCount, Positive, Size
from headrace.models.reading.decoder import Decoder, Layer
from headrace.models.reading.settings import FULL, SLIDING, DecoderSettings
from headrace.models.reading.weights import Weights, select_outputs

# For settings that name no scaling.
_SCALING = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _GptOss(DecoderSettings, kw_only=True):
    ALIASES: ClassVar = {"num_experts": "num_local_experts"}
    ROPE_DEFAULTS: ClassVar = {"rope_theta": 150000.0}

    intermediate_size: Size = 2880
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @property
    def activation(self) -> Activation:
        return ClampedGate(self.swiglu_limit, self.swiglu_alpha)

    def default_layer_type(self, layer: int) -> str:
        return FULL if layer % 2 else SLIDING


def build(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config["rope_scaling"] = _SCALING
    decoder = Decoder(checkpoint, _GptOss)
    blocks = []
    for layer in decoder.layers:
        sinks = layer.vector("self_attn.sinks", decoder.settings.num_attention_heads)
        blocks.append(Block(layer.norm("input_layernorm"), replace(layer.attention(decoder.rope), sinks=sinks)))
        blocks.append(Block(layer.norm("post_attention_layernorm"), _experts(layer)))
    return decoder.model(blocks)


def _experts(layer: Layer[_GptOss]) -> Experts:
    settings = layer.settings
    count = settings.num_local_experts
    size = settings.intermediate_size
    hidden = settings.hidden_size
    router = layer.router("mlp.router", count, settings.num_experts_per_tok, bias=True)
    module = layer.at("mlp.experts")
    if module.has("0"):  # quantisers take the stacks apart
        return layer.experts("mlp.experts", router, size)

    if module.has("gate_proj"):  # llama.cpp's converter separates the two
        gates = _stack(module, "gate_proj", count, size, hidden)
        ups = _stack(module, "up_proj", count, size, hidden)
    else:
        fused = _stack(module, "gate_up_proj", count, 2 * size, hidden)
        even = np.arange(0, 2 * size, 2)
        odd = even + 1
        gates = [select_outputs(linear, even) for linear in fused]
        ups = [select_outputs(linear, odd) for linear in fused]
    downs = _stack(module, "down_proj", count, hidden, size)
    experts = [Mlp(gate, up, down, settings.activation) for gate, up, down in zip(gates, ups, downs, strict=True)]
    return Experts(router, tuple(experts))


def _stack(module: Weights, name: str, count: int, outputs: int, inputs: int) -> list[Linear]:
    matrices = module.stack(name, count, outputs, inputs, transposed=True)
    biases = module.vector(f"{name}_bias", count, outputs)
    return [Linear(matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    """No key says that YaRN's ramp is not rounded, and Ollama's files do not even say YaRN."""
    has_factor = bool(metadata.get("rope.scaling.factor"))
    size = metadata.rows("blk.0.ffn_up_exps.weight")
    fused_size = metadata.rows("blk.0.ffn_gate_up_exps.weight")
    # Ollama's first files interleave the two, as transformers does.
    if fused_size and metadata.architecture == "gptoss":
        size = fused_size // 2
    return {
        "rope_scaling": rope_scaling(metadata, "yarn" if has_factor else "none") | {"truncate": False},
        "intermediate_size": size,
    }


FAMILY = Family(
    build,
    model_types=["gpt_oss"],
    classes=["GptOssForCausalLM"],
    gguf=GgufDialect(
        {"gpt-oss": "gpt_oss", "gptoss": "gpt_oss"},  # the second of each pair is Ollama's
        names={
            "self_attn.o_proj": ("attn_output", "attn_out"),
            "self_attn.sinks": ("attn_sinks.weight", "attn_sinks"),
            "post_attention_layernorm": ("post_attention_norm", "ffn_norm"),
            "mlp.router": "ffn_gate_inp",
            "mlp.experts.gate_proj_bias": "ffn_gate_exps.bias",
            "mlp.experts.up_proj_bias": "ffn_up_exps.bias",
            "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
            **mlp_names("mlp.experts", "exps"),
        },
        settings=_gguf_settings,
        has_windows=True,
    ),
)
