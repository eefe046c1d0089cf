"""Tenants with shares and caps, on a simulated clock. A step takes 7 ms at least, and 1 ms besides its tokens."""

import random
import statistics
from collections import Counter, defaultdict
from functools import cache
from itertools import count

import pytest

from headrace.backends.interface import BackendInfo, Drawn
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.scheduler import Scheduler
from headrace.engine.shares import REMEMBERED_STEPS
from headrace.tenants import Terms
from tests.support.backends.ledger import request

SPEED = 1000  # tokens a second
SYSTEM = list(range(100, 400))


class Teams:
    def __init__(self, terms=None, page_count=20_000, **settings):
        self.info = BackendInfo("simulated", 1 << 16, 16, page_count, 256, 0.00065, 0.27)
        self.now = 0.0
        self.engine = Engine(EngineConfig(model="simulated", **settings), self, clock=lambda: self.now)
        self.terms = defaultdict(Terms, terms or {})
        self.random = cache(random.Random)  # one for each tenant
        self.numbers = count()
        self.open = {}  # the tenant of each request
        self.arrivals = {}  # of those that have had no token
        self.waits = defaultdict(list)
        self.refusals = defaultdict(list)
        self.served = Counter()  # tokens in and out, as clients are told them
        self.computed = Counter()  # also those that are computed again
        self.step_tokens = []
        self.engine.scheduler.schedule = self._schedule_and_count

    def _schedule_and_count(self):
        batch = Scheduler.schedule(self.engine.scheduler)
        for sequence, chunk in batch.chunks.items():
            self.computed[sequence.request.tenant] += len(chunk.tokens)
        return batch

    def step(self, copies, chunks):
        work = sum(len(chunk.tokens) * (1 + chunk.start * 0.00065) + 0.27 * len(chunk.draws) for chunk in chunks)
        self.now += 0.001 + max(work, 6) / SPEED
        self.step_tokens.append(sum(len(chunk.tokens) for chunk in chunks))
        return [Drawn(0) for chunk in chunks for _ in chunk.draws]

    def send(self, tenant, workload, priority=0, arrived=None):
        prefix, own, answer = workload(self.random(tenant))
        prompt = prefix + self.random(tenant).choices(range(1000, 50_000), k=own)
        spec = request(next(self.numbers), prompt, answer, priority=priority, tenant=tenant, terms=self.terms[tenant])
        spec.refusable = True
        self.open[spec.request] = tenant
        self.arrivals[spec.request] = self.now if arrived is None else arrived, len(prompt)
        self.note(self.engine.add(spec))
        return spec.request

    def note(self, refusals):
        for refusal in refusals:
            self.refusals[self.open.pop(refusal.request)].append(refusal.setting)

    def advance(self):
        for update in self.engine.step():
            tenant = self.open[update.request]
            self.served[tenant] += len(update.tokens)
            if update.request in self.arrivals:
                arrived, length = self.arrivals.pop(update.request)
                self.waits[tenant].append(self.now - arrived)
                self.served[tenant] += length - update.cached_tokens
            if update.finish_reason:
                del self.open[update.request]
        self.note(self.engine.refuse_surplus())

    def run(self, seconds, floods=(), trickles=()):
        """A flood is (tenant, workload, clients) at the best priority, and a trickle (tenant, workload, rate)."""
        draws = random.Random(0)
        due = {tenant: self.now for tenant, _, _ in trickles}
        end = self.now + seconds
        while self.now < end:
            for tenant, workload, rate in trickles:
                while due[tenant] <= self.now:
                    self.send(tenant, workload, arrived=due[tenant])
                    due[tenant] += draws.expovariate(rate)
            held = Counter(self.open.values())
            for tenant, workload, clients in floods:
                for _ in range(min(clients - held[tenant], 16)):
                    self.send(tenant, workload, priority=-1000)
            if self.engine.idle:
                self.now = min(due.values())
            else:
                self.advance()
        return self

    def p95(self, tenant):
        return statistics.quantiles(self.waits[tenant], n=20)[-1]

    def throughput(self):
        return sum(self.step_tokens) / self.now


def intent(draws):
    return SYSTEM, draws.randint(10, 40), 5


def chat(draws):
    return [], draws.randint(30, 90), draws.randint(30, 80)


def document(draws):
    return [], draws.randint(300, 500), 8


def story(draws):
    return [], 10, draws.randint(100, 200)


LIGHT = [("intents", intent, 3), ("chat", chat, 0.7)]


