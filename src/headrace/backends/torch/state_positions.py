"""Where in its sequence each slot's recurrent state stands. The host keeps this, and so can check a step against it."""

from collections.abc import Sequence

from headrace.backends.interface import Chunk


class StatePositions:
    def __init__(self) -> None:
        self._starts: dict[int, range] = {}  # by slot, the positions at which a chunk that reads it may start

    def accepted(self, chunk: Chunk) -> int:
        """How many of the drafted inputs in its source come before the chunk."""
        assert chunk.states
        source = chunk.states.source
        starts = range(1) if source is None else self._starts.get(source, range(0))
        if chunk.start not in starts:
            raise ValueError(f"slot {source} holds no state for position {chunk.start}")
        return chunk.start - starts.start

    def record(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if chunk.states:
                end = chunk.start + len(chunk.tokens)
                self._starts[chunk.states.target] = range(end - chunk.drafted, end + 1)
