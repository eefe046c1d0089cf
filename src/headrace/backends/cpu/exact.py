"""The small matrices that are never rounded, and that no rounded input meets."""

from headrace.checkpoints.weights import (
    Matrix,
)
from headrace.models.blocks import DeltaNet, Experts, Linear, Mlp, Model


def sensitive_matrices(model: Model) -> list[Matrix]:
    """Each has a few outputs that steer many others: an error in one flips a choice, or grows along a sequence."""
    linears: list[Linear] = []
    for body in model.bodies:
        if isinstance(body, Experts):
            linears.append(body.router.logits)
        elif isinstance(body, DeltaNet):
            linears += [body.decay, body.strength]
        elif isinstance(body, Mlp) and body.output_gate:
            linears.append(body.output_gate)
    return [linear.weight for linear in linears]
