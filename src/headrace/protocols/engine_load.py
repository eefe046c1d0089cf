"""How busy an engine is, as far as the client that asks may know."""

from headrace.llm.async_llm import AsyncLLM
from headrace.tenants import current_tenant


def visible_load(llm: AsyncLLM) -> int:
    """The sequences that run or wait. Only the operator sees those of others: their coming and going times answers."""
    tenant = current_tenant.get()
    if tenant.is_operator:
        return llm.stats.running + llm.stats.waiting
    return llm.sequences_of(tenant.name)
