"""The threads that compile. Each grammar gets a short trial first, so that slow ones wait only for each other."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.engine.grammars.compiled import CompiledGrammar, GrammarKey
from headrace.engine.grammars.first_bytes import FirstBytes
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.grammars.parser import TokenizerSpec, compile_parser, load_tokenizer
from headrace.engine.grammars.source import cannot_constrain
from headrace.engine.grammars.trial import STACK_BYTES, Trial, TrialRunner, Verdict
from headrace.errors import GenerationError, HeadraceError, InvalidRequestError
from headrace.limits import MAX_GRAMMAR_SECONDS

if TYPE_CHECKING:
    from llguidance import LLTokenizer

logger = logging.getLogger(__name__)

QUICK_SECONDS = 0.1  # of CPU time; an ordinary schema takes a few milliseconds


@dataclass(slots=True, eq=False)
class Job:
    key: GrammarKey
    requests: dict[int, None] = field(default_factory=dict)  # that wait for it, in order
    cancelled: threading.Event = field(default_factory=threading.Event)


Outcome = CompiledGrammar | HeadraceError


class FairQueue:
    """Tenants take turns, and each one's shortest constraint goes first."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, dict[Job, int]] = {}  # each job's length; the next tenant is the first
        self._changed = threading.Condition()

    def put(self, job: Job) -> None:
        with self._changed:
            self._by_tenant.setdefault(job.key.scope.tenant, {})[job] = len(job.key.source.text)
            self._changed.notify()

    def discard(self, job: Job) -> None:
        tenant = job.key.scope.tenant
        with self._changed:
            if self._by_tenant.get(tenant, {}).pop(job, None) is not None and not self._by_tenant[tenant]:
                del self._by_tenant[tenant]

    def take(self) -> Job:
        with self._changed:
            self._changed.wait_for(lambda: self._by_tenant)
            tenant = next(iter(self._by_tenant))
            jobs = self._by_tenant.pop(tenant)
            job = min(jobs, key=jobs.__getitem__)
            del jobs[job]
            if jobs:
                self._by_tenant[tenant] = jobs
            return job


class Lanes:
    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self.finished: queue.SimpleQueue[tuple[Job, Outcome]] = queue.SimpleQueue()
        self._spec = tokenizer
        self._vocabulary: tuple[LLTokenizer, FirstBytes] | None = None
        self._quick = FairQueue()
        self._slow = FairQueue()
        _start_thread(lambda: self._work(self._quick, QUICK_SECONDS, overflow=self._slow))
        _start_thread(lambda: self._work(self._slow, MAX_GRAMMAR_SECONDS, overflow=None))

    def submit(self, key: GrammarKey) -> Job:
        job = Job(key)
        self._quick.put(job)
        return job

    def cancel(self, job: Job) -> None:
        job.cancelled.set()
        self._quick.discard(job)
        self._slow.discard(job)

    def _work(self, jobs: FairQueue, cpu_seconds: float, overflow: FairQueue | None) -> None:
        runner = TrialRunner(self._spec)
        while True:
            self._do(jobs.take(), runner, cpu_seconds, overflow)

    def _do(self, job: Job, runner: TrialRunner, cpu_seconds: float, overflow: FairQueue | None) -> None:
        try:
            runner.start()
            self._load_vocabulary()
            verdict = runner.run(Trial(job.key.source, cpu_seconds), job.cancelled)
            if job.cancelled.is_set():
                return
            if verdict.out_of_time and overflow is not None:
                overflow.put(job)
            else:
                self.finished.put((job, self._compile(job.key, verdict)))
        except Exception:  # the thread serves every other grammar too
            logger.exception("A grammar could not be compiled")
            self.finished.put((job, GenerationError("the grammar compiler failed: the server's log has the details")))

    def _load_vocabulary(self) -> tuple["LLTokenizer", FirstBytes]:
        """The quick lane is always the first to ask."""
        if self._vocabulary is None:
            tokenizer = load_tokenizer(self._spec)
            self._vocabulary = tokenizer, FirstBytes(tokenizer)
        return self._vocabulary

    def _compile(self, key: GrammarKey, verdict: Verdict) -> Outcome:
        source = key.source
        if verdict.grammar is None:
            return InvalidRequestError(cannot_constrain(source.kind, verdict.problem), source.field)
        tokenizer, first_bytes = self._load_vocabulary()
        start = Matcher(source, compile_parser(tokenizer, verdict.grammar), tokenizer, first_bytes, verdict.unenforced)
        start.forced_tokens()  # once here, and not for each choice on the engine's loop
        if start.error:
            return InvalidRequestError(start.error, source.field)
        return CompiledGrammar(key, start, verdict.memory_bytes + len(source.text))


def _start_thread(work: Callable[[], None]) -> None:
    """With stack to spare for whatever has passed a trial."""
    usual = threading.stack_size(4 * STACK_BYTES)
    try:
        threading.Thread(target=work, name="grammars", daemon=True).start()
    finally:
        threading.stack_size(usual)
