"""How the hidden states of an input become one vector, and what that vector is."""

from typing import Literal

import msgspec

Method = Literal["cls", "max", "mean", "mean_sqrt_len", "weighted_mean", "last"]
Squash = Literal["softmax", "sigmoid", "none"]


class Pooling(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint says of its vectors."""

    methods: tuple[Method, ...]  # their results are joined
    normalizes: bool = False  # an embedding is scaled to length 1
    labels: tuple[str, ...] = ()  # if there are any, the vector is a logit for each, and no embedding
    squash: Squash = "none"  # what turns the logits into scores
    max_length: int | None = None  # the longest input that it was trained on
    prompts: dict[str, str] = {}  # by name; one of them may be put before a text
    default_prompt: str | None = None  # a name
    pools_prompt: bool = True  # whether the prompt's own tokens count
    lowers_case: bool = False
    is_matryoshka: bool = False  # the start of an embedding is an embedding too
    dimensions: tuple[int, ...] = ()  # the lengths that it may be cut to; empty if any
