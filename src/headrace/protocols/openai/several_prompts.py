"""Hands a request's prompts to the engine. A batch is admitted or refused with its first prompt."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

from headrace.delivery.mailbox import Mailbox
from headrace.inputs.prompts import Prompt
from headrace.registry import Model
from headrace.sampling import SamplingParams
from headrace.tenants import current_tenant


async def add_batch(
    model: Model, batch_id: str, prompts: Sequence[Prompt], params: SamplingParams, priority: int, running: ExitStack
) -> list[Mailbox]:
    """Closing `running` aborts the prompts that have not finished."""

    async def add(position: int) -> Mailbox:
        mailbox = await model.llm.add_request(
            f"{batch_id}-{position}", prompts[position], params, priority=priority, refusable=position == 0
        )
        return running.enter_context(mailbox)

    if len(prompts) == 1:
        return [await add(0)]
    # One batch of a tenant at a time: the next is then judged with all of this one in the queue.
    async with model.view(_locks_by_tenant)[current_tenant.get().name]:
        first = await add(0)
        mailboxes = [first]
        for position in range(1, len(prompts)):
            await asyncio.sleep(0)  # a long batch must not stall other streams
            if not first.unfinished:
                await first.admitted()  # which raises if it was refused
            mailboxes.append(await add(position))
        return mailboxes


def _locks_by_tenant(model: Model) -> defaultdict[str, asyncio.Lock]:
    return defaultdict(asyncio.Lock)
