from collections.abc import Sequence

from headrace.backends.cpu.kernels.runtime import Buffer, Op

class Convolution:
    def __init__(
        self,
        taps: Sequence[float],
        silu: bool,
        input: Buffer,
        input_gate: Buffer | None,
        output_gate: Buffer | None,
        output: Buffer,
    ) -> None: ...

class Convolve(Op):
    def __init__(self, convolution: Convolution, slots: int, max_draft: int, /) -> None: ...
    @staticmethod
    def slot_floats(channels: int, taps: int, max_draft: int, /) -> int: ...

class DeltaHeads:
    def __init__(
        self,
        key_head_of: Sequence[int],
        decay_rates: Sequence[float],
        key_size: int,
        value_size: int,
        norm_weight: Sequence[float],
        norm_eps: float,
    ) -> None: ...

class DeltaRule(Op):
    def __init__(
        self,
        heads: DeltaHeads,
        qkv: Buffer,
        decay: Buffer,
        strength: Buffer,
        output: Buffer,
        slots: int,
        max_draft: int,
        /,
    ) -> None: ...
    @staticmethod
    def slot_floats(heads: int, key_size: int, value_size: int, max_draft: int, /) -> int: ...
