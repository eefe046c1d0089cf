"""A back end that computes nothing, for loads too large for the ledger's checks."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

from headrace.backends.interface import BackendInfo, Drawn
from headrace.config import EngineConfig
from headrace.engine.engine import Engine


class BlankBackend:
    def __init__(self, page_count, max_step_tokens):
        # Steps are bound by their tokens alone, so that the machine's speed plays no part.
        self.info = BackendInfo("blank", 1 << 20, 16, page_count, max_step_tokens, 0.0, 0.0, min_step_work=1e9)

    def step(self, copies, chunks):
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.info.max_step_tokens
        return [Drawn(0) for chunk in chunks for _ in chunk.draws]


def blank_engine(page_count=100_000, max_step_tokens=256, **settings):
    backend = BlankBackend(page_count, max_step_tokens)
    return Engine(EngineConfig(model="blank", **settings), backend), backend


@contextmanager
def counting_calls():
    """Counts the calls that Python code makes, which is a measure of work that needs no clock."""
    counter = SimpleNamespace(calls=0)

    def count(frame, event, argument):
        counter.calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        yield counter
    finally:
        sys.setprofile(None)
