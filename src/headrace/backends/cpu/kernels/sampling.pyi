from collections.abc import Sequence

from headrace.backends.cpu.kernels.linear import Linear
from headrace.backends.cpu.kernels.runtime import Buffer, ThreadPool

class Draw:
    given: int | None
    logprobs: int | None
    candidates: Sequence[int]
    bias: Sequence[tuple[int, float]]
    history: Sequence[int]
    prompt_length: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    banned: Sequence[int]
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    seed: int
    position: int
    def allow(self, bits: bytes, /) -> None: ...

class Drawn:
    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]

class GreedyHead:
    def __init__(self, head: Linear, /) -> None: ...
    def tokens(self, pool: ThreadPool, first: int, rows: int, vocabulary: int, /) -> list[int]: ...

def check_draws(vocabulary: int, draws: Sequence[Draw], /) -> None: ...
def are_plain_greedy(draws: Sequence[Draw], /) -> bool: ...
def sample(pool: ThreadPool, logits: Buffer, vocabulary: int, draws: Sequence[Draw], /) -> list[Drawn]: ...
