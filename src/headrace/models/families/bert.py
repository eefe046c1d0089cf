"""BERT. In GGUF, DistilBERT, RoBERTa and XLM-RoBERTa are all written as this."""

from typing import Any

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.dialect import GgufDialect
from headrace.checkpoints.gguf.metadata import Metadata
from headrace.errors import CheckpointError
from headrace.models.blocks import Model
from headrace.models.family import Family
from headrace.models.poolers.heads import first_token_classifier
from headrace.models.reading.encoder import Encoder, EncoderSettings, LayerNames, classes_of
from headrace.models.reading.settings import read_settings
from headrace.models.reading.weights import Weights


def build(checkpoint: Checkpoint) -> Model:
    settings = read_settings(checkpoint, EncoderSettings)
    encoder = Encoder(Weights(checkpoint, "bert"), settings)
    embedding = encoder.embedding(encoder.positions(), settings.type_vocab_size)
    is_distilled = checkpoint.is_gguf and not settings.type_vocab_size
    pooler = first_token_classifier(
        checkpoint, settings.hidden_size, "bert.pooler.dense", "relu" if is_distilled else "tanh", "classifier"
    )
    return Model(embedding, encoder.blocks(LayerNames()), None, None, settings.max_position_embeddings, pooler=pooler)


def _gguf_settings(metadata: Metadata) -> dict[str, Any]:
    metadata.accept("attention.causal", False)
    types = metadata.rows("token_types.weight") or int(metadata.has_tensor("token_types.weight"))
    if not metadata.has_tensor("cls.output.weight"):
        return {"type_vocab_size": types}
    if not metadata.has_tensor("cls.weight"):
        raise CheckpointError(
            f"{metadata.path} lacks the layer before its classifier, so its scores would be wrong; use safetensors"
        )
    count = metadata.rows("cls.output.weight") or 1
    labels = metadata.get("classifier.output_labels", list[str], [])
    return {
        "type_vocab_size": types,
        "architectures": ["BertForSequenceClassification"],
        "num_labels": count,
        "id2label": {str(number): label for number, label in enumerate(labels)} if len(labels) == count else None,
    }


FAMILY = Family(
    build,
    model_types=["bert"],
    classes=classes_of("Bert"),
    gguf=GgufDialect(
        {"bert": "bert"},
        names={
            "bert.embeddings.word_embeddings": "token_embd",
            "bert.embeddings.position_embeddings": "position_embd",
            "bert.embeddings.token_type_embeddings": "token_types",
            "bert.embeddings.LayerNorm": "token_embd_norm",
            "bert.pooler.dense": "cls",
            "classifier": "cls.output",
            **LayerNames().in_gguf(),
        },
        keys={"layer_norm_eps": "attention.layer_norm_epsilon"},
        settings=_gguf_settings,
    ),
)
