"""The requests in flight: hands them to the engine, and each step's tokens to their mailboxes."""

import itertools

from headrace.engine.messages import Abort, Add, Stats, Step
from headrace.errors import EngineDeadError, InvalidRequestError
from headrace.llm.link import EngineLink
from headrace.llm.mailbox import Mailbox
from headrace.llm.process import EngineProcess


class Dispatcher:
    def __init__(self, process: EngineProcess) -> None:
        self.link = EngineLink(process, self._deliver, self._fail_all)
        self.stats = Stats()
        self.mailboxes: dict[int, Mailbox] = {}  # by the engine's number for the request, which is never used again
        self.numbers: dict[str, int] = {}  # by the caller's id, which may be
        self.next_number = itertools.count().__next__

    def add(self, message: Add, mailbox: Mailbox) -> None:
        self.link.attach()
        if mailbox.request_id in self.numbers:
            raise InvalidRequestError(f"request_id {mailbox.request_id!r} is already running", "request_id")
        self.link.send(message)
        self.mailboxes[message.request] = mailbox
        self.numbers[mailbox.request_id] = message.request

    def abort(self, request_id: str) -> None:
        if (number := self.numbers.get(request_id)) is not None:
            self.link.send(Abort(number))
            self._forget(number).put_abort()

    def _deliver(self, step: Step) -> None:
        self.stats = step.stats
        for update in step.updates:
            mailbox = self.mailboxes.get(update.request)
            if mailbox is None:  # aborted since the step began
                continue
            if mailbox.put(update):
                self.link.send(Abort(update.request, update.choice))
            elif update.finish_reason == "error" and not mailbox.unfinished:
                self.link.send(Abort(update.request))  # its other choices
            if not mailbox.unfinished:
                self._forget(update.request)

    def _fail_all(self, death: EngineDeadError) -> None:
        for number in list(self.mailboxes):
            self._forget(number).fail(EngineDeadError(*death.args))

    def _forget(self, number: int) -> Mailbox:
        mailbox = self.mailboxes.pop(number)
        del self.numbers[mailbox.request_id]
        return mailbox
