"""Queues of thousands, with mixed lengths, tenants, priorities, choices and aborts."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.messages import Abort
from headrace.engine.scheduler import Scheduler
from headrace.tenants import Terms
from tests.support.backends.blank import blank_engine, counting_calls
from tests.support.backends.ledger import request

STEP_TOKENS = 256
SEEDS = st.integers(0, 2**32)
# What a tenant's requests are like: the longest prompt, the longest answer, the most choices, and the best priority.
HABITS = st.tuples(
    st.sampled_from([20, 200, 900]), st.sampled_from([1, 6, 20]), st.sampled_from([1, 1, 4]), st.integers(-1000, 0)
)


class Traffic:
    def __init__(self, seed, habits, shares=(), **engine_settings):
        self.random = random.Random(seed)
        self.habits = dict(zip("abcd", habits, strict=False))
        self.terms = {tenant: Terms(share) for tenant, share in zip("abcd", shares, strict=False)}
        self.engine, _ = blank_engine(max_step_tokens=STEP_TOKENS, **engine_settings)
        self.engine.scheduler.schedule = self._schedule_and_count
        self.open = {}  # the unfinished choices of each request
        self.sent = 0
        self.computed = Counter()

    def send(self, tenant, length=None, priority=None):
        longest_prompt, longest_answer, most_choices, best_priority = self.habits[tenant]
        number = self.sent
        prompt = [1000 + number] * (length or self.random.randint(1, longest_prompt))
        choices = self.random.randint(1, most_choices)
        if priority is None:
            priority = best_priority + self.random.randrange(3)
        answer = self.random.randint(1, longest_answer)
        self.engine.add(
            request(number, prompt, answer, priority=priority, tenant=tenant, terms=self.terms.get(tenant), n=choices)
        )
        self.open[number] = set(range(choices))
        self.sent += 1
        return number

    def abort_some(self, spared=()):
        for number in self.random.sample(range(self.sent), 3):
            if number in self.open and number not in spared:
                self.engine.abort(Abort(number))
                del self.open[number]

    def step(self):
        for update in self.engine.step():
            if update.finish_reason:
                self.open[update.request].remove(update.choice)
                if not self.open[update.request]:
                    del self.open[update.request]

    def _schedule_and_count(self):
        batch = Scheduler.schedule(self.engine.scheduler)
        for sequence, chunk in batch.chunks.items():
            self.computed[sequence.request.tenant] += len(chunk.tokens)
        return batch


@settings(max_examples=8)
@given(SEEDS, st.lists(HABITS, min_size=2, max_size=4))
def test_busy_tenants_get_equal_shares_and_work_per_step_is_bounded(seed, habits):
    traffic = Traffic(seed, habits)
    for tenant in traffic.habits:
        for _ in range(2000):
            traffic.send(tenant)
    for step in range(100):
        traffic.abort_some()
        if step % 10:
            traffic.step()
        else:
            with counting_calls() as counter:
                traffic.step()
            assert counter.calls < 200 * STEP_TOKENS
    assert sum(traffic.computed.values()) == 100 * STEP_TOKENS
    equal = 100 * STEP_TOKENS / len(habits)
    assert all(abs(traffic.computed[tenant] - equal) < 0.1 * equal for tenant in traffic.habits), traffic.computed


@settings(max_examples=5)
@given(SEEDS, st.lists(HABITS, min_size=3, max_size=3), st.permutations([1, 2, 4]))
def test_shares_of_1_2_and_4_get_the_work_in_that_ratio(seed, habits, shares):
    traffic = Traffic(seed, habits, shares)
    for tenant in traffic.habits:
        for _ in range(1800):
            traffic.send(tenant)
    for _ in range(100):
        traffic.abort_some()
        traffic.step()
    assert sum(traffic.computed.values()) == 100 * STEP_TOKENS
    for tenant, share in zip(traffic.habits, shares, strict=True):
        assert abs(traffic.computed[tenant] / (100 * STEP_TOKENS * share / 7) - 1) < 0.1, traffic.computed


@settings(max_examples=8)
@given(SEEDS, HABITS, HABITS)
def test_an_idle_tenant_leaves_its_share_to_the_other_and_saves_nothing_up(seed, first, second):
    traffic = Traffic(seed, [first, second])
    for _ in range(3000):
        traffic.send("a")
    traffic.send("b")
    for _ in range(50):
        traffic.step()
    assert sum(traffic.computed.values()) == 50 * STEP_TOKENS
    traffic.computed.clear()
    for _ in range(2000):
        traffic.send("b")
    for _ in range(40):
        traffic.step()
    assert abs(traffic.computed["a"] - traffic.computed["b"]) <= 4 * STEP_TOKENS, traffic.computed


@settings(max_examples=12)
@given(SEEDS, st.lists(HABITS, min_size=1, max_size=3), st.sampled_from([2, 16, 256]), st.sampled_from([150, 100_000]))
def test_nothing_starves(seed, habits, slots, pages):
    """Each tenant's worst request is long and of the last priority, and better ones never stop coming."""
    traffic = Traffic(seed, habits, max_num_seqs=slots, page_count=pages)
    worst = {traffic.send(tenant, length=1500, priority=10) for tenant in traffic.habits}
    for tenant in traffic.habits:
        for _ in range(1000):
            traffic.send(tenant)
    for _ in range(3000):
        if not worst & traffic.open.keys():
            break
        for tenant in traffic.habits:
            traffic.send(tenant)
        while len(traffic.open) < 1000:
            traffic.send("a")
        traffic.abort_some(spared=worst)
        traffic.step()
    assert not worst & traffic.open.keys()
    assert len(traffic.open) > 500

    for number in list(traffic.open)[50:]:
        traffic.engine.abort(Abort(number))
        del traffic.open[number]
    for _ in range(20_000):
        if traffic.engine.idle:
            break
        traffic.step()
    stats = traffic.engine.stats()
    assert (traffic.open, stats.running, stats.waiting, stats.used_pages) == ({}, 0, 0, 0)
    traffic.engine.cache.check_invariants([])
