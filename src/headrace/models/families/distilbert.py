"""DistilBERT: BERT without token types, under other names."""

from typing import ClassVar

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.models.blocks import Model
from headrace.models.family import Family
from headrace.models.number_types import LayerCount
from headrace.models.poolers.heads import first_token_classifier
from headrace.models.reading.encoder import Encoder, EncoderSettings, LayerNames, classes_of
from headrace.models.reading.settings import read_settings
from headrace.models.reading.weights import Weights

_NAMES = LayerNames(
    layers="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


class _DistilBert(EncoderSettings, kw_only=True):
    ALIASES: ClassVar = {
        "activation": "hidden_act",
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
    }

    num_hidden_layers: LayerCount = 6


def build(checkpoint: Checkpoint) -> Model:
    settings = read_settings(checkpoint, _DistilBert)
    encoder = Encoder(Weights(checkpoint, "distilbert"), settings)
    embedding = encoder.embedding(encoder.positions(), segments=0)
    pooler = first_token_classifier(checkpoint, settings.hidden_size, "pre_classifier", "relu", "classifier")
    return Model(embedding, encoder.blocks(_NAMES), None, None, settings.max_position_embeddings, pooler=pooler)


FAMILY = Family(build, model_types=["distilbert"], classes=classes_of("DistilBert"))
