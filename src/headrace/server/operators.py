"""Who may change which models the server has: an operator's key, or with no keys, someone at this machine."""

from collections.abc import Mapping

from headrace.protocols.failures import Failure
from headrace.server.browsers import is_from_this_machine
from headrace.tenants import SOLE_TENANT, Tenant

_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-", b"x-real-ip", b"x-envoy-", b"cf-connecting-ip")
_NEEDS_KEY = Failure(403, "changing the models needs the operator's key (the first --api-key, or see --tenants)")
_NEEDS_PRESENCE = Failure(
    403,
    "a server without keys changes its models only for a client on its own machine, "
    "which is neither a proxy nor another site's page: start it with --api-key to do so from elsewhere",
)


def objection_to_change(tenant: Tenant, client: str, headers: Mapping[bytes, bytes]) -> Failure | None:
    """`client` is the address that the request came from."""
    if tenant is not SOLE_TENANT:
        return None if tenant.is_operator else _NEEDS_KEY
    is_proxied = any(name.startswith(_PROXY_HEADERS) for name in headers)
    return None if is_from_this_machine(client, headers) and not is_proxied else _NEEDS_PRESENCE
