"""A back end whose pages hold the prefixes that were computed into them, so that any wrong page shows at once."""

from itertools import takewhile

from headrace.backends.interface import BackendInfo, Drawn, TokenLogprobs
from headrace.config import EngineConfig
from headrace.engine.drafts.drafter import Guess
from headrace.engine.engine import Engine
from headrace.engine.messages import Add
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope, Terms


def next_token(prefix, seed=0):
    """From a tiny vocabulary, so that outputs often collide with each other and with later prompts."""
    return hash((*prefix, seed)) % 3


class LedgerBackend:
    """`info` may give it a window or states. A slot then holds a prefix, and the tokens that were drafted after it."""

    def __init__(self, page_count=1000, page_size=4, max_step_tokens=32, **info):
        self.info = BackendInfo("ledger", 1 << 20, page_size, page_count, max_step_tokens, 0.0, 0.0, **info)
        self.pages = [[None] * page_size for _ in range(page_count)]
        self.window_pages = [[None] * page_size for _ in range(self.info.window_page_count)]
        self.states = [None] * self.info.state_count
        self.steps = []

    def step(self, copies, chunks):
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.info.max_step_tokens
        self.steps.append(chunks)
        for source, target, of_window in copies:
            pool = self.window_pages if of_window else self.pages
            pool[target] = list(pool[source])
        written = set()
        drawn = []
        for chunk in chunks:
            assert chunk.tokens and chunk.drafted <= self.info.max_draft
            prefix = self._read(chunk)
            self._write(self.pages, chunk.pages, chunk, prefix, written)
            if self.info.window:
                self._check_window(chunk, prefix)
                self._write(self.window_pages, chunk.window_pages, chunk, prefix, written)
            if self.states:
                self._move_state(chunk, prefix, chunks)
            drawn += self._draw(chunk, (*prefix, *chunk.tokens))
        return drawn

    def _read(self, chunk):
        prefix = ()
        for position in range(chunk.start):
            held = self._held(self.pages, chunk.pages, position)
            assert held[:-1] == prefix
            prefix = held
        return prefix

    def _check_window(self, chunk, prefix):
        for position in range(max(0, chunk.start - self.info.window + 1), chunk.start):
            assert self._held(self.window_pages, chunk.window_pages, position) == prefix[: position + 1]

    def _held(self, pool, table, position):
        index, slot = divmod(position, self.info.page_size)
        assert table[index] >= 0
        return pool[table[index]][slot]

    def _write(self, pool, table, chunk, prefix, written):
        for position, token in enumerate(chunk.tokens, chunk.start):
            index, slot = divmod(position, self.info.page_size)
            place = id(pool), table[index], slot
            assert table[index] >= 0 and place not in written
            written.add(place)
            prefix = pool[table[index]][slot] = (*prefix, token)

    def _move_state(self, chunk, prefix, chunks):
        source, target = chunk.states
        assert all(target not in other.states for other in chunks if other is not chunk)
        sure, drafted = ((), ()) if source is None else self.states[source]
        assert len(sure) <= chunk.start and (*sure, *drafted)[: chunk.start] == prefix
        count = len(chunk.tokens) - chunk.drafted
        self.states[target] = (*prefix, *chunk.tokens[:count]), chunk.tokens[count:]

    def _draw(self, chunk, text):
        for position, draw in enumerate(chunk.draws, len(text) - len(chunk.draws) + 1):
            assert draw.position == position and text[:position] == tuple(draw.history[:position])
            token = next_token(text[:position], draw.seed if draw.params.temperature else 0)
            if draw.allowed and not draw.allowed[0] >> token & 1:
                token = draw.allowed[0].bit_length() - 1
            logprobs = None if draw.logprobs is None else TokenLogprobs(-position, 1, [], [])
            yield Drawn(token if draw.given is None else draw.given, logprobs)


class LedgerDrafter:
    """It is sure of every guess, and wrong about one in `wrong_every`."""

    chances = (1.0,)

    def __init__(self, wrong_every):
        self.wrong_every = wrong_every

    def guess(self, drafts):
        return {stream: self._guess((*stream.tokens, *draft)) for stream, draft in drafts.items()}

    def _guess(self, text):
        is_wrong = hash(text) // 7 % self.wrong_every == 0
        return Guess((next_token(text) + is_wrong) % 3, 0)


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

    scout = copy


def ledger_engine(page_count=1000, page_size=4, max_step_tokens=32, pinned=(), **settings):
    backend = LedgerBackend(page_count, page_size, max_step_tokens)
    return Engine(EngineConfig(model="ledger", **settings), backend, pinned), backend


def stepping_engine(info, pinned=(), **settings):
    """On a back end with that `info`, whose every step takes 10 ms by the engine's clock."""
    backend = LedgerBackend(**info)
    config = EngineConfig(model="ledger", **settings)
    return Engine(config, backend, pinned, lambda: len(backend.steps) / 100), backend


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