@pytest.mark.parametrize("shares", [(1, 1, 1), pytest.param((4, 2, 1), marks=pytest.mark.full)])
@pytest.mark.parametrize("workload", [document, story])
def test_a_flood_refuses_nobody_else_slows_their_first_token_less_than_three_times_and_keeps_throughput(
    workload, shares
):
    terms = dict(zip(("intents", "chat", "bulk"), map(Terms, shares), strict=True))
    flood = [("bulk", workload, 310)]
    calm = Teams(terms).run(30, trickles=LIGHT)
    alone = Teams(terms, max_num_queued_reqs=300).run(30, flood)
    mixed = Teams(terms, max_num_queued_reqs=300).run(30, flood, LIGHT)
    assert list(mixed.refusals) == ["bulk"]
    for tenant in ("intents", "chat"):
        assert len(mixed.waits[tenant]) >= len(calm.waits[tenant]) - 2
        assert mixed.p95(tenant) < 3 * calm.p95(tenant)
    assert mixed.throughput() > 0.9 * alone.throughput()


@pytest.mark.parametrize(
    ("workloads", "clients", "settings"),
    [
        ((chat, chat, chat), 24, {}),
        ((story, story, story), 32, {}),
        ((story, story, story), 200, {}),
        ((story, story, story), 32, {"max_num_seqs": 16}),
        ((story, story, story), 32, {"page_count": 200}),
        ((story, chat, document), 32, {}),
        ((document, chat, story), 32, {}),
    ],
)
def test_shares_of_1_2_and_4_hold_for_streams_and_when_slots_or_pages_are_short(workloads, clients, settings):
    teams = Teams({"1": Terms(1), "2": Terms(2), "4": Terms(4)}, **settings)
    teams.run(40, [(tenant, workload, clients) for tenant, workload in zip("124", workloads, strict=True)])
    # Where pages are short, some of each tenant's work goes into computing again what was evicted.
    work = teams.computed if "page_count" in settings else teams.served
    total = sum(work.values())
    for tenant in "124":
        assert work[tenant] == pytest.approx(total * int(tenant) / 7, rel=0.1)


def test_a_full_queue_is_held_by_shares():
    teams = Teams({"1": Terms(1), "2": Terms(2), "4": Terms(4)}, max_num_queued_reqs=70)
    for tenant in "124":
        for _ in range(100):
            teams.send(tenant, document)
    assert Counter(teams.open.values()) == {"1": 10, "2": 20, "4": 40}


def test_the_smallest_share_gets_a_slot_at_once_and_keeps_it():
    teams = Teams({"small": Terms(0.01), "large": Terms(1000)}, max_num_seqs=4)
    teams.run(0.1, [("large", story, 20)])
    teams.send("small", lambda _: ([], 3, 2))
    teams.advance()
    assert teams.waits["small"]
    teams.run(0.2, [("large", story, 20)])
    assert teams.engine.scheduler.preemptions == 1


def test_a_tenant_at_its_cap_waits_while_another_takes_the_free_slots():
    teams = Teams({"capped": Terms(100, max_running=3)})
    teams.run(0.6, [("capped", story, 10), ("free", story, 10)])
    running = Counter(sequence.request.tenant for sequence in teams.engine.scheduler.running.values())
    assert (running, teams.refusals) == ({"capped": 3, "free": 10}, {})


def test_a_burst_keeps_what_starts_at_once_and_the_best_of_what_may_wait():
    teams = Teams({"a": Terms(max_running=2, max_waiting=3)})
    sent = [teams.send("a", story, priority=priority) for priority in (0, 0, 0, 0, 0, 0, 0, -1)]
    teams.advance()
    assert list(teams.open) == [*sent[:4], sent[-1]]
    assert teams.refusals == {"a": ["max_waiting"] * 3}


def test_steps_are_long_for_a_tenant_alone_and_again_once_another_has_stayed_away():
    flood = [("bulk", document, 8)]
    teams = Teams().run(2, flood)
    long_step = max(teams.step_tokens)
    teams.send("guest", intent)
    teams.step_tokens.clear()
    teams.run(5, flood)
    assert max(teams.step_tokens) < long_step / 3
    teams.send("bulk", lambda _: ([], 1, REMEMBERED_STEPS))
    while not teams.engine.idle:
        teams.advance()
    teams.step_tokens.clear()
    assert max(teams.run(2, flood).step_tokens) > 0.8 * long_step
