"""Compiled grammars, the cache that keeps them, and the room that requests may fill with them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

from cachetools import LRUCache

from headrace.engine.grammars.source import GrammarSource
from headrace.limits import MAX_GRAMMAR_CACHE_BYTES, MAX_TENANT_GRAMMAR_BYTES
from headrace.tenants import CacheScope

if TYPE_CHECKING:
    from headrace.engine.grammars.matcher import Matcher

# All copies of a parser share one lexer, which grows as they are used, and llguidance does not say by how much.
# So its time counts as memory, at the fastest rate at which a lexer was seen to grow.
_GROWTH_PER_SECOND = 400 << 20
_MAX_GROWTH = 64 << 20  # past this a grammar is compiled again, long before its lexer's states run out
_GROWTH_STEP = 1 << 20

_LARGE_BYTES = 8 << 20  # an ordinary schema takes a fraction of this


class GrammarKey(NamedTuple):
    scope: CacheScope  # or the time to the first token would tell what another tenant has asked for
    source: GrammarSource


@dataclass(eq=False)
class CompiledGrammar:
    key: GrammarKey
    start: "Matcher"  # never advanced, only copied
    compiled_bytes: int
    grown_bytes: int = 0

    @property
    def size(self) -> int:
        return self.compiled_bytes + self.grown_bytes


class GrammarCache:
    """Bounded in bytes; the least recently used grammar goes first. Use it from one thread."""

    def __init__(self, max_bytes: int = MAX_GRAMMAR_CACHE_BYTES) -> None:
        self._grammars: LRUCache[GrammarKey, CompiledGrammar] = LRUCache(max_bytes, lambda grammar: grammar.size)

    def get(self, key: GrammarKey) -> CompiledGrammar | None:
        return self._grammars.get(key)

    def keep(self, grammar: CompiledGrammar) -> None:
        if grammar.size <= self._grammars.maxsize and grammar.grown_bytes <= _MAX_GROWTH:
            self._grammars[grammar.key] = grammar

    def record_use(self, grammar: CompiledGrammar, seconds: float, failed: bool) -> None:
        """A lexer that has failed stays so, and must not fail later requests."""
        steps_before = grammar.grown_bytes // _GROWTH_STEP
        grammar.grown_bytes += int(seconds * _GROWTH_PER_SECOND)
        has_grown = grammar.grown_bytes // _GROWTH_STEP > steps_before
        if (failed or has_grown) and self._grammars.get(grammar.key) is grammar:
            del self._grammars[grammar.key]
            if not failed:
                self.keep(grammar)


class LargeGrammars:
    """A request holds its grammar until it ends, cached or not. This bounds what one tenant's requests can hold."""

    def __init__(self, max_bytes: int = MAX_TENANT_GRAMMAR_BYTES) -> None:
        self._max_bytes = max_bytes
        self._alive: WeakSet[CompiledGrammar] = WeakSet()

    def admit(self, grammar: CompiledGrammar) -> bool:
        if grammar.compiled_bytes < _LARGE_BYTES:
            return True
        tenant = grammar.key.scope.tenant
        held = sum(other.compiled_bytes for other in self._alive if other.key.scope.tenant == tenant)
        if held + grammar.compiled_bytes > self._max_bytes:
            return False
        self._alive.add(grammar)
        return True
