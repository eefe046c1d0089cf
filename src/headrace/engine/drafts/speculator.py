"""Adds drafts to a step that is planned, for as long as each is expected to give more tokens than it costs.

The scheduler and admission know nothing of it. A token is a function of the logits, the seed and the position, so
verifying is only drawing as usual at each drafted position: no draft can change an answer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from headrace.backends.interface import BackendInfo
from headrace.engine.batch import Batch
from headrace.engine.drafts.acceptance import Acceptance
from headrace.engine.drafts.drafter import Drafter, Guess
from headrace.engine.drafts.prices import Prices
from headrace.engine.generation import Generation
from headrace.engine.messages import DraftCounts
from headrace.engine.prefix_cache import PrefixCache


@dataclass(slots=True)
class _Draft:
    start: int  # the position of the first guess
    acceptance: Acceptance
    room: int
    guesses: list[Guess] = field(default_factory=list)  # the last may not have been worth a row
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all its tokens are right


class Speculator:
    def __init__(
        self, drafter: Drafter, longest: int, info: BackendInfo, cache: PrefixCache, clock: Callable[[], float]
    ) -> None:
        self._drafter = drafter
        self._longest = min(longest, info.max_draft)
        self._max_streams = info.min_step_work / 2  # with more, a step has no arithmetic to spare
        self._cache = cache
        self._clock = clock
        self._prices = Prices(info.min_step_work)
        self._acceptances: WeakKeyDictionary[Generation, Acceptance] = WeakKeyDictionary()
        self._drafts: dict[Generation, _Draft] = {}  # of the step that is running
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
                self._drafts[stream] = _Draft(len(stream.tokens), self._acceptance(stream), room)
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
            draft.acceptance.record(draft.guesses, stream.tokens[draft.start :])
            if drafted := batch.chunks[stream].drafted:
                self._count(drafted, stream.accepted)
                accepted += stream.accepted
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
        growing = {stream: draft for stream, draft in self._drafts.items() if draft.room}
        while growing and spare_rows:
            worth = sum(draft.acceptance.worth_of_guessing(draft.chance, row_cost) for draft in growing.values())
            if worth <= self._prices.of_round(streams):
                break
            guesses = self._timed_round(growing)
            growing = {}
            for stream, guess in guesses.items():
                draft = self._drafts[stream]
                draft.guesses.append(guess)
                draft.chance *= draft.acceptance.chance(guess.strength)
                if spare_rows and draft.chance > row_cost and stream.may_go_on_after(guess.token):
                    spare_rows -= 1
                    draft.tokens.append(guess.token)
                    if len(draft.tokens) < draft.room:
                        growing[stream] = draft

    def _timed_round(self, drafts: dict[Generation, _Draft]) -> dict[Generation, Guess]:
        began = self._clock()
        guesses = self._drafter.guess({stream: draft.tokens for stream, draft in drafts.items()})
        seconds = self._clock() - began
        self._guess_seconds += seconds
        self._prices.record_round(seconds, is_complete=len(guesses) == len(drafts))
        return guesses

    def _acceptance(self, stream: Generation) -> Acceptance:
        if stream not in self._acceptances:
            self._acceptances[stream] = Acceptance(self._drafter.chances)
        return self._acceptances[stream]

    def _count(self, drafted: int, accepted: int) -> None:
        counts = self.counts
        counts.drafts += 1
        for position in range(drafted):
            counts.verified_by_position[position] += 1
        for position in range(accepted):
            counts.accepted_by_position[position] += 1
