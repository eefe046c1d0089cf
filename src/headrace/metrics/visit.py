"""One request from a client, from its arrival until it is reported to the metrics, the access log and the traces."""

import re
import secrets
import time
from collections.abc import Callable, Mapping

from headrace.metrics.traffic import TRAFFIC
from headrace.receipt import Receipt, current_receipt
from headrace.tenants import current_tenant
from headrace.tenants.usage import Bill, current_bill

CLIENT_LEFT = 499  # nginx's status for it

_REQUEST_ID = re.compile(rb"[ -~]{1,256}")

# Those of the whole process, as a logger's handlers are.
reporters: list[Callable[["Visit"], None]] = [TRAFFIC.count]


class Visit:
    """Within its `with` block, its receipt is the current one."""

    def __init__(self, method: str, route: str, client: str, headers: Mapping[bytes, bytes]) -> None:
        self.method = method
        self.route = route  # a pattern, since a path is the client's own text
        self.client = client  # its address
        self.headers = headers
        self.receipt = Receipt(_request_id(headers))
        self.bill = Bill()
        self.began = time.time()
        self.status = CLIENT_LEFT  # until the reply's end has been sent
        self.tenant = ""
        self.seconds = 0.0

    def __enter__(self) -> "Visit":
        self._started = time.monotonic()
        current_receipt.set(self.receipt)
        current_bill.set(self.bill)  # until the request is metered, which gives it its own
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.seconds = time.monotonic() - self._started
        self.tenant = current_tenant.get().label
        self.bill = current_bill.get()
        if isinstance(error, Exception):
            self.status = 500
        elif self.receipt.failure_status:
            self.status = self.receipt.failure_status
        for report in reporters:
            report(self)


def _request_id(headers: Mapping[bytes, bytes]) -> str:
    """The client's own, if it is fit to repeat."""
    given = headers.get(b"x-request-id", b"").strip()
    return given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
