"""Counts the requests that this process has answered. No label holds a client's text, so there are few series."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from headrace.metrics.histogram import Histogram

if TYPE_CHECKING:
    from headrace.metrics.visit import Visit


class Traffic:
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, str, int]] = Counter()  # by route, model, method and status
        self.durations: defaultdict[tuple[str, str], Histogram] = defaultdict(Histogram)  # by route and model
        self.first_tokens: defaultdict[str, Histogram] = defaultdict(Histogram)  # by tenant

    def count(self, visit: "Visit") -> None:
        receipt = visit.receipt
        self.requests[visit.route, receipt.model, visit.method, visit.status] += 1
        self.durations[visit.route, receipt.model].observe(visit.seconds)
        if receipt.first_token_seconds is not None:
            self.first_tokens[visit.tenant].observe(receipt.first_token_seconds)


TRAFFIC = Traffic()
