"""One step, while it is being filled."""

import math
from dataclasses import dataclass, field

from headrace.backends.interface import Chunk, PageCopy
from headrace.engine.generation import Generation
from headrace.engine.pacer import Pacer
from headrace.engine.sequence import Sequence


@dataclass(slots=True)
class Batch:
    pacer: Pacer
    max_tokens: int
    max_work: float = math.inf
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    tokens: int = 0
    work: float = 0.0
    prompts: dict[Sequence, float] = field(default_factory=dict)  # the chunks that are not streams', with their work
    is_blocked: bool = False  # a waiting sequence found no room, and those behind it may not take what comes free

    @property
    def is_full(self) -> bool:
        return self.has_reached(self.max_tokens, self.max_work)

    def has_reached(self, tokens: float, work: float) -> bool:
        """Past its work, a step still takes the tokens that would only replace padding."""
        if self.tokens >= tokens:
            return True
        return self.work >= work and self.pacer.padded(self.tokens) == self.tokens

    def can_hold(self, sequence: Sequence) -> bool:
        return not sequence.is_whole or self.tokens + sequence.uncomputed <= self.max_tokens

    def add_stream(self, sequence: Sequence) -> None:
        self._add(sequence, 1)

    def add_prompt(self, sequence: Sequence, most: int) -> None:
        """Add as many of its next `most` tokens as there is room for."""
        token_work = self.pacer.token_work(sequence.table.computed)
        affordable = max(1, math.ceil((self.max_work - self.work) / token_work))
        step_tokens = min(self.pacer.padded(self.tokens + affordable), self.max_tokens)
        count = most if sequence.is_whole else min(most, step_tokens - self.tokens)
        self.prompts[sequence] = self._add(sequence, count)

    def add_draft(self, stream: Generation, guesses: list[int]) -> None:
        """To a stream that is in the step."""
        chunk = self.chunks[stream]
        self.work -= self.pacer.chunk_work(chunk)
        stream.add_draft(chunk, guesses)
        self.work += self.pacer.chunk_work(chunk)
        self.tokens += chunk.drafted

    def drop_drafts(self) -> None:
        for chunk in self.chunks.values():
            if chunk.drafted:
                self.tokens -= chunk.drafted
                self.work -= self.pacer.chunk_work(chunk)
                del chunk.tokens[-chunk.drafted :]
                del chunk.draws[-chunk.drafted :]
                chunk.drafted = 0
                self.work += self.pacer.chunk_work(chunk)

    def drop_stream(self, sequence: Sequence) -> None:
        if chunk := self.chunks.pop(sequence, None):
            self.tokens -= 1
            self.work -= self.pacer.chunk_work(chunk)

    def _add(self, sequence: Sequence, count: int) -> float:
        chunk = sequence.next_chunk(count)
        chunk.window_pages = sequence.table.window_pages
        chunk.states = sequence.table.states
        chunk.adapter = sequence.request.adapter
        work = self.pacer.chunk_work(chunk)
        self.chunks[sequence] = chunk
        self.tokens += count
        self.work += work
        return work
