"""One input of a pooling request: its hidden states are folded into a vector as they come."""

from headrace.backends.interface import Chunk
from headrace.engine.answers import Answers
from headrace.engine.messages import Update
from headrace.engine.request import PoolingRequest
from headrace.engine.sequence import Sequence
from headrace.engine.summary import Summary


class PooledInput(Sequence):
    request: PoolingRequest

    def __init__(self, request: PoolingRequest, choice: int) -> None:
        spec = request.spec
        super().__init__(request, choice, spec.inputs[choice])
        self.is_whole = not request.is_causal
        self.tokens_behind = request.ends[-1] - request.ends[choice]
        self._second_segment = spec.second_segments[choice] if spec.second_segments else None
        self._summary = Summary(spec.methods, min(spec.skipped, len(self.tokens) - 1))
        self._next_row = request.unpooled(self.tokens)
        self._has_started = False

    @property
    def reusable(self) -> int:
        return self._next_row

    def start(self) -> None:
        request = self.request
        request.start(0)
        if not self._has_started:
            request.cached_tokens = (request.cached_tokens or 0) + self.match.length
        self._has_started = True

    def next_chunk(self, count: int) -> Chunk:
        start = self.table.computed
        end = start + count
        pages = [] if self.is_whole else self.table.pages
        rows = max(0, end - self._next_row)
        return Chunk(self.tokens[start:end], start, pages, [], hidden_rows=rows, second_segment=self._second_segment)

    def accept(self, chunk: Chunk, answers: Answers) -> Update | None:
        if chunk.hidden_rows:
            self._summary.add(answers.take_hidden(chunk.hidden_rows), self._next_row)
            self._next_row += chunk.hidden_rows
        if self._next_row < len(self.tokens):
            return None
        self.is_finished = True
        request = self.request
        vectors = request.vectors
        vectors[self.choice] = self._summary.vector(request.layers).tobytes()
        if len(vectors) < len(request.spec.inputs):
            return None
        return Update(
            request.number,
            choice=0,
            tokens=[],
            finish_reason="stop",
            cached_tokens=request.cached_tokens,
            queued_seconds=request.queued_seconds,
            vectors=b"".join(vectors[choice] for choice in range(len(vectors))),
        )
