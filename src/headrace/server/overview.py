"""What the page shows. Each engine describes itself, and the front adds what it knows of the tenants."""

import os
from pathlib import Path

import msgspec

from headrace.findings.evidence import Finding
from headrace.llm.async_llm import AsyncLLM
from headrace.printable import encodable
from headrace.tenants import Tenant
from headrace.tenants.usage import Usage


class EngineView(msgspec.Struct, kw_only=True):
    """Whatever other tenants' requests would move is None, except for an operator."""

    model: str
    is_loaded: bool = True
    description: str = ""
    context_length: int = 0
    kv_capacity_tokens: int = 0
    on_gpu: bool = False
    running: int = 0  # for a tenant, its waiting sequences too
    waiting: int | None = None
    kv_usage: float | None = None
    memory_bytes: int | None = None


class TenantView(msgspec.Struct):
    name: str
    usage: Usage
    first_tokens: int
    first_token_seconds: float  # summed


class Overview(msgspec.Struct, kw_only=True):
    tenant: str
    is_operator: bool
    engines: list[EngineView]
    tenants: list[TenantView]
    findings: list[Finding] | None  # only when asked for


def view_of(llm: AsyncLLM | None, name: str, tenant: Tenant) -> EngineView:
    name = encodable(name)
    if llm is None:
        return EngineView(model=name, is_loaded=False)
    view = EngineView(
        model=name,
        description=llm.info.description,
        context_length=llm.info.max_model_len,
        kv_capacity_tokens=llm.info.kv_capacity_tokens,
        on_gpu=llm.info.on_gpu,
        running=llm.stats.running if tenant.is_operator else llm.sequences_of(tenant.name),
    )
    if tenant.is_operator:
        view.waiting = llm.metrics.waiting
        view.kv_usage = llm.metrics.kv_usage
        view.memory_bytes = _resident_bytes(llm.pid)
    return view


def _resident_bytes(pid: int) -> int | None:
    try:
        _, pages, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except OSError:  # it has ended, or this is not Linux
        return None
    return int(pages) * os.sysconf("SC_PAGE_SIZE")
