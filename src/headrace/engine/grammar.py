"""Grammars that constrain output. llguidance is imported with the first one, and compiles beside the steps."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from headrace.engine.matcher import Matcher
from headrace.engine.messages import Add, Update, UseTokenizer

if TYPE_CHECKING:
    from concurrent.futures import Future

    from llguidance import LLTokenizer

_THREADS = 2  # so that one slow grammar does not hold up all others
_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Holds constrained requests until their grammars are ready."""

    def __init__(self) -> None:
        self.pending: dict[int, tuple[Add, Future[Matcher]]] = {}

    def start(self, message: UseTokenizer) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._pool = ThreadPoolExecutor(_THREADS)
        self._tokenizer = self._pool.submit(_load_tokenizer, message)
        self._compile = lru_cache(_CACHED_GRAMMARS)(self._compile_afresh)

    def add(self, spec: Add) -> None:
        self.pending[spec.request] = spec, self._pool.submit(self._compile, spec.grammar)

    def abort(self, request: int) -> None:
        if request in self.pending:
            self.pending.pop(request)[1].cancel()

    def hand_over(self, run: Callable[[Add, Matcher], None]) -> list[Update]:
        """Pass on the requests that are ready, each with a matcher to make copies of. Returns those that failed."""
        failed = []
        for request, (spec, work) in list(self.pending.items()):
            if work.done():
                del self.pending[request]
                if error := work.exception() or work.result().parser.get_error():
                    cause = f"the grammar does not compile: {error}"
                    failed.append(Update(request, 0, [], "error", error=cause, param="structured_outputs"))
                else:
                    run(spec, work.result())
        return failed

    def _compile_afresh(self, grammar: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the slowest, and copies keep what it has worked out
        return Matcher(matcher, self._tokenizer.result(), is_json='"json_schema"' in grammar or "%json" in grammar)


def _load_tokenizer(message: UseTokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(message.json, n_vocab=message.size, eos_token=message.eos_ids)
