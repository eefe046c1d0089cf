"""One tenant's usage, and its quotas of requests and tokens a minute."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace.errors import QuotaError
from headrace.tenants import Tenant
from headrace.tenants.usage import Bill, Usage

_MINUTE = 60
_BYTES_PER_TOKEN = 4  # about what prose has


class Bucket:
    """Holds a minute's allowance, and fills again at an even rate. What is spent beyond it is owed."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.limit: int | None = None
        self.spent = 0.0
        self.reserved = 0  # for requests whose cost is not known yet

    def refill(self, seconds: float) -> None:
        if self.limit is None:
            self.spent = 0.0
        else:
            self.spent = max(0.0, self.spent - seconds * self.limit / _MINUTE)

    def seconds_until(self, wanted: int) -> float:
        """Until it holds that much, or is full."""
        if self.limit is None:
            return 0.0
        lacking = self.spent + self.reserved + min(wanted, self.limit) - self.limit
        return max(0.0, lacking * _MINUTE / self.limit)

    def headers(self) -> dict[str, str]:
        if self.limit is None:
            return {}
        remaining = max(0, math.floor(self.limit - self.spent - self.reserved))
        return {
            f"x-ratelimit-limit-{self.unit}": str(self.limit),
            f"x-ratelimit-remaining-{self.unit}": str(remaining),
            f"x-ratelimit-reset-{self.unit}": _duration(self.seconds_until(self.limit)),
        }


class Account:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.usage = Usage()
        self._clock = clock
        self._requests = Bucket("requests")
        self._tokens = Bucket("tokens")
        self._estimates: dict[Bill, int] = {}  # of the prompts that are not counted yet
        self._settled_tokens = 0
        self._settled_at: float | None = None

    def new_bill(self) -> Bill:
        return _ReservingBill(self.usage, self._release)

    @contextmanager
    def admit(self, tenant: Tenant, bill: Bill, request_bytes: int) -> Iterator[None]:
        """Hold a request to the quotas. Its size stands for its prompt until that is counted, so no burst gets by."""
        self._settle()
        self._requests.limit = tenant.requests_per_minute
        self._tokens.limit = tenant.tokens_per_minute
        estimate = max(1, min(request_bytes // _BYTES_PER_TOKEN, tenant.tokens_per_minute or 0))
        self._check(bill, estimate)
        self._requests.spent += 1
        self._tokens.reserved += estimate
        self._estimates[bill] = estimate
        try:
            yield
        finally:
            self._release(bill)
            reached_model = bill.input_tokens or bill.was_aborted
            if bill.refusal or not reached_model:
                self._requests.spent -= 1
            self._settle()

    def headers(self) -> dict[str, str]:
        """OpenAI's, for the quotas that the tenant has."""
        self._settle()
        return self._requests.headers() | self._tokens.headers()

    def _check(self, bill: Bill, estimate: int) -> None:
        waits = {self._requests: self._requests.seconds_until(1), self._tokens: self._tokens.seconds_until(estimate)}
        bucket = max(waits, key=waits.__getitem__)
        if not waits[bucket]:
            return
        quota = f"{bucket.unit}_per_minute"
        bill.refuse(quota)
        seconds = math.ceil(waits[bucket])
        message = f"rate limit reached: this key may use {bucket.limit} {bucket.unit} a minute ({quota})"
        raise QuotaError(f"{message}; try again in {seconds}s", seconds, self.headers())

    def _release(self, bill: Bill) -> None:
        if bill in self._estimates:
            self._settle()
            self._tokens.reserved -= self._estimates.pop(bill)

    def _settle(self) -> None:
        """Tokens reach the bucket here, not as they are made, which keeps the clock off their path."""
        now = self._clock()
        seconds = 0.0 if self._settled_at is None else now - self._settled_at
        tokens = self.usage.input_tokens + self.usage.output_tokens
        self._tokens.spent += tokens - self._settled_tokens
        self._requests.refill(seconds)
        self._tokens.refill(seconds)
        self._settled_tokens = tokens
        self._settled_at = now


class _ReservingBill(Bill):
    """Gives up its estimate once the real figure is in."""

    __slots__ = ("_release",)

    def __init__(self, total: Usage, release: Callable[[Bill], None]) -> None:
        super().__init__(total)
        self._release = release

    def add_input(self, tokens: int, cached: int) -> None:
        if tokens:
            self._release(self)
        super().add_input(tokens, cached)


def _duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s or 6m0s."""
    milliseconds = math.ceil(1000 * seconds)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, milliseconds = divmod(milliseconds, 1000 * _MINUTE)
    rest = f"{milliseconds / 1000:g}s"
    return f"{minutes}m{rest}" if minutes else rest
