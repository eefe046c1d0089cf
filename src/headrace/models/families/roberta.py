"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT with one token type, and positions that begin after the padding's id."""

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.models.blocks import Model
from headrace.models.family import Family
from headrace.models.poolers.heads import first_token_classifier
from headrace.models.reading.encoder import Encoder, EncoderSettings, LayerNames, classes_of
from headrace.models.reading.settings import read_settings
from headrace.models.reading.weights import Weights


class _Roberta(EncoderSettings, kw_only=True):
    pad_token_id: int = 1


def build(checkpoint: Checkpoint) -> Model:
    settings = read_settings(checkpoint, _Roberta)
    encoder = Encoder(Weights(checkpoint, "roberta"), settings)
    positions = encoder.positions(first=settings.pad_token_id + 1)
    embedding = encoder.embedding(positions, segments=1)
    pooler = first_token_classifier(checkpoint, settings.hidden_size, "classifier.dense", "tanh", "classifier.out_proj")
    return Model(embedding, encoder.blocks(LayerNames()), None, None, positions.shape[0], pooler=pooler)


FAMILY = Family(
    build,
    model_types=["roberta", "xlm-roberta", "camembert"],
    classes=classes_of("Roberta", "XLMRoberta", "Camembert"),
)
