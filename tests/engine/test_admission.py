"""Overload, on a back end that only moves a simulated clock, so that it always goes the same way."""

import random
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.interface import BackendInfo, Drawn
from headrace.config import EngineConfig
from headrace.engine.backlog import Backlog, Load, Unanswered, key_of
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
        self.refusals, self.refusal_waits = {}, []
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
        self.arrivals[spec.request] = spec.arrived
        self.note(self.engine.add(spec))
        return self.refusals.get(spec.request)

    def note(self, refusals):
        for refusal in refusals:
            assert refusal.request not in self.waits
            self.refusals[refusal.request] = refusal
            self.refusal_waits.append(self.now - self.arrivals.pop(refusal.request))

    def advance(self):
        self.note(self.engine.refuse_overdue())
        if self.engine.idle:
            return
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
        assert not self.engine.admission.backlog.holdings
        assert self.engine.admission.backlog.load == Load()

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
    assert waits[-1] <= target and max(loaded.refusal_waits) <= target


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


def test_later_arrivals_cannot_push_a_request_past_its_target():
    simulation = Simulation(max_ttft=2)
    assert not simulation.offer(simulation.own(1200))
    while 0 not in simulation.waits:
        for _ in range(5):
            simulation.offer(simulation.own(20))
        simulation.advance()
    assert simulation.waits[0] <= 2 and len(simulation.arrivals) > 1


def fill(simulation, **fields):
    """Offer prompts until one is refused."""
    while not simulation.offer(simulation.own(100), **fields):
        pass
    simulation.refusals.clear()


@pytest.mark.parametrize("newcomer", [{"priority": -1}, {"tenant": "b"}])
@pytest.mark.parametrize("bound", [{"max_ttft": 2}, {"max_num_queued_reqs": 15}, {"max_num_queued_tokens": 1500}])
def test_a_full_queue_gives_way_to_a_better_priority_and_to_another_tenant(bound, newcomer):
    simulation = Simulation(**bound)
    fill(simulation)
    latest = max(simulation.arrivals)
    assert not simulation.offer(simulation.own(100), **newcomer)
    assert {number: refusal.setting for number, refusal in simulation.refusals.items()} == {latest: next(iter(bound))}
    while simulation.now < simulation.arrivals[latest + 2] + 0.25:
        simulation.advance()
    assert latest + 2 in simulation.waits and len(simulation.waits) < 6


def test_a_tenant_is_served_at_once_when_another_has_filled_the_queue_with_requests_that_run():
    simulation = Simulation(max_num_queued_reqs=100)
    refusals = [simulation.offer(simulation.own(2), 1000, priority=-1000, tenant="a") for _ in range(130)]
    assert sum(map(bool, refusals)) == 30
    while len(simulation.waits) < 100:
        simulation.advance()
    assert not simulation.offer(simulation.own(30), 10, tenant="b")
    simulation.advance()
    assert 130 in simulation.waits and len(simulation.refusals) == 30
    assert sum(not simulation.offer(simulation.own(30), tenant="b") for _ in range(100)) == 49


def test_tenants_that_all_flood_the_queue_end_up_with_equal_parts_of_it():
    simulation = Simulation(max_num_queued_reqs=90)
    for tenant in "abc":
        for _ in range(200):
            simulation.offer(simulation.own(10), tenant=tenant, priority=-ord(tenant))
    holdings = simulation.engine.admission.backlog.holdings
    assert [holding.load.requests for holding in holdings.values()] == [30, 30, 30]


def test_nobody_gives_way_to_a_request_that_is_refused_all_the_same():
    simulation = Simulation(max_ttft=2)
    fill(simulation)
    assert simulation.offer(simulation.own(5000), priority=-1)
    assert len(simulation.refusals) == 1


def test_work_that_cannot_be_refused_keeps_out_only_what_would_queue_behind_it():
    simulation = Simulation(max_num_queued_reqs=10)
    for _ in range(50):
        simulation.offer(simulation.own(10), refusable=False, priority=5)
    assert simulation.offer(simulation.own(10), priority=5)
    assert sum(not simulation.offer(simulation.own(10)) for _ in range(50)) == 10


def test_a_request_that_waits_for_its_grammar_holds_a_place_and_has_a_deadline():
    simulation = Simulation(max_num_queued_reqs=3, max_ttft=2)
    specs = [request(number, [5]) for number in range(4)]
    for spec in specs:
        spec.grammar, spec.refusable, spec.arrived = "not yet compiled", True, simulation.now
    assert [len(simulation.engine.add(spec)) for spec in specs] == [0, 0, 0, 1]
    assert simulation.engine.idle and not simulation.engine.refuse_overdue()
    simulation.now += 2
    assert [refusal.request for refusal in simulation.engine.refuse_overdue()] == [1, 2]


def test_answers_that_turn_long_by_themselves_make_no_first_token_late():
    simulation = Simulation(max_ttft=2, max_num_seqs=8)
    for _ in range(40):
        simulation.offer(simulation.own(10), 250, ends_after=1)
        simulation.drain()
    for _ in range(32):
        simulation.offer(simulation.own(30), 250)
    simulation.drain()
    assert (len(simulation.waits), len(simulation.refusals)) == (48, 24)
    assert max(*simulation.waits.values(), *simulation.refusal_waits) <= 2


@pytest.mark.parametrize(("bound", "safe"), [({"max_num_queued_reqs": 6}, 3), ({"max_ttft": 100}, 1)])
def test_a_stream_begins_before_its_first_token_only_if_it_is_unlikely_to_be_refused(bound, safe):
    simulation = Simulation(**bound)
    for number in range(6):
        assert not simulation.offer(simulation.own(10))
        assert simulation.engine.is_safe(number) == (number < safe)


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
    simulation.offer(simulation.own(500))
    simulation.drain()
    assert list(simulation.refusals) == [2] and simulation.refusal_waits[0] <= 5


def test_thousands_of_requests_that_share_a_prefix_count_it_once():
    simulation = Simulation(max_num_queued_tokens=750 + 2048 * 27)
    assert not any(simulation.offer([*SYSTEM, 1000 + number, *simulation.own(26)]) for number in range(2048))
    refusal = simulation.offer([*SYSTEM, 9999, *simulation.own(26)])
    assert refusal.setting == "max_num_queued_tokens"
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
    assert simulation.offer(simulation.own(2500)).retry_after == 4  # with its attention, 3,750 tokens of work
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
    requests = [
        SimpleNamespace(spec=request(0, each), prompt=each, tenant="", order=n)
        for n, each in enumerate([prompt, *queued])
    ]
    entries = [Unanswered(each, key_of(each), Load(), is_refusable=True) for each in requests]
    for entry in entries:
        backlog.add(entry)
    backlog.mark_answered(entries[0])
    lengths = [size for each in queued for size in range(len(prompt) + 1) if each[:size] == prompt[:size]]
    assert backlog.shared(entries[0].key) == max(lengths, default=0)
