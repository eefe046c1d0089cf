"""Engines that take turns in one process, step by step, so that a machine's drift meets them all alike."""

import time
from collections import deque

from headrace.engine.startup import start_engine


class Runner:
    """An engine that works through some requests, a fixed number at a time."""

    def __init__(self, start, clients):
        self.engine, _ = start_engine(start, lambda done, total: None)
        self._clients = clients

    def begin(self, requests):
        self.seconds = 0.0
        self.answers = {request.request: [] for request in requests}
        self._waiting = deque(requests)
        self._running = 0

    @property
    def is_done(self):
        return not (self._waiting or self._running)

    def step(self):
        began = time.perf_counter()
        while self._waiting and self._running < self._clients:
            self.engine.add(self._waiting.popleft())
            self._running += 1
        updates = self.engine.step()
        self.seconds += time.perf_counter() - began
        for update in updates:
            self.answers[update.request] += update.tokens
            self._running -= update.finish_reason is not None


def in_turns(runners):
    """Until each has done what it began."""
    while busy := [runner for runner in runners if not runner.is_done]:
        min(busy, key=lambda runner: runner.seconds).step()
