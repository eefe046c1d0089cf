"""The layers that read a state from one slot and write it to another. All that touches a state is float32."""

import torch
from torch import Tensor

from headrace.backends.torch.kernels import DeltaRule
from headrace.backends.torch.layers.placing import Placer, Step
from headrace.models.blocks import DeltaNet, ShortConvolution


class DeltaNetLayer:
    is_partial = True

    def __init__(self, net: DeltaNet, placer: Placer) -> None:
        self.input_type = placer.dtype
        self._net = net
        self._kernels = placer.kernels
        self._inputs = placer.product(net.qkv, net.gate)
        self._rates = placer.product(net.decay, net.strength, dtype=torch.float32)
        self._output = placer.product(net.output)
        self._taps = placer.vector(net.convolution)
        self._norm = placer.norm(net.norm)
        key_head_of = torch.tensor(net.key_head_of, dtype=torch.int32, device=placer.weights.device)
        self._rule = DeltaRule(placer.vector(net.decay_rates), key_head_of, net.key_heads)

    def run(self, x: Tensor, step: Step) -> Tensor:
        kernels = self._kernels
        net = self._net
        moves = step.batch.moves
        qkv, gate = self._inputs.apart(x)
        qkv = kernels.convolve(qkv, self._taps, step.caches.past_inputs[net], moves, "silu")
        inputs = torch.cat((qkv, self._rates(x.float())), dim=1)
        read = kernels.delta_rule(inputs, self._rule, step.caches.delta_states[net], moves)
        normed = kernels.normalize(read.view(-1, net.value_size), self._norm, torch.float32)
        return self._output(kernels.activate(gate, normed.view_as(read), "silu"))


class ShortConvolutionLayer:
    is_partial = True

    def __init__(self, layer: ShortConvolution, placer: Placer) -> None:
        self.input_type = placer.dtype
        self._layer = layer
        self._kernels = placer.kernels
        self._inputs = placer.product(layer.input_gate, layer.output_gate, layer.value)
        self._output = placer.product(layer.output)
        self._taps = placer.vector(layer.convolution)

    def run(self, x: Tensor, step: Step) -> Tensor:
        input_gate, output_gate, value = self._inputs.apart(x)
        past = step.caches.past_inputs[self._layer]
        mixed = self._kernels.convolve(input_gate.float() * value, self._taps, past, step.batch.moves, "identity")
        return self._output(self._kernels.activate(output_gate, mixed, "identity"))
