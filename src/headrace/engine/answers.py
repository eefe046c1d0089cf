"""What the back end gave for some chunks. Each takes its part in turn."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from headrace.backends.interface import Backend, Chunk, Drawn, PageCopy

if TYPE_CHECKING:
    from headrace.models.blocks import Vector


class Answers:
    """They hold only until the back end's next step."""

    def __init__(self, backend: Backend, copies: Sequence[PageCopy], chunks: Collection[Chunk]) -> None:
        drawing = [chunk for chunk in chunks if not chunk.hidden_rows]
        pooling = [chunk for chunk in chunks if chunk.hidden_rows]
        self._drawn = iter(backend.step(copies, drawing + pooling))
        self._hidden = backend.hidden_states() if pooling else None
        self._taken_rows = 0

    def take_drawn(self, count: int) -> list[Drawn]:
        return list(islice(self._drawn, count))

    def take_hidden(self, count: int) -> "Vector":
        assert self._hidden is not None
        first = self._taken_rows
        self._taken_rows += count
        return self._hidden[first : self._taken_rows]
