"""Guesses with a small model that has the same vocabulary."""

import math
from bisect import bisect
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from headrace.engine.drafts.drafter import Guess
from headrace.engine.engine import Engine
from headrace.engine.generation import Generation
from headrace.engine.messages import Abort, Add
from headrace.sampling import SamplingParams

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95, 0.99)  # its own probabilities, which part its guesses about evenly


class _Run(NamedTuple):
    """A request to the small model's engine."""

    number: int
    tokens: list[int]  # its prompt, and what it has written


class DraftModel:
    """It has an engine of its own, where a stream's request runs on for as long as the two write the same.

    When they part, the next request finds what they share in that engine's prefix cache. So the small model computes
    nothing while no guess is wanted, as under load, and catches up afterwards.
    """

    chances: tuple[float, ...] = (0.22, 0.38, 0.55, 0.72, 0.88, 0.95, 0.98, 0.99)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._numbers = count()
        self._runs: WeakKeyDictionary[Generation, _Run] = WeakKeyDictionary()

    def guess(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Guess]:
        """Takes one step, so a long prompt holds nobody up: what was computed of it stays cached for the next call."""
        texts = {stream: stream.tokens + draft for stream, draft in drafts.items()}
        self._keep_only({stream: run for stream, run in self._runs.items() if run.tokens == texts.get(stream)})
        for stream, text in texts.items():
            if stream not in self._runs and len(text) < self._engine.max_model_len:
                self._start(stream, text)
        if self._engine.idle:
            return {}

        updates = {update.request: update for update in self._engine.step()}
        guesses = {}
        for stream, run in self._runs.items():
            update = updates.get(run.number)
            if update and update.logprobs:
                run.tokens.extend(update.tokens)
                probability = math.exp(update.logprobs[0].logprob)
                guesses[stream] = Guess(update.tokens[0], bisect(_STRENGTHS, probability))
        return guesses

    def _keep_only(self, runs: dict[Generation, _Run]) -> None:
        kept = {run.number for run in runs.values()}
        for number in self._engine.scheduler.sequences.keys() - kept:
            self._engine.abort(Abort(number))
        self._runs = WeakKeyDictionary(runs)

    def _start(self, stream: Generation, text: list[int]) -> None:
        run = self._runs[stream] = _Run(next(self._numbers), list(text))
        landmarks = [len(text)]  # a recurrent model can go back only to such a place
        self._engine.add(Add(run.number, text, _params(stream), [], stream.table.scope, landmarks=landmarks))


def _params(stream: Generation) -> SamplingParams:
    """With the stream's own seed, the two models draw the same random numbers, and so agree more often."""
    own = stream.request.spec.params
    return SamplingParams(
        max_tokens=own.max_tokens,
        logprobs=0,
        seed=stream.request.seed,
        temperature=own.temperature,
        top_k=own.top_k,
        top_p=own.top_p,
        min_p=own.min_p,
    )
