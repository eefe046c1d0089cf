"""What prompts have in common with earlier ones: at their start, where a cache can use it, and further in."""

from bisect import bisect_left
from collections import deque

import msgspec

_REMEMBERED_PROMPTS = 16
_HORIZON_RUNS = 128  # a prompt is read for this many shortest runs, which bounds both time and memory


class PrefixSample(msgspec.Struct):
    """One prompt against those before it. Counts and positions only, in tokens or in characters."""

    length: int
    shared: int  # its longest start that an earlier prompt had too
    reused: int | None  # what the server took from its cache, if that is known
    run_start: int  # the longest stretch after `shared` that two earlier prompts had too; empty if there is none
    run_end: int

    @property
    def unreused(self) -> int:
        """What a cache could have supplied, and did not."""
        return 0 if self.reused is None else max(0, self.shared - self.reused)

    @property
    def stranded(self) -> int:
        """What a cache could supply if the difference before it came after it."""
        return max(0, self.run_end - max(self.run_start, self.reused or 0))


class PrefixSurvey:
    """Compares strings, because their search is fast. A caller with token ids gives each as one character."""

    def __init__(self, shortest_run: int) -> None:
        self.horizon = _HORIZON_RUNS * shortest_run
        self._shortest_run = shortest_run
        self._earlier: deque[str] = deque(maxlen=_REMEMBERED_PROMPTS)

    def sample(self, prompt: str, length: int, reused: int | None) -> PrefixSample:
        """`prompt` may have been cut at the horizon; `length` is that of the whole."""
        prompt = prompt[: self.horizon]
        shared = max((_common_start(prompt, other) for other in self._earlier), default=0)
        runs = sorted((self._longest_run(prompt, other, shared) for other in self._earlier), key=len)
        run = runs[-2] if len(runs) > 1 else range(0)  # one match may be a prompt sent again; two are a template
        self._earlier.append(prompt)
        return PrefixSample(length, shared, reused, run.start, run.stop)

    def _longest_run(self, prompt: str, other: str, start: int) -> range:
        # Looks for blocks of the prompt in the other, ever further apart: about twenty searches, whatever the
        # prompts hold, and a run can slip between them only if it is short beside what comes before it.
        block = self._shortest_run // 2
        best = range(0)
        position = start
        while position + block <= len(prompt):
            found = other.find(prompt[position : position + block])
            if found >= 0:
                before = _common_start(prompt[start:position][::-1], other[:found][::-1])
                after = _common_start(prompt[position:], other[found:])
                best = max(best, range(position - before, position + after), key=len)
            position = max(best.stop, position + max(block, (position - start) // 4))
        return best if len(best) >= self._shortest_run else range(0)


def _common_start(one: str, other: str) -> int:
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))
