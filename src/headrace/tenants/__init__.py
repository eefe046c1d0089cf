"""Who a request belongs to. The server turns a key into a tenant once, and every request carries it down."""

from contextvars import ContextVar
from typing import NamedTuple

from headrace.errors import InvalidRequestError


class Terms(NamedTuple):
    """A tenant's part of an engine. None is no cap."""

    share: float = 1.0
    max_running: int | None = None
    max_waiting: int | None = None


class Tenant(NamedTuple):
    """Tenants share no cache and no diagnostics."""

    name: str
    is_operator: bool = False  # may see the figures of the whole server
    terms: Terms = Terms()
    priorities: tuple[int, int] | None = None  # the lowest number that it may ask for, and the highest
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    @property
    def label(self) -> str:
        return label_of(self.name)

    @property
    def has_quota(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute)

    def priority_for(self, asked: int) -> int:
        """0 is what a request has that asks for none, so it stands for the nearest that is allowed."""
        if self.priorities is None:
            return asked
        lowest, highest = self.priorities
        nearest = min(max(asked, lowest), highest)
        if asked not in (nearest, 0):
            raise InvalidRequestError(f"priority must be from {lowest} to {highest} for this key", "priority")
        return nearest


def label_of(name: str) -> str:
    """A tenant's name as people see it. What follows an @ only keeps caches apart."""
    return name.partition("@")[0] or "default"


class CacheScope(NamedTuple):
    """Requests share pages of the KV cache only within one scope."""

    tenant: str = ""
    salt: str = ""
    adapter: str = ""  # the digest of its contents


SOLE_TENANT = Tenant("", is_operator=True)  # everybody, where there are no keys
ANONYMOUS = Tenant("anonymous")  # whoever calls an open route without a key, where there are keys

current_tenant: ContextVar[Tenant] = ContextVar("current_tenant", default=SOLE_TENANT)
