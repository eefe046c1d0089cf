"""Where drafts are spent. The state machine shows that they change no answer."""

import math

import pytest

from headrace.config import EngineConfig
from headrace.engine import startup
from headrace.engine.drafts.draft_model import DraftModel
from headrace.engine.drafts.lookup import Lookup
from headrace.engine.engine import Engine
from headrace.engine.generation import Generation
from headrace.engine.messages import DraftSource, Speculation, Start
from headrace.engine.request import GenerationRequest
from tests.support.backends.ledger import LedgerBackend, LedgerDrafter, next_token, request, run_to_end, tokens_of


class TimedBackend(LedgerBackend):
    """Its clock runs by what a step would cost: reading the weights, and each row."""

    def __init__(self, reading, row):
        super().__init__(page_count=3000, max_step_tokens=128, max_draft=7)
        self.reading = reading
        self.row = row
        self.now = 0.0

    def step(self, copies, chunks):
        self.now += self.reading + self.row * sum(len(chunk.tokens) for chunk in chunks)
        return super().step(copies, chunks)


def timed_run(*drafters, reading=0.05, row=0.003, streams=1, tokens=200, longest=None, **params):
    backend = TimedBackend(reading, row)
    engine = Engine(EngineConfig(model="ledger"), backend, clock=lambda: backend.now)
    if drafters:
        engine.speculate(list(drafters), longest)
    finished = run_to_end(engine, *(request(number, [number + 5], tokens, **params) for number in range(streams)))
    return {key: tokens_of(updates) for key, updates in finished.items()}, backend.now, engine.stats().drafts


def test_good_guesses_give_several_tokens_a_step_and_are_counted():
    plain_answers, plain_seconds, _ = timed_run()
    answers, seconds, counts = timed_run(LedgerDrafter(wrong_every=1000), longest=3)
    assert answers == plain_answers
    assert seconds < plain_seconds / 3
    assert counts.accepted_by_position == counts.verified_by_position
    assert len(counts.verified_by_position) == 3
    assert counts.light_steps + counts.accepted == 199


def test_useless_guesses_are_soon_left_out():
    _, plain_seconds, _ = timed_run()
    _, seconds, counts = timed_run(LedgerDrafter(wrong_every=1), row=0.003)
    assert counts.drafts and not counts.accepted
    assert seconds < 1.03 * plain_seconds


def test_where_a_row_costs_as_much_as_a_token_drafts_stop():
    """As with experts, where each row brings in weights of its own."""
    _, plain_seconds, _ = timed_run(reading=0.002, row=0.05, tokens=400)
    _, seconds, counts = timed_run(LedgerDrafter(wrong_every=2), reading=0.002, row=0.05, tokens=400)
    assert counts.drafts
    assert seconds < 1.03 * plain_seconds


def test_a_drafter_that_is_slower_than_the_model_is_soon_left_alone_though_it_is_right():
    class Slow(LedgerDrafter):
        def guess(self, drafts):
            backend.now += 3 * backend.reading
            return super().guess(drafts)

    _, plain_seconds, _ = timed_run(tokens=400)
    backend = TimedBackend(reading=0.05, row=0.003)
    engine = Engine(EngineConfig(model="ledger"), backend, clock=lambda: backend.now)
    engine.speculate([Slow(wrong_every=1000)])
    run_to_end(engine, request(0, [5], 400))
    assert backend.now < 1.15 * plain_seconds


def test_a_drafter_that_has_to_catch_up_holds_no_step_for_long_and_is_used_afterwards():
    class CatchingUp(LedgerDrafter):
        behind = 5

        def guess(self, drafts):
            if self.behind:
                self.behind -= 1
                backend.now += 3 * backend.reading
                return {}
            rounds.append(drafts)
            return super().guess(drafts)

    class Doubtful(LedgerDrafter):
        chances = (0.6,)

    rounds = []
    backend = TimedBackend(reading=0.05, row=0.003)
    engine = Engine(EngineConfig(model="ledger"), backend, clock=lambda: backend.now)
    engine.speculate([Doubtful(wrong_every=2), CatchingUp(wrong_every=1000)])
    engine.add(request(0, [5], 200))
    while not engine.idle:
        began = backend.now
        engine.step()
        assert backend.now - began < 5 * backend.reading
    assert len(rounds) > 150


def test_under_load_nothing_is_guessed():
    class Unused(LedgerDrafter):
        def guess(self, drafts):
            raise AssertionError

    _, _, counts = timed_run(Unused(1), streams=64, tokens=10)
    assert counts.light_steps == 0


