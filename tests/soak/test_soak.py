from collections import Counter
from copy import deepcopy

import pytest

from tests.soak.clients import DONE, Reply
from tests.soak.deployment import CAPPED, ENGINES, Model
from tests.soak.ledger import LOST, Excuses, Ledger
from tests.soak.plan import MIB, Plan
from tests.soak.routes import ROUTES, Question
from tests.soak.soak import soak
from tests.soak.traffic import Manner, Request

SHORT = Plan(
    rounds=2,
    round_requests=200,
    engines={"hybrid": ENGINES["hybrid"], "embedder": ENGINES["embedder"]._replace(has_classifier=False)},
    questions=3,
    streams=40,
    kv_bytes=2 * MIB,
    tokenized_prompts=0,
    allowed_growth=32 * MIB,
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return soak(tmp_path_factory.mktemp("soak"), SHORT)


def test_a_short_soak(report):
    report.check()


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda report: report.samples[-1].memory.update(front=1 << 40), "front grew"),
        (lambda report: report.samples[-1].memory.update(embedder=1 << 40), "embedder grew"),
        (lambda report: report.totals.update([("engine_restarts_total", "embedder")]), "nobody killed"),
        (lambda report: report.totals.update([("rejected_steps_total", "hybrid")]), "rejected a step"),
        (lambda report: setattr(report, "log", "Traceback (most recent call last):"), "traceback"),
        (lambda report: report.ledger.outcomes.pop(LOST), "never saw.*killed"),
        (lambda report: report.ledger.compared.pop("/v1/messages"), "never saw.*messages"),
        (lambda report: report.ledger.compared.pop(report.models[1]), "never saw.*adapter"),
        (lambda report: report.totals.pop(("num_preemptions_total", "hybrid")), "never saw.*preemptions"),
        (lambda report: report.kv_tokens.update(hybrid=1 << 30), "never saw.*full KV cache"),
        (lambda report: report.ledger.answers.update(dict.fromkeys(report.ledger.answers)), "never saw.*varied"),
        (lambda report: setattr(report, "most_open", 1), "never saw.*at once"),
    ],
)
def test_each_check_of_a_report_can_fail(report, spoil, complaint):
    spoilt = deepcopy(report)
    spoil(spoilt)
    with pytest.raises(AssertionError, match=complaint):
        spoilt.check()


def error(message):
    return {"error": {"message": message}}


PART, LAST = ({"choices": [{"text": "a", "finish_reason": reason}]} for reason in (None, "length"))
OVERLOAD = error("the server is overloaded")
CAP = error("rate limit reached")
DEATH = error("the engine's process was ended by signal 9")
STREAM = next(route for route in ROUTES if route.path == "/v1/completions" and route.streams)
GOOD = Request(STREAM, Model("m", "engine", "generate"), "tenant", {}, question=("completion", Question("m", "1")))
INVALID = GOOD._replace(manner=Manner.INVALID)
ANSWER = Reply(200, events=[PART, LAST, DONE], whole=True)


@pytest.fixture
def ledger():
    ledger = Ledger()
    ledger.learn(GOOD, ANSWER)
    ledger.enter(GOOD, ANSWER)
    return ledger


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([PART, PART, DONE], "not one ending"),
        ([LAST, LAST, DONE], "not one ending"),
        ([LAST, PART, DONE], "after the ending"),
        ([PART, LAST], "DONE. is missing"),
        ([PART, LAST, DONE, DONE], "after .DONE"),
        ([DONE], "no event"),
        ([PART, error("wrong"), DONE], "a good request failed"),
        ([PART, DEATH, DEATH, DONE], "after an error"),
        ([PART, PART, LAST, DONE], "another answer"),
        ([PART, DEATH, DONE], "with no cause"),
        ([OVERLOAD, DONE], "with no cause"),
        ([CAP, DONE], "with no cause"),
    ],
)
def test_the_ledger_sees_a_stream_that_ends_wrongly_or_says_something_else(ledger, events, complaint):
    ledger.excuses = Excuses(killed="another engine")
    with pytest.raises(AssertionError, match=complaint):
        ledger.enter(GOOD, Reply(200, events=events, whole=True))


@pytest.mark.parametrize(
    ("asked", "reply", "complaint"),
    [
        (GOOD, Reply(200, events=ANSWER.events), "cut short"),
        (GOOD, Reply(500, events=[PART, LAST], whole=True), "an error's status"),
        (GOOD, Reply(200, events=[PART, LAST, DEATH, DONE], whole=True), "an error after the ending"),
        (GOOD, Reply(200, events=[PART, OVERLOAD, DONE], whole=True), "refused after its first token"),
        (GOOD, Reply(503, events=[OVERLOAD], whole=True), "wrong status or head"),
        (GOOD._replace(tenant=CAPPED), Reply(503, {b"retry-after": b"1"}, [CAP], whole=True), "wrong status or head"),
        (INVALID, ANSWER, "was answered"),
        (INVALID, Reply(500, events=[error("wrong")], whole=True), "no plain 400"),
        (INVALID, Reply(400, events=[error("internal error")], whole=True), "the server's fault"),
    ],
)
def test_the_ledger_sees_a_failure_in_the_wrong_form(ledger, asked, reply, complaint):
    ledger.excuses = Excuses(killed="engine", is_crowded=True)
    with pytest.raises(AssertionError, match=complaint):
        ledger.enter(asked, reply)


@pytest.mark.parametrize("counted", [{"engine": 2, "tenant": 1}, {"engine": 1}, {"engine": 1, "tenant": 1, "other": 1}])
def test_the_ledger_sees_that_the_server_counted_otherwise(ledger, counted):
    with pytest.raises(AssertionError, match="count is off"):
        ledger.settle(Counter(counted))
