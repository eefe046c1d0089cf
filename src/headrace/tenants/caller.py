"""Who has called. A gRPC stream carries many requests, and its key may be withdrawn while it is open."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from headrace.tenants import Tenant, current_tenant
from headrace.tenants.account import Account
from headrace.tenants.roster import Roster
from headrace.tenants.usage import current_bill


class Caller(NamedTuple):
    roster: Roster
    headers: Mapping[bytes, bytes]

    def tenant(self) -> Tenant | None:
        """Whose the key is now."""
        return self.roster.tenant_of(self.headers)

    @contextmanager
    def metered(self, request_bytes: int) -> Iterator[Account]:
        """One request of the current tenant, with a bill of its own. Raises QuotaError."""
        tenant = current_tenant.get()
        account = self.roster.accounts[tenant.name]
        bill = account.new_bill()
        current_bill.set(bill)
        with account.admit(tenant, bill, request_bytes):
            yield account


current_caller: ContextVar[Caller] = ContextVar("current_caller")
