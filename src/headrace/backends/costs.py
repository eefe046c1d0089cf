"""What attention and logits cost beside a token's projections, for `BackendInfo`."""

import math

from headrace.models.blocks import Model


def relative_costs(model: Model) -> tuple[float, float]:
    """Of attending to one position, and of one row of logits."""
    projections = sum(math.prod(linear.weight.shape) for linear in model.linears)
    # Scores and values, at about half the rate of the projections.
    attention = sum(2 * 2 * block.heads * block.head_size for block in model.attentions)
    return attention / projections, math.prod(model.head.weight.shape) / projections
