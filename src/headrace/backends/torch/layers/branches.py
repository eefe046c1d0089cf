"""Bodies with their norms and scales, in a row or side by side."""

import torch
from torch import Tensor

from headrace.backends.torch.kernels import Joint
from headrace.backends.torch.layers.attention import AttentionLayer
from headrace.backends.torch.layers.experts import ExpertsLayer
from headrace.backends.torch.layers.mlp import LayerInputMlpLayer, MlpLayer
from headrace.backends.torch.layers.placing import Body, Placer, Step, sum_over_ranks
from headrace.backends.torch.layers.recurrent import DeltaNetLayer, ShortConvolutionLayer
from headrace.models.blocks import (
    Attention,
    Block,
    Branch,
    DeltaNet,
    Experts,
    LayerInputMlp,
    Mlp,
    Parallel,
    ShortConvolution,
)


class BranchLayer:
    """Whoever runs it applies `pre_norm` and `joint`, and so can fuse them with its own sums."""

    def __init__(self, branch: Branch, placer: Placer) -> None:
        self.body = _place_body(branch, placer)
        self.pre_norm = None if isinstance(self.body, ExpertsLayer) else placer.norm(branch.pre_norm)
        self.joint = Joint(placer.norm(branch.post_norm), float(branch.scale))
        self._rank = placer.rank

    def whole_result(self, x: Tensor, step: Step) -> Tensor:
        result = self.body.run(x, step)
        return sum_over_ranks(result, self._rank) if self.body.is_partial else result


class BlockLayer(BranchLayer):
    def __init__(self, block: Block, placer: Placer) -> None:
        super().__init__(block, placer)
        self.joint = self.joint._replace(sum_norm=placer.norm(block.sum_norm), sum_scale=float(block.sum_scale))


class ParallelLayer:
    input_type = torch.float32  # it may be the residual stream itself

    def __init__(self, parallel: Parallel, placer: Placer) -> None:
        self._kernels = placer.kernels
        self._branches = [BranchLayer(branch, placer) for branch in parallel.branches]
        # One sum over the ranks serves all branches, unless a norm needs one's whole result.
        self.is_partial = all(branch.body.is_partial and not branch.joint.post_norm for branch in self._branches)

    def run(self, x: Tensor, step: Step) -> Tensor:
        total = torch.zeros_like(x)
        for branch in self._branches:
            own = self._kernels.normalize(x, branch.pre_norm, branch.body.input_type)
            result = branch.body.run(own, step) if self.is_partial else branch.whole_result(own, step)
            total.add_(self._kernels.normalize(result, branch.joint.post_norm, torch.float32), alpha=branch.joint.scale)
        return total


def _place_body(branch: Branch, placer: Placer) -> Body:
    match branch.body:
        case Attention():
            return AttentionLayer(branch.body, placer)
        case Mlp():
            return MlpLayer(branch.body, placer)
        case Experts():
            return ExpertsLayer(branch.body, branch.pre_norm, placer)
        case LayerInputMlp():
            return LayerInputMlpLayer(branch.body, placer)
        case DeltaNet():
            return DeltaNetLayer(branch.body, placer)
        case ShortConvolution():
            return ShortConvolutionLayer(branch.body, placer)
        case Parallel():
            return ParallelLayer(branch.body, placer)
