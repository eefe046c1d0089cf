"""Chooses the tokens of each step.

There are no phases: a sequence has tokens and a count of those computed. Streams, which lack one token, go first.
What is left of the step goes to the sequences with the least uncached work: prompts, and streams whose grammar
has just forced some tokens. With `in_order` it goes to the oldest, so that no prompt is held up by a later one.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from headrace.backends.interface import Chunk, PageCopy
from headrace.engine.pacer import Pacer
from headrace.engine.prefix_cache import Match, PageTable, PrefixCache
from headrace.engine.sequence import Sequence

LOOKAHEAD = 128  # waiting sequences that a step considers; bounds its cost under a long queue
WORK_CLASS = 64  # sequences whose uncached tokens differ by less than about this keep their order of arrival
MAX_OVERTAKES = 3  # steps for which the oldest sequence can be passed over, so that nothing starves

_order = attrgetter("order")


@dataclass(slots=True)
class Batch:
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    tokens: int = 0
    work: float = 0.0


class Scheduler:
    def __init__(self, cache: PrefixCache, pacer: Pacer, max_sequences: int, max_tokens: int, in_order: bool) -> None:
        self.waiting: list[Sequence] = []  # sorted by `order`; these hold no pages
        self.running: dict[PageTable, Sequence] = {}
        self.preemptions = 0
        self.max_sequences = min(max_sequences, max_tokens)
        self._cache = cache
        self._pacer = pacer
        self._max_tokens = max_tokens
        self._in_order = in_order
        self._overtakes = 0

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_order)

    def remove(self, sequence: Sequence) -> None:
        if self.running.pop(sequence.table, None):
            self._cache.release(sequence.table)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> Batch:
        """Plan a step, admitting and preempting as needed. The batch is empty only if no sequence is left."""
        batch = Batch()
        self._add_streams(batch)
        self._add_prompts(batch)
        return batch

    def look_up(self, sequence: Sequence) -> Match:
        sequence.match = self._cache.match(sequence.tokens, sequence.reusable, sequence.table.scope, sequence.match)
        return sequence.match

    def _add_streams(self, batch: Batch) -> None:
        for sequence in sorted(self.running.values(), key=_order):
            if self._make_room(sequence) and sequence.uncomputed == 1:
                self._add_chunk(batch, sequence, 1)

    def _make_room(self, sequence: Sequence) -> bool:
        """Find pages for the sequence's newest tokens by preempting later sequences, or else this one."""
        cache, length = self._cache, len(sequence.tokens)
        while sequence.table in self.running:
            if cache.pages_to_extend(sequence.table, length) <= cache.available:
                cache.extend(sequence.table, length)
                return True
            victim = max(self.running.values(), key=_order)
            self.remove(victim)
            self.add(victim)
            self.preemptions += 1
        return False

    def _add_prompts(self, batch: Batch) -> None:
        queue = self._rank_prompts(batch)
        if not queue:
            return
        oldest = min(queue + self.waiting, key=lambda sequence: sequence.order[1])
        if self._overtakes >= MAX_OVERTAKES:
            queue.insert(0, oldest)

        work_limit = batch.work + self._pacer.prompt_budget(batch.work)
        streams, admitting = len(batch.chunks), True
        for candidate in queue:
            if batch.work >= work_limit or batch.tokens >= self._max_tokens:
                break
            sequence = candidate
            if sequence.table not in self.running:
                if not admitting:
                    continue
                if writer := self.look_up(sequence).awaits:
                    sequence = self.running[writer]  # lend this turn to the one that computes our prefix
                elif not self._admit(batch, sequence):
                    admitting = False  # or smaller ones would take every page that comes free
                    continue
            if candidate is oldest:
                self._overtakes = -1
            if sequence not in batch.chunks:
                affordable = 1 + int((work_limit - batch.work) / self._pacer.token_work(sequence.table.computed))
                self._add_chunk(batch, sequence, min(sequence.uncomputed, affordable, self._max_tokens - batch.tokens))
        self._overtakes = max(0, self._overtakes + (len(batch.chunks) > streams))

    def _rank_prompts(self, batch: Batch) -> list[Sequence]:
        prompts = [sequence for sequence in self.running.values() if sequence not in batch.chunks]
        if len(self.running) < self.max_sequences:
            prompts += self.waiting[:LOOKAHEAD]
        if self._in_order:
            return sorted(prompts, key=_order)
        return sorted(prompts, key=lambda s: (s.order[0], self._work_class(s), s.order[1]))

    def _work_class(self, sequence: Sequence) -> int:
        if sequence.table in self.running:
            return sequence.uncomputed // WORK_CLASS
        if len(sequence.tokens) - sequence.match.length < WORK_CLASS:  # no new look-up could rank it higher
            return 0
        return (len(sequence.tokens) - self.look_up(sequence).length) // WORK_CLASS

    def _admit(self, batch: Batch, sequence: Sequence) -> bool:
        cache, match = self._cache, sequence.match
        # Leave each running sequence a page to grow into, or the newcomer would be preempted at once.
        needed = cache.pages_to_attach(match, len(sequence.tokens)) + len(self.running)
        if len(self.running) >= self.max_sequences or needed > cache.available:
            return False
        self.waiting.remove(sequence)
        self.running[sequence.table] = sequence
        if copy := cache.attach(sequence.table, sequence.tokens, match):
            batch.copies.append(copy)
        sequence.request.start(match.length)
        return True

    def _add_chunk(self, batch: Batch, sequence: Sequence, count: int) -> None:
        chunk = batch.chunks[sequence] = sequence.next_chunk(count)
        batch.tokens += count
        batch.work += self._pacer.chunk_work(chunk)
