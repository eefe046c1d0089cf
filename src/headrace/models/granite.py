"""Dense Granite 3 and 4: Llama with four multipliers, which are folded into numbers that Llama has too.

Granite adds each block's result to the residual stream times `residual_multiplier`. Here the whole stream is divided by
that number instead. Only norms read the stream, and they give the same result once `eps` is divided by its square.
"""

import math
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import validate
from headrace.checkpoints.views import RowRun, ScaledMatrix
from headrace.checkpoints.weights import Matrix
from headrace.errors import CheckpointError
from headrace.models.blocks import Attention, Embedding, Linear, Model, Vector
from headrace.models.llama import build_llama
from headrace.models.number_types import Count, Positive

_Multiplier = Annotated[float, Meta(ge=1e-6, le=1e6)]


class _Granite(Struct):
    """The keys of config.json, with transformers' defaults."""

    embedding_multiplier: _Multiplier = 1.0
    attention_multiplier: _Multiplier | None = 1.0  # None: one over the root of the head size
    residual_multiplier: _Multiplier = 1.0
    logits_scaling: _Multiplier = 1.0
    rms_norm_eps: Positive = 1e-6


class _Hybrid(Struct):
    """The further keys of Granite 4, whose layout also serves models with Mamba layers and experts."""

    layer_types: list[str] | None = None  # None: all are Mamba layers
    num_local_experts: int | None = 8
    position_embedding_type: str | None = None
    shared_intermediate_size: Count = 1024


class _AsLlama:
    """A Granite checkpoint under Llama's names."""

    def __init__(self, granite: Checkpoint, eps: float) -> None:
        self._granite = granite
        self._has_shared_mlp = granite.config["model_type"] == "granitemoehybrid"
        self.config_path = granite.config_path
        self.config = granite.config | {"model_type": "llama", "layer_types": None, "rms_norm_eps": eps}
        if self._has_shared_mlp:
            self.config["intermediate_size"] = _dense_hybrid(granite).shared_intermediate_size

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        block, _, projection = layer.partition(".mlp.")
        if not projection or not self._has_shared_mlp:
            return self._granite.matrix(layer, outputs, inputs)
        if projection == "down_proj":
            return self._granite.matrix(f"{block}.shared_mlp.output_linear", outputs, inputs)
        gate_and_up = self._granite.matrix(f"{block}.shared_mlp.input_linear", 2 * outputs, inputs)
        return RowRun(gate_and_up, 0 if projection == "gate_proj" else outputs, outputs)

    def has_vector(self, name: str) -> bool:
        return self._granite.has_vector(name)

    def vector(self, name: str, size: int) -> Vector:
        return self._granite.vector(name, size)


def build_granite(checkpoint: Checkpoint) -> Model:
    config = validate(checkpoint.config, _Granite, checkpoint.config_path)
    llama = build_llama(_AsLlama(checkpoint, config.rms_norm_eps / config.residual_multiplier**2))

    embedding_gain = config.embedding_multiplier / config.residual_multiplier
    embedding = ScaledMatrix(llama.embedding.tokens, embedding_gain)
    head = llama.head
    logit_divisor = config.logits_scaling
    if head.weight is llama.embedding.tokens:  # one copy still serves both
        head = Linear(embedding)
        logit_divisor *= embedding_gain
    final_norm = replace(llama.final_norm, weight=llama.final_norm.weight / logit_divisor)

    first = llama.attentions[0]
    rope = first.rope
    if config.attention_multiplier is not None:
        score_gain = config.attention_multiplier * math.sqrt(first.head_size)
        rope = replace(rope, gain=rope.gain * math.sqrt(score_gain))  # it multiplies both queries and keys
    blocks = [
        replace(block, body=replace(block.body, rope=rope)) if isinstance(block.body, Attention) else block
        for block in llama.blocks
    ]
    return Model(Embedding(embedding), blocks, final_norm, head, llama.context_length)


def _dense_hybrid(checkpoint: Checkpoint) -> _Hybrid:
    source = checkpoint.config_path
    config = validate(checkpoint.config, _Hybrid, source)
    if not config.layer_types or set(config.layer_types) - {"attention", "full_attention"}:
        raise CheckpointError(f"{source}: Granite with Mamba layers is not supported")
    if config.num_local_experts:
        raise CheckpointError(f"{source}: Granite with a mixture of experts is not supported")
    if config.position_embedding_type != "rope":
        raise CheckpointError(f"{source}: Granite without RoPE is not supported")
    return config
