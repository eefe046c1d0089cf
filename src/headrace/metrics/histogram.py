"""A histogram that takes many equal observations at once, which Prometheus's own cannot."""

from bisect import bisect_left
from collections.abc import Sequence

SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)


def one_two_five(limit: int) -> list[int]:
    """1, 2, 5, 10, 20 and so on, up to `limit`."""
    bounds = [digit * 10**power for power in range(len(str(limit))) for digit in (1, 2, 5)]
    return [bound for bound in bounds if bound <= limit]


class Histogram:
    def __init__(self, description: str = "", bounds: Sequence[float] = SECONDS) -> None:
        self.description = description
        self.bounds = bounds  # upper and inclusive
        self.counts = [0] * (len(bounds) + 1)  # the last is for what lies above them all
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times
