"""Looks at a few prompts a second for prefixes that go to waste."""

from collections import deque
from collections.abc import Iterable, Reversible
from itertools import zip_longest
from typing import TypeVar

from headrace.engine.messages import Add
from headrace.findings.prefixes import PrefixSample, PrefixSurvey

Sample = TypeVar("Sample")

_SHORTEST_RUN_TOKENS = 64
_KEPT = 64  # samples; as many can be taken at once after a pause
_SECONDS_EACH = 0.25


class PrefixSampler:
    """Of one tenant's prompts: a sample tells how much a prompt has in common with earlier ones."""

    def __init__(self) -> None:
        self.taken = 0
        self.latest: deque[PrefixSample] = deque(maxlen=_KEPT)
        self._survey = PrefixSurvey(_SHORTEST_RUN_TOKENS)
        self._next_at = float("-inf")

    def offer(self, request: Add, cached_tokens: int, now: float) -> None:
        if now < self._next_at:
            return
        if request.scope.salt:  # it asks that the prompt be compared with no other
            return
        if request.scope.adapter:  # the same text under another adapter could not have been reused
            return
        if request.params.prompt_logprobs is not None:  # a scored prompt is never reused
            return
        longest_pause = _KEPT * _SECONDS_EACH
        self._next_at = max(self._next_at, now - longest_pause) + _SECONDS_EACH
        symbols = "".join(map(chr, request.prompt[: self._survey.horizon]))
        self.latest.append(self._survey.sample(symbols, len(request.prompt), cached_tokens))
        self.taken += 1


def newest_last(lists: Iterable[Reversible[Sample]]) -> list[Sample]:
    """Readers take the newest samples from the end, so several engines' lists are interleaved from their ends."""
    rows = zip_longest(*map(reversed, lists))
    newest_first = [sample for row in rows for sample in row if sample is not None]
    return newest_first[::-1]
