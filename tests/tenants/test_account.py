"""Quotas a minute, on a clock that the test moves."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from headrace.errors import QuotaError
from headrace.tenants import Tenant
from headrace.tenants.account import Account


class Client:
    def __init__(self, **quotas):
        self.clock = SimpleNamespace(now=0.0)
        self.account = Account(lambda: self.clock.now)
        self.tenant = Tenant("a", **quotas)

    def ask(self, tokens_in=10, tokens_out=0):
        """The error, if it is refused."""
        bill = self.account.new_bill()
        try:
            with self.account.admit(self.tenant, bill, 4 * tokens_in):
                bill.add_input(tokens_in, 0)
                bill.add_output(tokens_out)
        except QuotaError as error:
            return error
        return None


def test_a_minutes_requests_may_come_at_once_and_retry_after_is_when_the_next_may():
    client = Client(requests_per_minute=6)
    assert not any(client.ask() for _ in range(6))
    error = client.ask()
    assert error.retry_after == 10
    assert error.headers == {
        "x-ratelimit-limit-requests": "6",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "1m0s",
    }
    client.clock.now = 9.5
    assert client.ask()
    client.clock.now = 10
    assert not client.ask()
    assert (client.account.usage.requests, client.account.usage.refusals) == (7, {"requests_per_minute": 2})


@pytest.mark.parametrize(("tokens_in", "tokens_out"), [(100, 0), (10, 300), (5000, 1)])
def test_over_an_hour_a_flood_gets_its_tokens_a_minute_whatever_its_requests_are_like(tokens_in, tokens_out):
    client = Client(tokens_per_minute=1000)
    client.clock.now = 86400  # a day without use saves nothing up
    for _ in range(3600):
        client.ask(tokens_in, tokens_out)
        client.clock.now += 1
    usage = client.account.usage
    assert 59_000 <= usage.input_tokens + usage.output_tokens <= 61_000 + tokens_in + tokens_out


def test_a_burst_is_held_to_the_quota_before_any_of_it_is_counted_and_costs_nothing_if_it_never_runs():
    client = Client(tokens_per_minute=1000)
    with ExitStack() as waiting:
        for _ in range(3):
            waiting.enter_context(client.account.admit(client.tenant, client.account.new_bill(), 4 * 300))
        assert client.ask(300)
    assert client.account.headers()["x-ratelimit-remaining-tokens"] == "1000"


def test_a_request_that_the_engine_refuses_is_not_held_against_the_quota():
    client = Client(requests_per_minute=1)
    bill = client.account.new_bill()
    with client.account.admit(client.tenant, bill, 0):
        bill.refuse("max_ttft")
    assert not client.ask()


def test_what_was_used_without_a_quota_is_not_owed_once_there_is_one():
    client = Client()
    client.account.new_bill().add_input(1_000_000, 0)
    client.tenant = Tenant("a", tokens_per_minute=1000)
    assert not client.ask()


def test_a_request_whose_client_leaves_before_its_first_token_is_held_against_the_quota():
    client = Client(requests_per_minute=1)
    bill = client.account.new_bill()
    with client.account.admit(client.tenant, bill, 0):
        bill.abort()
    assert client.ask()
