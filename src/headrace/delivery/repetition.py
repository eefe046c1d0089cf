"""Noticing that an answer has begun to go round in circles."""

from collections import defaultdict

from headrace.sampling import RepetitionDetectionParams


class RepetitionDetector:
    """A token costs one step for each of its own earlier uses within `max_pattern_size`."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._params = params
        self._length = 0
        self._positions: defaultdict[int, list[int]] = defaultdict(list)  # of each token so far
        self._runs: dict[int, int] = {}  # by distance: how many of the latest tokens equal the one that far back

    def push(self, token: int) -> bool:
        """Whether the tokens now end with some pattern `min_count` times in a row."""
        params = self._params
        runs = {}
        for earlier in reversed(self._positions[token]):
            size = self._length - earlier
            if size > params.max_pattern_size:
                break
            if size >= params.min_pattern_size:
                runs[size] = self._runs.get(size, 0) + 1
        self._runs = runs
        self._positions[token].append(self._length)
        self._length += 1
        return any(run >= size * (params.min_count - 1) for size, run in runs.items())
