"""The heads that give a logit for each label."""

from typing import Annotated, Any, Literal

import msgspec

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.exact import read_float32
from headrace.checkpoints.files import validate
from headrace.checkpoints.outline import outline_vector
from headrace.errors import CheckpointError
from headrace.models.blocks import Dense, Linear, Model, Pooler, Vector
from headrace.models.reading.weights import Weights
from headrace.pooling import Method, Pooling, Squash

CLASSIFIER = "ForSequenceClassification"
_SQUASHES: dict[str, Squash] = {"Identity": "none", "Sigmoid": "sigmoid"}


class _Settings(msgspec.Struct):
    id2label: dict[str, str | int] | None = None
    num_labels: Annotated[int, msgspec.Meta(gt=0, le=1 << 20)] = 2
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None  # older than the one above

    @property
    def labels(self) -> tuple[str, ...]:
        named = self.id2label or {}
        return tuple(str(named.get(str(number), f"LABEL_{number}")) for number in range(len(named) or self.num_labels))


def classes(checkpoint: Checkpoint) -> list[str]:
    return validate(checkpoint.config.get("architectures") or [], list[str], checkpoint.config_path)


def is_classifier(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(CLASSIFIER) for name in classes(checkpoint))


def first_token_classifier(
    checkpoint: Checkpoint, size: int, inner: str, activation: Literal["tanh", "relu"], last: str
) -> Pooler | None:
    """An encoder's head of two layers, if the checkpoint is a classifier's."""
    if not is_classifier(checkpoint):
        return None
    pooling = _labelled(checkpoint, "cls")
    weights = Weights(checkpoint)
    first = dense(checkpoint, weights.linear(inner, size, size, bias=True), activation)
    return Pooler(pooling, (first, dense(checkpoint, weights.linear(last, len(pooling.labels), size, bias=True))))


def last_token_classifier(checkpoint: Checkpoint, size: int) -> Pooler:
    """A decoder's head."""
    pooling = _labelled(checkpoint, "last")
    return Pooler(pooling, (dense(checkpoint, Weights(checkpoint).linear("score", len(pooling.labels), size)),))


def verdict(checkpoint: Checkpoint, head: Linear, yes: int, no: int | None) -> Dense:
    """By how much one of a head's outputs outweighs another."""
    outputs = head.weight.shape[0]
    if not all(0 <= output < outputs for output in (yes, no or 0)):
        raise CheckpointError(f"{checkpoint.config_path}: the tokens that give the score are not in the vocabulary")
    weight = _rows(checkpoint, head, yes, yes + 1)
    bias = None if head.bias is None else head.bias[[yes]]
    if no is None:
        return Dense(weight, bias)
    if bias is not None and head.bias is not None:
        bias = bias - head.bias[no]
    return Dense(weight - _rows(checkpoint, head, no, no + 1), bias)


def token_verdict(checkpoint: Checkpoint, model: Model, yes: int, no: int | None) -> Dense:
    if model.head is None or model.logit_cap:
        raise CheckpointError(f"{checkpoint.config_path}: this architecture cannot score by the logits of tokens")
    return verdict(checkpoint, model.head, yes, no)


def dense(checkpoint: Checkpoint, linear: Linear, activation: Literal["tanh", "relu"] | None = None) -> Dense:
    return Dense(_rows(checkpoint, linear, 0, linear.weight.shape[0]), linear.bias, activation)


def squash_of(activation: object, checkpoint: Checkpoint) -> Squash:
    """Of a reranker whose settings name a class of PyTorch's, or none."""
    name = str(activation or "Sigmoid").rpartition(".")[2]
    if name not in _SQUASHES:
        raise CheckpointError(f"{checkpoint.config_path}: the activation {name[:100]!r} is not supported")
    return _SQUASHES[name]


def _labelled(checkpoint: Checkpoint, method: Method) -> Pooling:
    settings = validate(checkpoint.config, _Settings, checkpoint.config_path)
    labels = settings.labels
    named = settings.sentence_transformers.get("activation_fn") or settings.sbert_ce_default_activation_function
    squash: Squash
    if settings.problem_type == "regression" and not named:
        squash = "none"
    elif len(labels) == 1:
        squash = squash_of(named, checkpoint)
    else:
        squash = "sigmoid" if settings.problem_type == "multi_label_classification" else "softmax"
    return Pooling(methods=(method,), labels=labels, squash=squash)


def _rows(checkpoint: Checkpoint, linear: Linear, start: int, stop: int) -> Vector:
    if checkpoint.is_outline:
        return outline_vector((stop - start, linear.weight.shape[1]))
    return read_float32(linear.weight, start, stop)
