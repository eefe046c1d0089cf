"""How much prompt work a step may take on, from the measured speed of earlier steps.

Work is counted in tokens at position 0: attention and logits make others cost more.
"""

import math
from bisect import bisect_left

from headrace.backends.interface import BackendInfo, Chunk

STREAMING_SECONDS = 0.03  # the least that prompts get in a step that streams are waiting on
STREAMING_SHARE = 1.25  # or this many times the streams' own work, which keeps the longest gap near twice the usual
IDLE_SECONDS = 0.2  # with no stream running; bounds how long an abort or a short request waits for the next step
SHARED_SECONDS = 0.04  # the whole of a step while several tenants are about, so that none waits long for another
SMOOTHING = 0.2


class Pacer:
    def __init__(self, info: BackendInfo, longest_seconds: float = math.inf) -> None:
        self._longest_seconds = longest_seconds
        self._attention_cost = info.attention_cost
        self._draw_cost = info.draw_cost
        self._min_work = info.min_step_work
        self._padded_sizes = info.padded_sizes
        self._work_per_second = 0.0

    def chunk_work(self, chunk: Chunk) -> float:
        count = len(chunk.tokens)
        return self.prompt_work(count, chunk.start + count // 2, len(chunk.draws))

    def prompt_work(self, tokens: int, position: int, draws: int) -> float:
        """Of tokens whose mean position is `position`."""
        return tokens * self.token_work(position) + draws * self._draw_cost

    def token_work(self, position: int) -> float:
        return 1 + position * self._attention_cost

    def padded(self, tokens: int) -> int:
        """The most tokens that a step can hold at the cost of `tokens`."""
        index = bisect_left(self._padded_sizes, tokens)
        return self._padded_sizes[index] if index < len(self._padded_sizes) else tokens

    def prompt_budget(self, streaming_work: float) -> float:
        seconds = min(STREAMING_SECONDS if streaming_work else IDLE_SECONDS, self._longest_seconds)
        return max(seconds * self._work_per_second, STREAMING_SHARE * streaming_work, self._min_work)

    def shared_budget(self) -> float:
        """For streams and prompts together."""
        seconds = min(SHARED_SECONDS, self._longest_seconds)
        return max(seconds * self._work_per_second, self._min_work)

    def record(self, work: float, seconds: float) -> None:
        if work >= self._min_work / 2 and seconds > 0:  # a smaller step says nothing about speed
            weight = SMOOTHING if self._work_per_second else 1.0
            self._work_per_second += weight * (work / seconds - self._work_per_second)
