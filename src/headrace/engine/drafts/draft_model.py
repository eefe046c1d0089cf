"""Guesses with a small model that has the same vocabulary."""

import math
from collections.abc import Sequence

from headrace.engine.drafts.drafter import Guess
from headrace.engine.engine import Engine
from headrace.engine.generation import Generation
from headrace.engine.messages import Abort, Add
from headrace.sampling import SamplingParams


class DraftModel:
    """Each guess is a request to an engine of its own, whose prefix cache makes that cost one token.

    So the small model computes nothing while no draft is wanted, as under load, and catches up afterwards.
    """

    chances: tuple[float, ...] = (0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95)  # by its own probability, in eighths

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def guess(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Guess]:
        """Takes one step, so a long prompt holds nobody up: what was computed of it stays cached for the next call."""
        streams = [stream for stream, draft in drafts.items() if self._can_take(stream.tokens, draft)]
        if not streams:
            return {}
        for number, stream in enumerate(streams):
            self._engine.add(Add(number, stream.tokens + drafts[stream], _params(stream), [], stream.table.scope))
        updates = self._engine.step()
        for number in range(len(streams)):
            self._engine.abort(Abort(number))

        guesses = {}
        for update in updates:
            if update.tokens and update.logprobs:
                probability = math.exp(update.logprobs[0].logprob)
                strength = min(int(probability * len(self.chances)), len(self.chances) - 1)
                guesses[streams[update.request]] = Guess(update.tokens[0], strength)
        return guesses

    def _can_take(self, tokens: Sequence[int], draft: Sequence[int]) -> bool:
        return len(tokens) + len(draft) < self._engine.max_model_len


def _params(stream: Generation) -> SamplingParams:
    """With the stream's own seed, the two models draw the same random numbers, and so agree more often."""
    own = stream.request.spec.params
    return SamplingParams(
        max_tokens=1,
        logprobs=0,
        seed=stream.request.seed,
        temperature=own.temperature,
        top_k=own.top_k,
        top_p=own.top_p,
        min_p=own.min_p,
    )
