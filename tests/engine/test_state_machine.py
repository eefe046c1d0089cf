"""Random arrivals, aborts, steps and rejections, with grammars, pins, windows, states and drafts, in little memory."""

from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headrace.engine.messages import Abort
from headrace.engine.page_tree import Match
from headrace.tenants import CacheScope
from tests.support.backends.ledger import (
    LedgerDrafter,
    LedgerGrammar,
    add_constrained,
    next_token,
    request,
    stepping_engine,
)

MAX_LENGTH = 24
PINS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=2)


def pages_for(tokens):
    return -(-tokens // 4)


class EngineMachine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(6, 20),
        step_tokens=st.integers(1, 16),
        sequences=st.integers(1, 8),
        caching=st.booleans(),
        pinned=PINS,
        window=st.none() | st.integers(1, 12),
        spare_window_pages=st.integers(0, 6),
        states=st.sampled_from([0, 0, 2, 3, 4, 8, 30]),
        drafters=st.lists(st.builds(LedgerDrafter, st.sampled_from([1, 3, 1000])), max_size=2),
    )
    def start(self, pages, step_tokens, sequences, caching, pinned, window, spare_window_pages, states, drafters):
        self.pinned = pinned if caching else []
        pinned_pages = sum(pages_for(len(tokens)) for tokens in self.pinned)
        info = {"page_count": pages + pinned_pages, "max_step_tokens": step_tokens, "max_draft": 5}
        if window:
            least = min(pages_for(window) + pages_for(step_tokens) + 1, pages)
            info |= {"window": window, "window_page_count": least + spare_window_pages + 2 * pinned_pages}
        if states:
            info["state_count"] = states + len(self.pinned)
        settings = {"max_num_seqs": sequences, "enable_prefix_caching": caching, "max_model_len": MAX_LENGTH}
        self.engine, self.backend = stepping_engine(info, self.pinned, **settings)
        if drafters:
            self.engine.speculate(drafters)
        self.caching = caching
        self.ever_pinned = list(self.pinned)
        self.requests = []
        self.grammars = []
        self.open = {}  # (request, choice): its tokens so far
        self.texts = [[], *self.pinned]  # every sequence seen, for later prompts to start from

    @rule(
        data=st.data(),
        tail=st.lists(st.integers(0, 2), min_size=1, max_size=9),
        max_tokens=st.integers(1, 12),
        n=st.integers(1, 3),
        salt=st.sampled_from([None, None, "a"]),
        priority=st.integers(0, 1),
        tenant=st.sampled_from(["", "", "b", "c"]),
        prompt_logprobs=st.sampled_from([None, None, None, 0]),
        logprobs=st.sampled_from([None, 0]),
        grammar=st.none() | st.builds(LedgerGrammar, st.integers(1, 10)),
        landmarks=st.lists(st.integers(1, MAX_LENGTH), max_size=2),
    )
    def add(self, data, tail, max_tokens, n, salt, priority, tenant, prompt_logprobs, logprobs, grammar, landmarks):
        text = self.texts[-1 - data.draw(st.integers(0, len(self.texts) - 1))]
        prompt = (text[: len(text) - data.draw(st.integers(0, len(text)))] + tail)[: MAX_LENGTH - 1]
        number = len(self.requests)
        params = {"n": n, "prompt_logprobs": prompt_logprobs, "logprobs": logprobs}
        self.requests.append(request(number, prompt, max_tokens, (), salt, priority, tenant, **params))
        self.requests[-1].landmarks = [place for place in landmarks if place <= len(prompt)]
        self.grammars.append(grammar)
        if grammar:
            add_constrained(self.engine, self.requests[-1], grammar)
        else:
            self.engine.add(self.requests[-1])
        self.open |= {(number, choice): list(prompt) for choice in range(n)}
        self.texts.append(prompt)

    @precondition(lambda self: self.open)
    @rule(data=st.data(), whole=st.booleans())
    def abort(self, data, whole):
        number, choice = data.draw(st.sampled_from(sorted(self.open)))
        self.engine.abort(Abort(number, None if whole else choice))
        self.open = {
            key: text for key, text in self.open.items() if key[0] != number or not (whole or key[1] == choice)
        }

    @precondition(lambda self: self.open)
    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            if self.engine.idle:
                break
            for update in self.engine.step():
                if update.request >= 0:
                    self.check(update)
            self.every_page_is_accounted_for()

    @precondition(lambda self: self.open)
    @rule(parity=st.integers(0, 1))
    def rejected_step(self, parity):
        step = self.backend.step

        def reject_some(copies, chunks):
            if any(chunk.start % 2 == parity for chunk in chunks):
                raise ValueError("rejected")
            return step(copies, chunks)

        with patch.object(self.backend, "step", reject_some), patch("headrace.engine.engine.logger"):
            updates = self.engine.step()
        for update in updates:
            if update.request < 0:
                continue
            if update.finish_reason == "error":
                self.texts.append(self.open.pop((update.request, update.choice)))
            else:
                self.check(update)

    @precondition(lambda self: self.caching)
    @rule(pinned=PINS)
    def pin_others(self, pinned):
        self.engine.pin(pinned)
        self.pinned = [tokens for tokens in self.pinned if tokens in pinned]
        self.ever_pinned += pinned
        self.texts += pinned

    def check(self, update):
        spec, text = self.requests[update.request], self.open[update.request, update.choice]
        if len(text) == len(spec.prompt):
            others = [each for each in self.requests if each is not spec and each.scope == spec.scope]
            whole_pins = [len(pin) for pin in self.ever_pinned if text[: len(pin)] == pin]
            if self.caching and others:
                assert 0 <= update.cached_tokens <= len(text)
            else:
                assert update.cached_tokens in (0, *whole_pins)
            if update.choice == 0 and spec.params.prompt_logprobs is not None:
                assert [-each.logprob for each in update.prompt_logprobs] == list(range(1, len(text)))
        if spec.params.logprobs is not None:
            assert [-each.logprob - len(text) for each in update.logprobs] == list(range(len(update.tokens)))
        for token in update.tokens:
            grammar = self.grammars[update.request]
            assert token == ((grammar and grammar.token_at(len(text) - len(spec.prompt))) or next_token(text))
            text.append(token)
        is_full = len(text) == min(len(spec.prompt) + spec.params.max_tokens, MAX_LENGTH)
        assert update.finish_reason == ("length" if is_full else None)
        if is_full:
            self.texts.append(self.open.pop((update.request, update.choice)))

    @invariant()
    def every_page_is_accounted_for(self):
        self.engine.cache.check_invariants(self.engine.scheduler.running)
        stats = self.engine.stats()
        assert stats.running + stats.waiting == len(self.open) + len(self.engine._pins.computing)

    @invariant()
    def pinned_prefixes_stay(self):
        for tokens in self.pinned:
            match = self.engine.cache.match(tokens, len(tokens), CacheScope("new"), Match())
            assert match.length == len(tokens)

    def teardown(self):
        if hasattr(self, "engine"):
            self.step(2 * MAX_LENGTH * MAX_LENGTH * (len(self.open) + 2))
            assert self.engine.idle and not self.open and self.engine.stats().used_pages == 0


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(max_examples=300, stateful_step_count=40)
