"""Holds constrained requests until their grammars are ready. It runs on the engine's loop, and never waits."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from headrace.engine.grammars.compiled import CompiledGrammar, GrammarCache, GrammarKey, LargeGrammars
from headrace.engine.grammars.matcher import Allowance, Matcher
from headrace.engine.messages import Add, Refused, Update, UseTokenizer
from headrace.errors import InvalidRequestError, OverloadedError

if TYPE_CHECKING:
    from headrace.engine.grammars.lanes import Job, Outcome


class GrammarCompiler:
    def __init__(self) -> None:
        self.pending: dict[int, Add] = {}  # by request
        self._cache = GrammarCache()
        self._large = LargeGrammars()
        self._jobs: dict[GrammarKey, Job] = {}
        self._cached: dict[int, CompiledGrammar] = {}  # for the pending requests that need no job

    def start(self, message: UseTokenizer) -> None:
        from headrace.engine.grammars.lanes import Lanes  # a server that sees no constraint never needs it

        self._lanes = Lanes(message.tokenizer)

    def add(self, spec: Add) -> None:
        self.pending[spec.request] = spec
        key = _key(spec)
        if grammar := self._cache.get(key):
            self._cached[spec.request] = grammar
            return
        if key not in self._jobs:
            self._jobs[key] = self._lanes.submit(key)
        self._jobs[key].requests[spec.request] = None

    def abort(self, request: int) -> None:
        """A grammar that nobody waits for any longer is not finished."""
        spec = self.pending.pop(request, None)
        was_cached = self._cached.pop(request, None) is not None
        if spec is None or was_cached:
            return
        job = self._jobs[_key(spec)]
        del job.requests[request]
        if not job.requests:
            del self._jobs[job.key]
            self._lanes.cancel(job)

    def hand_over(self, run: Callable[[Add, Matcher], None]) -> list[Update | Refused]:
        """Pass on the requests that are ready, each with a matcher to make copies of. Returns those that failed."""
        failures: list[Update | Refused] = []
        for request, outcome in self._take_ready().items():
            spec = self.pending.pop(request)
            if isinstance(outcome, CompiledGrammar):
                allowance = Allowance(on_use=partial(self._cache.record_use, outcome))
                run(spec, outcome.start.for_request(allowance))
            elif isinstance(outcome, OverloadedError):
                failures.append(Refused(request, "grammar_memory", str(outcome), outcome.retry_after))
            else:
                field = outcome.param if isinstance(outcome, InvalidRequestError) else None
                failures.append(Update(request, 0, [], "error", error=str(outcome), param=field))
        return failures

    def _take_ready(self) -> dict[int, "Outcome"]:
        ready: dict[int, Outcome] = dict(self._cached)
        self._cached.clear()
        while not self._lanes.finished.empty():
            job, outcome = self._lanes.finished.get()
            if job.cancelled.is_set():
                continue
            del self._jobs[job.key]
            if isinstance(outcome, CompiledGrammar):
                if self._large.admit(outcome):
                    self._cache.keep(outcome)
                else:
                    outcome = OverloadedError("the large constraints of running requests leave no room for this one")
            ready |= dict.fromkeys(job.requests, outcome)
        return ready


def _key(spec: Add) -> GrammarKey:
    assert spec.grammar is not None
    return GrammarKey(spec.scope._replace(adapter=""), spec.grammar)
