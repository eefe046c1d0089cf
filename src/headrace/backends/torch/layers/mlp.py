"""MLPs, gated or not, and the small ones that read a layer's own input."""

import torch
from torch import Tensor

from headrace.backends.torch.kernels import Kernels
from headrace.backends.torch.layers.placing import Placer, Step
from headrace.models.blocks import LayerInputMlp, Linear, Mlp


def first_linears(mlp: Mlp) -> list[Linear]:
    return [mlp.gate, mlp.up] if mlp.gate else [mlp.up]


def activated(mlp: Mlp, projected: Tensor, kernels: Kernels) -> Tensor:
    """What `down` reads, from the outputs of `first_linears`."""
    if mlp.gate is None:
        return kernels.activate(projected, None, mlp.activation)
    gate, up = projected.chunk(2, dim=1)
    return kernels.activate(gate, up, mlp.activation)


class MlpLayer:
    is_partial = True

    def __init__(self, mlp: Mlp, placer: Placer) -> None:
        self.input_type = placer.dtype
        self._mlp = mlp
        self._kernels = placer.kernels
        self._first = placer.product(*first_linears(mlp))
        self._down = placer.product(mlp.down)
        self._output_gate = placer.product(mlp.output_gate, dtype=torch.float32) if mlp.output_gate else None

    def run(self, x: Tensor, step: Step) -> Tensor:
        result = self._down(activated(self._mlp, self._first(x), self._kernels))
        if self._output_gate:
            result *= self._output_gate(x.float()).sigmoid()
        return result


class LayerInputMlpLayer:
    is_partial = False  # every rank has all of it

    def __init__(self, mlp: LayerInputMlp, placer: Placer) -> None:
        self.input_type = placer.dtype
        self._mlp = mlp
        self._kernels = placer.kernels
        self._gate = placer.product(mlp.gate)
        self._down = placer.product(mlp.down)

    def run(self, x: Tensor, step: Step) -> Tensor:
        assert step.layer_inputs is not None
        own_input = step.layer_inputs[:, self._mlp.index]
        return self._down(self._kernels.activate(self._gate(x), own_input, self._mlp.activation))
