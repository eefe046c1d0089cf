"""From the last hidden states of a step's kept tokens to their logits, or straight to the most likely tokens."""

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.models.blocks import Linear

LOGIT_ROWS = 72  # computed at a time; a row of logits can be over half a megabyte
FEW_ROWS = 3  # whose logits stay in the caches anyway


class Head:
    """Each method takes up to LOGIT_ROWS of the kept tokens."""

    def __init__(self, builder: Builder, source: Source, head: Linear, cap: float | None) -> None:
        self._logits = kernels.Buffer(LOGIT_ROWS, head.weight.shape[0])
        ((_, projections),) = builder.projections([(head, Sink(self._logits, 1 / cap if cap else 1.0))])
        self._product = kernels.Linear(source.native(), projections)
        self._greedy = kernels.GreedyHead(self._product)
        self._cap = None
        if cap:
            capped = Source(self._logits, activation="tanh")
            self._cap = kernels.Transfer(capped.native(), kernels.RowSink(self._logits, cap))

    def logits(self, pool: kernels.ThreadPool, first: int, count: int) -> kernels.Buffer:
        """The next call overwrites them."""
        self._product.apply(pool, first, count)
        if self._cap:
            self._cap.apply(pool, 0, count)
        return self._logits

    def can_skip_logits(self, count: int) -> bool:
        """Whether `best_tokens` is right and pays. A cap can round two logits to one, and the lower id then wins."""
        return count > FEW_ROWS and self._cap is None

    def best_tokens(self, pool: kernels.ThreadPool, first: int, count: int, vocabulary: int) -> list[int]:
        return self._greedy.tokens(pool, first, count, vocabulary)
