"""Who a request belongs to. The server turns a key into a tenant once, and every request carries it down."""

from contextvars import ContextVar
from typing import NamedTuple


class Tenant(NamedTuple):
    """Tenants share no cache and no diagnostics, and get equal shares of the engine."""

    name: str
    is_operator: bool = False  # may see the figures of the whole server


class CacheScope(NamedTuple):
    """Requests share pages of the KV cache only within one scope."""

    tenant: str = ""
    salt: str = ""


SOLE_TENANT = Tenant("", is_operator=True)  # everybody, where there are no keys
ANONYMOUS = Tenant("anonymous")  # whoever calls an open route without a key, where there are keys

current_tenant: ContextVar[Tenant] = ContextVar("current_tenant", default=SOLE_TENANT)
