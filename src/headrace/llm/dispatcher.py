"""The requests in flight: hands them to the engine, and each step's tokens to their mailboxes."""

import itertools
import time

from headrace.engine.messages import Abort, Add, Stats, Step
from headrace.errors import EngineDeadError, InvalidRequestError
from headrace.llm.link import EngineLink
from headrace.llm.mailbox import Mailbox
from headrace.llm.process import EngineProcess
from headrace.metrics.recorder import Recorder


class Dispatcher:
    def __init__(self, process: EngineProcess, recorder: Recorder) -> None:
        self.link = EngineLink(process, self._deliver, self._fail_all)
        self.mailboxes: dict[int, Mailbox] = {}  # by the engine's number for the request, which is never used again
        self.numbers: dict[str, int] = {}  # by the caller's id, which may be
        self.next_number = itertools.count().__next__
        self._recorder = recorder
        self._unanswered: dict[int, Add] = {}  # the requests that have had no token yet

    @property
    def stats(self) -> Stats:
        return self._recorder.stats

    def add(self, message: Add, mailbox: Mailbox) -> None:
        self.link.attach()
        if mailbox.request_id in self.numbers:
            raise InvalidRequestError(f"request_id {mailbox.request_id!r} is already running", "request_id")
        self.link.send(message)
        self.mailboxes[message.request] = mailbox
        self.numbers[mailbox.request_id] = message.request
        self._unanswered[message.request] = message

    def abort(self, request_id: str) -> None:
        if (number := self.numbers.get(request_id)) is not None:
            self.link.send(Abort(number))
            self.mailboxes[number].put_abort()
            self._forget(number)

    def _deliver(self, step: Step) -> None:
        arrived = time.monotonic()
        tokens = streams = 0
        for update in step.updates:
            mailbox = self.mailboxes.get(update.request)
            if mailbox is None:  # aborted since the step began
                continue
            choice = mailbox.choices[update.choice]
            had = choice.length  # a choice takes no tokens after a stop string, and those are not counted
            if mailbox.put(update):
                self.link.send(Abort(update.request, update.choice))
            elif update.finish_reason == "error" and not mailbox.unfinished:
                self.link.send(Abort(update.request))  # its other choices
            tokens += choice.length - had
            if had:
                streams += 1
            elif choice.length and (request := self._unanswered.pop(update.request, None)):
                self._recorder.first_token(request, update.cached_tokens or 0, mailbox.metrics)
            if not mailbox.unfinished:
                self._forget(update.request)
        self._recorder.step(step.stats, tokens, streams, arrived)

    def _fail_all(self, death: EngineDeadError) -> None:
        for number, mailbox in list(self.mailboxes.items()):
            mailbox.fail(EngineDeadError(*death.args))
            self._forget(number)

    def _forget(self, number: int) -> None:
        mailbox = self.mailboxes.pop(number)
        del self.numbers[mailbox.request_id]
        self._unanswered.pop(number, None)
        reasons = [choice.finish_reason or "error" for choice in mailbox.choices]
        self._recorder.finish(reasons, [choice.length for choice in mailbox.choices], mailbox.metrics)
