"""The routes that every replica answers, and how their pages become one."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from headrace.cluster.wire import Reply


class _Metrics(Collector):
    """Each replica's samples, under its own `engine` label."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self._replies = replies

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for reply in self._replies:
            label = {"engine": str(reply.rank)}
            for family in text_string_to_metric_families(reply.body.decode()):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [sample._replace(labels=sample.labels | label) for sample in family.samples]
        return list(families.values())


def _diagnostics(replies: Sequence[Reply]) -> bytes:
    """Readers take the newest samples from the end, so the replicas' lists are interleaved from theirs."""
    pages = [msgspec.json.decode(reply.body) for reply in replies]
    newest_first = [each for row in zip_longest(*(page["prefixes"][::-1] for page in pages)) for each in row if each]
    sampled = sum(page["prefixes_sampled"] for page in pages)
    return msgspec.json.encode({"prefixes_sampled": sampled, "prefixes": newest_first[::-1]})


MERGES: dict[str, Callable[[Sequence[Reply]], bytes]] = {
    "/metrics": lambda replies: generate_latest(_Metrics(replies)),
    "/diagnostics": _diagnostics,
}
