"""What every family is composed of, and all that a back end knows of a model.

The residual stream is [tokens, hidden size]. A `Model` embeds tokens into it, and each of its blocks adds to it.
The parts compare by identity: one that is used twice is computed or stored once.
"""

from headrace.models.blocks.attention import Attention, DistanceBias, KeyValues, QueryGrowth, Rope
from headrace.models.blocks.layers import (
    Activation,
    ClampedGate,
    Indices,
    LayerNorm,
    Linear,
    Norm,
    Origin,
    RmsNorm,
    Vector,
)
from headrace.models.blocks.mlp import Experts, LayerInputMlp, Mlp, Router
from headrace.models.blocks.model import Block, Body, Branch, Embedding, LayerInputs, Model, Parallel
from headrace.models.blocks.pooler import Dense, Pooler
from headrace.models.blocks.recurrent import DeltaNet, Recurrent, ShortConvolution

__all__ = [
    "Activation",
    "Attention",
    "Block",
    "Body",
    "Branch",
    "ClampedGate",
    "DeltaNet",
    "Dense",
    "DistanceBias",
    "Embedding",
    "Experts",
    "Indices",
    "KeyValues",
    "LayerInputMlp",
    "LayerInputs",
    "LayerNorm",
    "Linear",
    "Mlp",
    "Model",
    "Norm",
    "Origin",
    "Parallel",
    "Pooler",
    "QueryGrowth",
    "Recurrent",
    "RmsNorm",
    "Rope",
    "Router",
    "ShortConvolution",
    "Vector",
]
