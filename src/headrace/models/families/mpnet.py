"""MPNet: RoBERTa without token types, and with a learned bias for the distance between two tokens."""

import numpy as np

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.models.blocks import DistanceBias, Model
from headrace.models.family import Family
from headrace.models.number_types import Count
from headrace.models.poolers.heads import first_token_classifier
from headrace.models.reading.encoder import Encoder, EncoderSettings, LayerNames, classes_of
from headrace.models.reading.settings import read_settings
from headrace.models.reading.weights import Weights

_NAMES = LayerNames(
    query="attention.attn.q",
    key="attention.attn.k",
    value="attention.attn.v",
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_FIRST_POSITION = 2
# The least distance in each bucket of one direction. From 8 on they grow by the square root of 2.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


class _MpNet(EncoderSettings, kw_only=True):
    vocab_size: Count = 30527
    relative_attention_num_buckets: Count = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.relative_attention_num_buckets < 2 * len(_BUCKET_STARTS):
            raise ValueError("`relative_attention_num_buckets` must be at least 32")


def build(checkpoint: Checkpoint) -> Model:
    settings = read_settings(checkpoint, _MpNet)
    root = Weights(checkpoint, "mpnet")
    encoder = Encoder(root, settings)
    positions = encoder.positions(_FIRST_POSITION)
    blocks = encoder.blocks(_NAMES, bias=_distance_bias(root, settings))
    pooler = first_token_classifier(checkpoint, settings.hidden_size, "classifier.dense", "tanh", "classifier.out_proj")
    return Model(encoder.embedding(positions, segments=0), blocks, None, None, positions.shape[0], pooler=pooler)


def _distance_bias(root: Weights, settings: _MpNet) -> DistanceBias:
    shape = (settings.relative_attention_num_buckets, settings.num_attention_heads)
    by_bucket = root.vector("encoder.relative_attention_bias.weight", *shape)
    reach = _BUCKET_STARTS[-1]
    distances = np.arange(-reach, reach + 1)
    buckets = np.searchsorted(_BUCKET_STARTS, np.abs(distances), side="right") - 1
    buckets[distances > 0] += len(_BUCKET_STARTS)
    return DistanceBias(np.ascontiguousarray(by_bucket[buckets].T))


FAMILY = Family(build, model_types=["mpnet"], classes=classes_of("MPNet"))
