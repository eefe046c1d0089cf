"""nomic-bert: BERT with RoPE in place of learned positions, a gated MLP, and no biases."""

from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.models.blocks import Model, Rope
from headrace.models.family import Family
from headrace.models.number_types import Count, Positive
from headrace.models.poolers.heads import first_token_classifier
from headrace.models.reading.encoder import Encoder, EncoderSettings, LayerNames, classes_of
from headrace.models.reading.settings import ActivationName, read_settings
from headrace.models.reading.weights import Weights

_NAMES = LayerNames(
    layers="encoder.layers",
    query_key_value="attn.Wqkv",
    output="attn.out_proj",
    attention_norm="norm1",
    gate="mlp.fc12",
    up="mlp.fc11",
    down="mlp.fc2",
    mlp_norm="norm2",
)


class _RopeSettings(msgspec.Struct):
    rope_theta: Positive | None = None
    rope_type: Literal["default", "dynamic"] = "default"  # the two differ only past the trained length


class _NomicBert(EncoderSettings, kw_only=True):
    ALIASES: ClassVar = {
        "layer_norm_epsilon": "layer_norm_eps",
        "max_trained_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "rotary_emb_base": "rope_theta",
    }
    NEUTRAL_VALUES: ClassVar = {
        "activation_function": ("swiglu",),
        "causal": (False,),
        "moe_every_n_layers": (0,),
        "parallel_block": (False,),
        "prenorm": (False,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
        "rotary_emb_scale_base": (),
        "scale_attn_by_inverse_layer_idx": (False,),
        "use_rms_norm": (False,),
    }

    vocab_size: Count = 30528
    max_position_embeddings: Count = 2048
    hidden_act: ActivationName = "silu"
    rope_theta: Positive = 1000.0
    rope_parameters: _RopeSettings | None = None


def build(checkpoint: Checkpoint) -> Model:
    settings = read_settings(checkpoint, _NomicBert)
    encoder = Encoder(Weights(checkpoint, "nomic_bert"), settings, has_biases=False)
    theta = (settings.rope_parameters or _RopeSettings()).rope_theta or settings.rope_theta
    frequencies = theta ** -(np.arange(0, settings.head_size, 2) / settings.head_size)
    blocks = encoder.blocks(_NAMES, Rope(frequencies.astype(np.float32)))
    embedding = encoder.embedding(None, settings.type_vocab_size, norm="emb_ln")
    pooler = first_token_classifier(checkpoint, settings.hidden_size, "nomic_bert.pooler.dense", "tanh", "classifier")
    return Model(embedding, blocks, None, None, settings.max_position_embeddings, pooler=pooler)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    metadata.accept("attention.causal", False)
    return {"type_vocab_size": metadata.rows("token_types.weight") or 1}


FAMILY = Family(
    build,
    model_types=["nomic_bert"],
    classes=classes_of("NomicBert"),
    gguf=GgufDialect(
        {"nomic-bert": "nomic_bert"},
        names={
            "nomic_bert.embeddings.word_embeddings": "token_embd",
            "nomic_bert.embeddings.token_type_embeddings": "token_types",
            "nomic_bert.emb_ln": "token_embd_norm",
            **_NAMES.in_gguf(),
        },
        keys={"layer_norm_eps": "attention.layer_norm_epsilon"},
        settings=_gguf_settings,
    ),
)