@pytest.mark.parametrize(("cheap_is_wrong_every", "is_needed"), [(1000, False), (1, True)])
def test_a_dear_drafter_is_asked_only_where_the_cheap_one_fails(cheap_is_wrong_every, is_needed):
    class Dear(LedgerDrafter):
        def guess(self, drafts):
            backend.now += backend.reading / 20
            rounds.append(drafts)
            return super().guess(drafts)

    rounds = []
    backend = TimedBackend(reading=0.05, row=0.003)
    engine = Engine(EngineConfig(model="ledger"), backend, clock=lambda: backend.now)
    engine.speculate([LedgerDrafter(cheap_is_wrong_every), Dear(wrong_every=1000)])
    run_to_end(engine, request(0, [5], 200))
    assert engine.stats().drafts.accepted > 150
    assert len(rounds) > 150 if is_needed else len(rounds) < 10


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_that_agrees_is_right_at_any_temperature_and_computes_each_token_about_once(temperature):
    small = Engine(EngineConfig(model="small"), LedgerBackend())
    plain_answers, _, _ = timed_run(temperature=temperature, seed=3)
    answers, _, counts = timed_run(DraftModel(small), temperature=temperature, seed=3)
    assert answers == plain_answers
    assert counts.accepted == counts.verified > 100
    assert small.stats().computed_tokens < 1.2 * 200


@pytest.mark.parametrize("memory", [{}, {"state_count": 16}, {"window": 6, "window_page_count": 60}])
def test_a_draft_model_goes_back_to_where_its_guesses_were_refused_and_keeps_no_request_for_long(memory):
    backend = LedgerBackend(**memory)
    small = Engine(EngineConfig(model="small"), backend)
    drafter = DraftModel(small)
    stream = Generation(GenerationRequest(request(0, [5], 400), (0, 0), 0, 401, math.inf), 0)
    for _ in range(60):
        draft = []
        for _ in range(4):
            token = drafter.guess({stream: draft})[stream].token
            assert token == next_token(stream.tokens + draft)
            draft.append(token)
        stream.tokens += [draft[0], (draft[1] + 1) % 3]
        assert small.stats().running == 1
    assert small.stats().computed_tokens <= 60 * 5
    assert drafter.guess({}) == {}
    assert small.idle and not small.stats().used_pages


def test_a_draft_that_the_back_end_rejects_fails_nobody(monkeypatch):
    plain_answers, _, _ = timed_run(tokens=20, streams=2)
    step = TimedBackend.step

    def without_drafts(self, copies, chunks):
        if any(chunk.drafted for chunk in chunks):
            raise ValueError("a fault in drafts")
        return step(self, copies, chunks)

    monkeypatch.setattr(TimedBackend, "step", without_drafts)
    answers, _, _ = timed_run(LedgerDrafter(wrong_every=1000), tokens=20, streams=2)
    assert answers == plain_answers


@pytest.mark.parametrize(("on_gpu", "draft_rows"), [(False, 3), (True, 3), (False, 2), (True, 2)])
def test_lookup_stands_in_for_an_unusable_draft_model_only_where_it_is_the_default(monkeypatch, on_gpu, draft_rows):
    backends = {
        "large": LedgerBackend(max_draft=7, vocabulary_size=3, on_gpu=on_gpu),
        "small": LedgerBackend(vocabulary_size=draft_rows),
    }
    monkeypatch.setattr(startup, "load_backend", lambda config, *_: backends[config.model])
    speculation = Speculation(draft=DraftSource(EngineConfig(model="small"), ""))
    engine, ready = startup.start_engine(Start(EngineConfig(model="large"), "", 3, [], speculation), print)
    assert ready.has_draft_model == (draft_rows == 3)
    assert bool(engine.stats().drafts.verified_by_position) == (ready.has_draft_model or not on_gpu)


class Stream:
    def __init__(self, tokens):
        self.tokens = tokens


@pytest.mark.parametrize(
    ("tokens", "draft", "limits", "expected"),
    [
        ([1, 2, 3, 9, 2, 4, 1, 2], [], (), (3, 1)),  # the longest match wins over the latest
        ([1, 2, 3, 1, 2, 4, 1, 2], [], (), (4, 1)),  # and then the latest
        ([1, 2, 3, 4, 1], [2, 3], (), (4, 2)),
        ([1, 2, 3, 9, 2, 4, 1, 2], [], (1, 1), (4, 0)),
        ([1, 2, 3, 1, 2], [], (3,), None),
        ([0xD800, 7, 0xD800], [], (), (7, 0)),
        ([5, 5], [], (), (5, 0)),
        ([5], [], (), None),
    ],
)
def test_lookup(tokens, draft, limits, expected):
    stream = Stream(tokens)
    assert Lookup(*limits).guess({stream: draft}).get(stream) == expected
