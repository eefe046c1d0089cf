"""On whose account a request runs. Its updates arrive outside its own task, so this is noted when it is added."""

from typing import NamedTuple

from headrace.engine.messages import Add, Pool
from headrace.metrics.recorder import Waits
from headrace.receipt import Receipt, current_receipt
from headrace.tenants.usage import Bill, current_bill


class Payer(NamedTuple):
    tenant: str
    bill: Bill
    receipt: Receipt | None
    bills_prompt: bool  # false if another request has brought the same prompt

    @classmethod
    def of_this_task(cls, tenant: str, bills_prompt: bool) -> "Payer":
        return cls(tenant, current_bill.get(), current_receipt.get(), bills_prompt)

    def note_first_token(self, request: Add | Pool, cached_tokens: int, waits: Waits) -> None:
        if self.bills_prompt:
            self.bill.add_input(request.prompt_tokens, cached_tokens)
        receipt = self.receipt
        if receipt and receipt.first_token_seconds is None:
            receipt.params = request.params if isinstance(request, Add) else None
            receipt.queue_seconds = waits.in_queue
            receipt.first_token_seconds = waits.for_first_token
