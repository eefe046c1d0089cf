"""The routes that every replica answers, and how their pages become one."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from headrace.cluster.wire import Reply
from headrace.metrics.prefix_samples import Diagnostics, by_model
from headrace.metrics.prometheus import render
from headrace.server.paths import DIAGNOSTICS, METRICS, OVERVIEW

Merge = Callable[[Sequence[Reply]], bytes]

_COUNTS = re.compile(r"/load|/v2/models/(.+/)?stats")


def merge_for(path: str) -> Merge | None:
    if path == METRICS:
        return _metrics
    if path == DIAGNOSTICS:
        return _diagnostics
    if path == OVERVIEW:
        return _joined
    if _COUNTS.fullmatch(path):
        return _counts
    return None


def _metrics(replies: Sequence[Reply]) -> bytes:
    """Each replica's samples, under its own `engine` label."""
    families = []
    for reply in replies:
        label = {"engine": str(reply.rank)}
        for family in text_string_to_metric_families(reply.body.decode()):
            family.samples = [sample._replace(labels=sample.labels | label) for sample in family.samples]
            families.append(family)
    return render(families)


def _diagnostics(replies: Sequence[Reply]) -> bytes:
    pages = [msgspec.json.decode(reply.body, type=dict[str, Diagnostics]) for reply in replies]
    return msgspec.json.encode(by_model(engine for page in pages for engine in page.items()))


def _joined(replies: Sequence[Reply]) -> bytes:
    return msgspec.json.encode([item for reply in replies for item in msgspec.json.decode(reply.body)])


def _counts(replies: Sequence[Reply]) -> bytes:
    return msgspec.json.encode(_add_up([msgspec.json.decode(reply.body) for reply in replies]))


def _add_up(values: Sequence[Any], name: str = "") -> Any:
    """JSON values of one shape, whose numbers are counts and durations, but for the time of the last inference."""
    match values[0]:
        case dict():
            return {key: _add_up([value[key] for value in values], key) for key in values[0]}
        case list():
            return [_add_up(items) for items in zip(*values, strict=True)]
        case int():
            return max(values) if name == "last_inference" else sum(values)
        case text:
            return text
