"""What a model's parts cost beside a token's projections, for `BackendInfo`."""

import math
from collections.abc import Iterable

from headrace.models.blocks import Experts, Linear, Model


def relative_costs(model: Model) -> tuple[float, float]:
    """Of attending to one position, and of one row of logits."""
    projections = _active_weights(model)
    # Scores and values, at about half the rate of the projections.
    attention = sum(2 * 2 * block.heads * block.head_size for block in model.attentions)
    head = _weights([model.head] if model.head else [])
    return attention / projections, head / projections


def sparsity(model: Model) -> float:
    """How many times more weights a full step reads than one token uses: 1, unless there are experts.

    A step needs that many times the tokens to do as much arithmetic for each weight that it reads.
    """
    return _weights(model.linears) / _active_weights(model)


def _active_weights(model: Model) -> int:
    idle = 0
    for body in model.bodies:
        if isinstance(body, Experts):
            idle += (len(body.experts) - body.router.top_k) * _weights(body.experts[0].linears)
    return _weights(model.linears) - idle


def _weights(linears: Iterable[Linear]) -> int:
    return sum(math.prod(linear.weight.shape) for linear in linears)
