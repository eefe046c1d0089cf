"""What llama.cpp's Q8_0 would do to a model, as the measure of our own rounding."""

import torch
from torch.overrides import TorchFunctionMode

_ROUTER_OUTPUTS = 32  # or fewer; llama.cpp leaves routers in float32


def round_as_q8_0(x):
    blocks = x.unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((blocks / scale).round() * scale.half().float()).flatten(-2)


class RoundingAsQ8(TorchFunctionMode):
    """Within it, the weights and the inputs of every product are rounded. Embeddings stay exact, though ours do not."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args[1]) > _ROUTER_OUTPUTS:
            args = (round_as_q8_0(args[0]), round_as_q8_0(args[1]), *args[2:])
        elif function is torch.addmm:  # GPT-2's
            args = (args[0], round_as_q8_0(args[1]), round_as_q8_0(args[2].T).T)
        return function(*args, **kwargs or {})
