"""Looks at a few prompts a second for prefixes that go to waste."""

from collections import deque

from headrace.engine.messages import Add
from headrace.findings.prefixes import PrefixSample, PrefixSurvey

_SHORTEST_RUN_TOKENS = 64
_KEPT = 64  # samples; as many can be taken at once after a pause
_PER_SECOND = 4


class PrefixSampler:
    def __init__(self) -> None:
        self.taken = 0
        self.latest: deque[PrefixSample] = deque(maxlen=_KEPT)
        self._survey = PrefixSurvey(_SHORTEST_RUN_TOKENS)
        self._paid_until = float("-inf")

    def offer(self, request: Add, cached_tokens: int, now: float) -> None:
        # A salt keeps a tenant's prompts from being compared with others'. A scored prompt is never reused.
        if request.scope.salt or request.params.prompt_logprobs is not None or self._paid_until > now:
            return
        self._paid_until = max(self._paid_until, now - _KEPT / _PER_SECOND) + 1 / _PER_SECOND
        symbols = "".join(map(chr, request.prompt[: self._survey.horizon]))
        self.latest.append(self._survey.sample(symbols, len(request.prompt), cached_tokens))
        self.taken += 1
