"""Adds drafts to a step that is planned, for as long as each is expected to give more tokens than it costs.

The scheduler and admission know nothing of it. A token is a function of the logits, the seed and the position, so
verifying is only drawing as usual at each drafted position: no draft can change an answer.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from headrace.backends.interface import BackendInfo
from headrace.engine.batch import Batch
from headrace.engine.drafts.acceptance import Acceptance
from headrace.engine.drafts.draft import Draft
from headrace.engine.drafts.drafter import Drafter
from headrace.engine.drafts.prices import Prices, RoundTime
from headrace.engine.generation import Generation
from headrace.engine.messages import DraftCounts
from headrace.engine.prefix_cache import PrefixCache

_LONGEST_GUESSING = 2  # in steps, so that streams go on while a draft model catches up on a long prompt


class _Source:
    """A drafter, and what has been measured of it."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.round_time = RoundTime()
        self._acceptances: WeakKeyDictionary[Generation, Acceptance] = WeakKeyDictionary()

    def acceptance(self, stream: Generation) -> Acceptance:
        if stream not in self._acceptances:
            self._acceptances[stream] = Acceptance(self.drafter.chances)
        return self._acceptances[stream]


class Speculator:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        longest: int,
        info: BackendInfo,
        cache: PrefixCache,
        clock: Callable[[], float],
    ) -> None:
        self._sources = [_Source(drafter) for drafter in drafters]
        self._longest = min(longest, info.max_draft)
        self._max_streams = info.min_step_work / 2  # with more, a step has no arithmetic to spare
        self._cache = cache
        self._clock = clock
        self._prices = Prices(info.min_step_work)
        self._drafts: dict[Generation, Draft] = {}  # of the step that is running
        self._guess_seconds = 0.0
        self.counts = DraftCounts(accepted_by_position=[0] * self._longest, verified_by_position=[0] * self._longest)

    def add_drafts(self, batch: Batch) -> None:
        self._drafts = {}
        self._guess_seconds = 0.0
        if batch.prompts or len(batch.chunks) > self._max_streams:
            return
        for stream in batch.chunks:
            if isinstance(stream, Generation):
                room = min(self._longest, self._prices.longest_trial, stream.draft_room)
                self._drafts[stream] = Draft(len(stream.tokens), room)
        if self._prices.are_known:
            self._guess(len(batch.chunks), batch.max_tokens - batch.tokens)
        for stream, draft in self._drafts.items():
            # A draft takes only pages that are to be had, and so preempts nobody.
            if draft.tokens and self._cache.extend(stream.table, draft.start + len(draft.tokens)):
                batch.add_draft(stream, draft.tokens)

    def learn(self, batch: Batch, backend_seconds: float) -> None:
        """Call this once the streams have taken the step's answers."""
        if not self._drafts:
            self._prices.record_other_step()
            return
        accepted = 0
        for stream, draft in self._drafts.items():
            for source in self._sources:
                draft.teach(source.acceptance(stream), stream.tokens[draft.start :])
            if drafted := batch.chunks[stream].drafted:
                self._count(drafted, stream.accepted)
                accepted += stream.accepted
        for source in self._sources:
            source.round_time.forget_a_little()
        streams = len(batch.chunks)
        self._prices.record_step(streams, batch.tokens - streams, accepted, backend_seconds, self._guess_seconds)
        self.counts.light_steps += 1
        self.counts.light_streams += len(self._drafts)
        self.counts.light_seconds += backend_seconds
        self.counts.guess_seconds += self._guess_seconds
        self._drafts = {}

    def _guess(self, streams: int, spare_rows: int) -> None:
        """A round gives each draft that is still growing one more token."""
        row_cost = self._prices.of_row(streams)
        growing = {stream: draft for stream, draft in self._drafts.items() if not draft.is_full}
        most_seconds = _LONGEST_GUESSING * self._prices.step_seconds
        while growing and spare_rows and self._guess_seconds < most_seconds:
            for source in self._sources:
                worth = sum(draft.worth_of_asking(source.acceptance(each), row_cost) for each, draft in growing.items())
                if worth > self._prices.of_seconds(source.round_time.seconds, streams):
                    self._ask(source, growing)
            grown = [stream for stream, draft in growing.items() if _should_grow(stream, draft, row_cost)][:spare_rows]
            spare_rows -= len(grown)
            for stream in grown:
                growing[stream].take_next()
            growing = {stream: growing[stream] for stream in grown if not growing[stream].is_full}

    def _ask(self, source: _Source, drafts: dict[Generation, Draft]) -> None:
        began = self._clock()
        guesses = source.drafter.guess({stream: draft.tokens for stream, draft in drafts.items()})
        seconds = self._clock() - began
        self._guess_seconds += seconds
        source.round_time.record(seconds)
        for stream, guess in guesses.items():
            drafts[stream].offer(guess, source.acceptance(stream))

    def _count(self, drafted: int, accepted: int) -> None:
        counts = self.counts
        counts.drafts += 1
        for position in range(drafted):
            counts.verified_by_position[position] += 1
        for position in range(accepted):
            counts.accepted_by_position[position] += 1


def _should_grow(stream: Generation, draft: Draft, row_cost: float) -> bool:
    token = draft.next_token
    return token is not None and draft.worth_of_next > row_cost and stream.may_go_on_after(token)
