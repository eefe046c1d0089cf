import pytest

from tests.soak.clients import DONE, Reply
from tests.soak.ledger import Ledger
from tests.soak.routes import ROUTES
from tests.soak.soak import Plan, check, soak, write_model
from tests.soak.traffic import Manner, Request


def test_a_short_soak(tmp_path):
    plan = Plan(rounds=4, round_requests=200, streams=64, kv_bytes=2 << 20, allowed_growth=32 << 20)
    check(soak(write_model(tmp_path), plan), plan)


PART, LAST = ({"choices": [{"text": "a", "finish_reason": reason}]} for reason in (None, "length"))


@pytest.mark.parametrize(
    "events",
    [
        [PART, PART, DONE],
        [LAST, LAST, DONE],
        [LAST, PART, DONE],
        [PART, LAST],
        [PART, LAST, DONE, DONE],
        [PART, LAST, {"error": {"message": "and an error"}}, DONE],
        [PART, PART, LAST, DONE],
    ],
)
def test_the_ledger_sees_a_stream_that_ends_wrongly_or_says_something_else(events):
    route = next(route for route in ROUTES if route.path == "/v1/completions" and route.streams)
    ledger, request = Ledger(), Request(route, {}, Manner.READS, question=("the same",))
    ledger.enter(request, Reply(200, events=[PART, LAST, DONE], whole=True))
    with pytest.raises(AssertionError):
        ledger.enter(request, Reply(200, events=events, whole=True))
