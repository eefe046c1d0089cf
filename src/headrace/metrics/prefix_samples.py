"""Looks at a few prompts a second for prefixes that go to waste."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import zip_longest

import msgspec

from headrace.engine.messages import Add
from headrace.findings.prefixes import PrefixSample, PrefixSurvey

_SHORTEST_RUN_TOKENS = 64
_KEPT = 64  # samples; as many can be taken at once after a pause
_SECONDS_EACH = 0.25


class Diagnostics(msgspec.Struct):
    """Of one model. `/diagnostics` has one for each, by name."""

    prefixes_sampled: int
    prefixes: list[PrefixSample]  # the newest last


class PrefixSampler:
    """Of one tenant's prompts: a sample tells how much a prompt has in common with earlier ones."""

    def __init__(self) -> None:
        self.taken = 0
        self.latest: deque[PrefixSample] = deque(maxlen=_KEPT)
        self._survey = PrefixSurvey(_SHORTEST_RUN_TOKENS)
        self._next_at = float("-inf")

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(self.taken, list(self.latest))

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


def by_model(engines: Iterable[tuple[str, Diagnostics]]) -> dict[str, Diagnostics]:
    """Each engine comes with its model's name. Replicas and versions share one."""
    grouped = defaultdict(list)
    for name, diagnostics in engines:
        grouped[name].append(diagnostics)
    return {name: _joined(group) for name, group in grouped.items()}


def _joined(engines: list[Diagnostics]) -> Diagnostics:
    """Readers take the newest samples from the end, so the lists are interleaved from their ends."""
    rows = zip_longest(*(reversed(engine.prefixes) for engine in engines))
    newest_first = [sample for row in rows for sample in row if sample is not None]
    return Diagnostics(sum(engine.prefixes_sampled for engine in engines), newest_first[::-1])
