"""Helpers for reading what a server says of itself."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from headrace.tenants import Tenant
from headrace.tenants.roster import Member, Roster, hash_key

CHAT = {"model": "test", "messages": [{"role": "user", "content": "My locker code is 7294."}]}


def three_teams():
    """Each one's key is its name and "-key"."""
    tenants = [Tenant("ops", is_operator=True), Tenant("chat"), Tenant("bulk", requests_per_minute=2)]
    return Roster([Member(tenant, [hash_key(f"{tenant.name}-key")]) for tenant in tenants])


def call(server, path, body=None, tenant=None, method=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if tenant:
        headers["authorization"] = f"Bearer {tenant}-key"
    method = method or ("GET" if body is None else "POST")
    return httpx.request(method, server.url + path, json=body, headers=headers, timeout=60, verify=False)


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def total(page, name, **labels):
    return sum(each.value for each in samples(page) if each.name == name and labels.items() <= each.labels.items())
