"""Overload, on a back end that only moves a simulated clock, so that it always goes the same way."""

import random
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.interface import BackendInfo, Drawn
from headrace.config import EngineConfig
from headrace.engine.backlog import Backlog, key_of
from headrace.engine.engine import Engine
from headrace.engine.messages import Abort
from tests.support.backends.ledger import request

SPEED = 1000  # tokens a second
END = 1
SYSTEM = list(range(100, 850))


class Simulation:
    """An answer ends by itself once it is as long as its request's seed. The speed wanders by a tenth."""

    def __init__(self, page_count=20_000, **settings):
        self.info = BackendInfo("simulated", 1 << 16, 16, page_count, 256, 0.0004, 0.3)
        self.now = 0.0
        self.random = random.Random(0)
        self.engine = Engine(EngineConfig(model="simulated", **settings), self, clock=lambda: self.now)
        self.numbers = count()
        self.arrivals, self.waits, self.finished = {}, {}, 0
        self.computed = []  # (moment, tokens so far) after each step

    def step(self, copies, chunks):
        work = sum(len(chunk.tokens) * (1 + chunk.start * 0.0004) + 0.3 * len(chunk.draws) for chunk in chunks)
        self.now += max(work, 12) / SPEED * self.random.uniform(0.9, 1.1)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        return [Drawn(END if draw.position - draw.prompt_length + 1 == draw.params.seed else 0) for draw in draws]

    def own(self, length):
        return self.random.choices(range(1000, 50_000), k=length)

    def offer(self, prompt, max_tokens=1, ends_after=0, arrived=None, refusable=True, **fields):
        """The refusal, if any."""
        spec = request(next(self.numbers), prompt, max_tokens, [END], seed=ends_after, **fields)
        spec.refusable, spec.arrived = refusable, self.now if arrived is None else arrived
        if not (refusal := self.engine.add(spec)):
            self.arrivals[spec.request] = spec.arrived
        return refusal

    def advance(self):
        for update in self.engine.step():
            self.waits.setdefault(update.request, self.now - self.arrivals[update.request])
            self.finished += update.finish_reason is not None
        self.computed.append((self.now, self.engine.stats().computed_tokens))

    def throughput(self):
        """Tokens a second, once it has settled. Requests would flatter it: short ones get in more often."""
        (began, before), (ended, after) = self.computed[len(self.computed) // 3], self.computed[-1]
        return (after - before) / (ended - began)

    def drain(self):
        while not self.engine.idle:
            self.advance()
        assert self.engine.admission.backlog.tokens == 0

    def run(self, workload, rate, seconds):
        """Poisson arrivals."""
        start = due = self.now
        while self.now < start + seconds:
            while due <= self.now:
                self.offer(*workload(self), arrived=due)
                due += self.random.expovariate(rate)
            if self.engine.idle:
                self.now = due
            else:
                self.advance()

    def saturate(self, workload, seconds, clients=48):
        """Gives the requests that were finished a second."""
        while self.now < seconds:
            for _ in range(clients + self.finished - len(self.arrivals)):
                self.offer(*workload(self), refusable=False)
            self.advance()
        return self.finished / self.now


def intent(simulation):
    return SYSTEM[:70] + simulation.own(simulation.random.randint(10, 40)), 6


def cold(simulation):
    return simulation.own(400), 6


def half_the_target(simulation):
    return simulation.own(850), 6


def chat(simulation):
    return simulation.own(60), simulation.random.randint(40, 120)


def open_ended(simulation):
    return simulation.own(60), 8000, simulation.random.randint(2, 20)


@pytest.mark.parametrize(
    ("workload", "target", "settings"),
    [
        (intent, 0.5, {}),
        (cold, 3, {}),
        (half_the_target, 2, {}),
        (chat, 2, {}),
        (chat, 5, {"max_num_seqs": 16}),
        (chat, 5, {"page_count": 150}),
        (open_ended, 2, {"max_num_seqs": 4}),
    ],
)
def test_offered_three_times_its_capacity_it_keeps_its_throughput_and_its_target(workload, target, settings):
    peak, loaded = Simulation(**settings), Simulation(max_ttft=target, **settings)
    loaded.run(workload, 3 * peak.saturate(workload, 30), 30)
    assert loaded.throughput() >= 0.9 * peak.throughput()
    assert len(loaded.arrivals) < 0.7 * next(loaded.numbers)
    loaded.drain()
    waits = sorted(loaded.waits.values())
    assert waits[int(0.95 * len(waits))] <= target and waits[-1] < 1.5 * target


def test_below_capacity_nothing_is_refused():
    simulation = Simulation(max_ttft=2)
    simulation.run(intent, 0.6 * Simulation().saturate(intent, 10), 20)
    assert len(simulation.arrivals) == next(simulation.numbers) > 200


def test_a_burst_at_a_new_server_is_admitted_as_far_as_the_target_reaches():
    simulation = Simulation(max_ttft=2)
    refusals = [simulation.offer(simulation.own(100)) for _ in range(40)]
    simulation.drain()
    assert {refusal.setting for refusal in refusals if refusal} == {"max_ttft"}
    assert 1 < max(simulation.waits.values()) <= 2


def test_only_a_long_queue_lets_the_front_refuse_others_unasked():
    simulation = Simulation(max_ttft=2)
    simulation.offer(simulation.own(100))
    assert simulation.offer(simulation.own(5000)).closed_seconds == 0
    while not (refusal := simulation.offer(simulation.own(100))):
        pass
    assert 0 < refusal.closed_seconds <= 0.3


def test_an_idle_server_admits_anything():
    simulation = Simulation(max_ttft=0.1, max_num_queued_tokens=10)
    assert not simulation.offer(simulation.own(5000), arrived=-100)


@pytest.mark.parametrize("priority", [0, -1])
def test_later_arrivals_cannot_push_a_request_past_its_target(priority):
    simulation = Simulation(max_ttft=2)
    assert not simulation.offer(simulation.own(1200))
    while 0 not in simulation.waits:
        for _ in range(5):
            simulation.offer(simulation.own(20), priority=priority)
        simulation.advance()
    assert simulation.waits[0] <= 2 and len(simulation.arrivals) > 1


def test_the_wait_counts_from_arrival_and_cached_tokens_cost_nothing():
    simulation = Simulation(max_ttft=0.5)
    simulation.offer(SYSTEM, 1000)
    while not simulation.waits:
        simulation.advance()
    assert simulation.offer(simulation.own(760))
    assert simulation.offer(SYSTEM + simulation.own(10), arrived=simulation.now - 0.5)
    assert not simulation.offer(SYSTEM + simulation.own(10))


@pytest.mark.parametrize("settings", [{"max_num_seqs": 2}, {"page_count": 150}])
def test_a_request_that_would_wait_for_a_place_or_for_pages_is_refused(settings):
    simulation = Simulation(max_ttft=5, **settings)
    for _ in range(2):
        assert not simulation.offer(simulation.own(1000), 1000)
    assert simulation.offer(simulation.own(500))


def test_thousands_of_requests_that_share_a_prefix_count_it_once():
    simulation = Simulation(max_num_queued_tokens=750 + 2048 * 27)
    assert not any(simulation.offer([*SYSTEM, 1000 + number, *simulation.own(26)]) for number in range(2048))
    refusal = simulation.offer([*SYSTEM, 9999, *simulation.own(26)])
    assert (refusal.setting, "27 more" in refusal.cause) == ("max_num_queued_tokens", True)
    assert not simulation.offer(simulation.own(5000), refusable=False)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({"enable_prefix_caching": False}, {}), ({}, {"cache_salt": "another"}), ({}, {"prompt_logprobs": 0})],
)
def test_a_prefix_that_cannot_be_reused_counts_again(settings, fields):
    simulation = Simulation(max_num_queued_tokens=1000, **settings)
    simulation.offer(SYSTEM)
    assert simulation.offer(SYSTEM, **fields)


def test_a_first_token_or_an_abort_makes_room_and_the_advice_follows_the_speed():
    simulation = Simulation(max_num_queued_tokens=5000)
    simulation.offer(simulation.own(4000), 100)
    simulation.advance()
    assert simulation.offer(simulation.own(2500)).retry_after == 3
    while not simulation.waits:
        simulation.advance()
    assert not simulation.offer(simulation.own(4000))
    assert simulation.offer(simulation.own(4000))
    simulation.engine.abort(Abort(2))
    assert not simulation.offer(simulation.own(4000))


PROMPTS = st.lists(st.sampled_from([0, 1, 256, 1 << 16]), min_size=1, max_size=6)


@given(st.lists(PROMPTS, max_size=8), PROMPTS)
def test_the_backlog_finds_the_longest_shared_prefix(queued, prompt):
    backlog = Backlog()
    for number, each in enumerate([prompt, *queued]):
        backlog.add(number, key_of(request(number, each)), 0)
    backlog.discard(0)
    lengths = [size for each in queued for size in range(len(prompt) + 1) if each[:size] == prompt[:size]]
    assert backlog.shared(key_of(request(0, prompt))) == max(lengths, default=0)
