"""A line on stdout for each request. The only text of the client's in it is the request's id."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from datetime import datetime, timezone

from headrace.metrics.visit import Visit
from headrace.server.reporting import LogFormat

Fields = dict[str, str | float | None]

_PLAIN = re.compile(r"[\w./:@{}+-]+", re.ASCII)


class AccessLog:
    def __init__(self, form: LogFormat, unlogged_routes: Sequence[str]) -> None:
        self._format = json.dumps if form == "json" else _as_text
        self._unlogged_routes = frozenset(unlogged_routes)
        self._logger = logging.Logger("access")  # outside the tree of loggers, whose lines go to stderr
        self._logger.addHandler(logging.StreamHandler(sys.stdout))

    def write(self, visit: Visit) -> None:
        if visit.route not in self._unlogged_routes:
            self._logger.info(self._format(_fields(visit)))


def _fields(visit: Visit) -> Fields:
    receipt = visit.receipt
    first_token = receipt.first_token_seconds
    return {
        "time": datetime.fromtimestamp(visit.began, timezone.utc).isoformat(timespec="milliseconds"),
        "request_id": receipt.id,
        "client": visit.client or None,
        "tenant": visit.tenant,
        "method": visit.method,
        "route": visit.route,
        "status": visit.status,
        "seconds": round(visit.seconds, 4),
        "model": receipt.model or None,
        "first_token_seconds": None if first_token is None else round(first_token, 4),
        "prompt_tokens": visit.bill.input_tokens,
        "cached_tokens": visit.bill.cached_tokens,
        "generation_tokens": visit.bill.output_tokens,
        "refusal": visit.bill.refusal,
    }


def _as_text(fields: Fields) -> str:
    """In logfmt. A value that could pass for more than one is quoted."""
    pairs = []
    for name, value in fields.items():
        if isinstance(value, str) and not _PLAIN.fullmatch(value):
            value = json.dumps(value)
        if value is not None:
            pairs.append(f"{name}={value}")
    return " ".join(pairs)
