"""A back end whose pages hold the prefixes that were computed into them, so that any wrong page shows at once."""

from itertools import takewhile

from headrace.backends.interface import BackendInfo, Drawn, TokenLogprobs
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.messages import Add
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope, Terms


def next_token(prefix, seed=0):
    """From a tiny vocabulary, so that outputs often collide with each other and with later prompts."""
    return hash((*prefix, seed)) % 3


class LedgerBackend:
    def __init__(self, page_count=1000, page_size=4, max_step_tokens=32):
        self.info = BackendInfo("ledger", 1 << 20, page_size, page_count, max_step_tokens, 0.0, 0.0)
        self.pages = [[None] * page_size for _ in range(page_count)]
        self.steps = []

    def step(self, copies, chunks):
        size = self.info.page_size
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.info.max_step_tokens
        self.steps.append(chunks)
        for source, target, _ in copies:
            self.pages[target] = list(self.pages[source])
        written, drawn = set(), []
        for chunk in chunks:
            assert chunk.tokens
            slots = [(chunk.pages[at // size], at % size) for at in range(chunk.start + len(chunk.tokens))]
            prefix = ()
            for page, slot in slots[: chunk.start]:
                assert self.pages[page][slot][:-1] == prefix
                prefix = self.pages[page][slot]
            for token, (page, slot) in zip(chunk.tokens, slots[chunk.start :], strict=True):
                assert (page, slot) not in written
                written.add((page, slot))
                prefix = self.pages[page][slot] = (*prefix, token)
            for draw, position in zip(chunk.draws, range(len(prefix) - len(chunk.draws) + 1, 1 << 20), strict=False):
                assert draw.position == position and prefix[:position] == tuple(draw.history[:position])
                token = next_token(prefix[:position], draw.seed if draw.params.temperature else 0)
                if draw.allowed and not draw.allowed[0] >> token & 1:
                    token = draw.allowed[0].bit_length() - 1
                logprobs = None if draw.logprobs is None else TokenLogprobs(-position, 1, [], [])
                drawn.append(Drawn(token if draw.given is None else draw.given, logprobs))
        return drawn


class LedgerGrammar:
    """Stands in for a matcher: each drawn token forces the next `run` tokens, which no draw could give."""

    error = None
    has_ended = False

    def __init__(self, run, length=0):
        self.run, self.length = run, length

    def token_at(self, index):
        """The output's forced token at this index, or None where one is drawn."""
        return None if index % (self.run + 1) == 1 else 3 + index % 2

    def forced_tokens(self):
        return list(takewhile(bool, map(self.token_at, range(self.length, self.length + self.run + 1))))

    def allowed(self):
        return bytes([1 << token if (token := self.token_at(self.length)) else 0b111])

    def consume(self, tokens):
        for token in tokens:
            assert self.allowed()[0] >> token & 1
            self.length += 1

    def copy(self):
        return LedgerGrammar(self.run, self.length)


def ledger_engine(page_count=1000, page_size=4, max_step_tokens=32, pinned=(), **settings):
    backend = LedgerBackend(page_count, page_size, max_step_tokens)
    return Engine(EngineConfig(model="ledger", **settings), backend, pinned), backend


def request(number, prompt, max_tokens=4, stop_ids=(), cache_salt=None, priority=0, tenant="", terms=None, **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, **params})
    return Add(
        number,
        list(prompt),
        params,
        list(stop_ids),
        CacheScope(tenant, cache_salt or ""),
        priority,
        terms=terms or Terms(),
    )


def add_constrained(engine, spec, grammar):
    spec.grammar = grammar  # the engine only asks whether there is one
    engine.add(spec)
    engine.release(spec.request, grammar)


def run_to_end(engine, *requests):
    """The updates of each (request, choice), in the order in which they finished."""
    for each in requests:
        engine.add(each)
    running, finished = {}, {}
    while not engine.idle:
        for update in engine.step():
            key = update.request, update.choice
            running.setdefault(key, []).append(update)
            if update.finish_reason:
                finished[key] = running.pop(key)
    return finished


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]
