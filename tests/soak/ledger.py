"""Judges each reply, and counts what the server must have counted too."""

from collections import Counter

from tests.soak.clients import DONE
from tests.soak.traffic import Manner

REFUSED = "refused as overload"
_OVERLOAD = "overloaded"  # gRPC's streams and FastChat have no status, so the message has to tell


class Ledger:
    def __init__(self):
        self.outcomes = Counter()
        self.admitted = 0  # choices that certainly reached the engine
        self.in_doubt = 0  # those whose client left too soon to know
        self.compared = 0  # answers that were held against an earlier one
        self._answers = {}

    def enter(self, request, reply):
        """Gives the outcome, or raises AssertionError for a reply that is not as it must be."""
        outcome = self._judge(request, reply)
        self.outcomes[outcome] += 1
        return outcome

    def _judge(self, request, reply):
        manner, route, events = request.manner, request.route, reply.events
        if manner in (Manner.LEAVES_UNSENT, Manner.LEAVES_UNANSWERED):
            self.in_doubt += request.choices if manner is Manner.LEAVES_UNANSWERED else 0
            return manner.value
        if route.path.startswith("/v1") and route.streams and reply.status == 200 and DONE in events:
            assert events.index(DONE) == len(events) - 1, "events after [DONE]"
        said = [route.read(event) for event in events if event != DONE]
        assert said, "no event"
        if manner is Manner.INVALID or any(each.error for each in said):
            return self._judge_error(request, reply, said)

        assert reply.status in (200, None)
        self.admitted += request.choices
        if manner in (Manner.READS, Manner.STALLS):
            assert reply.whole, "cut short"
            assert (DONE in events) == (route.path.startswith("/v1") and route.streams)
            assert sum(each.ends for each in said) == request.choices, "not one ending for each choice"
            assert said[-1].ends, "events after the ending"
        if request.question:
            text = said[-1].text if route.cumulative else "".join(each.text for each in said)
            self.compared += request.question in self._answers
            assert text == self._answers.setdefault(request.question, text), "another answer than before"
        return manner.value

    def _judge_error(self, request, reply, said):
        assert len(said) == 1 and said[0].error, "not just one error"
        has_status = reply.status is not None and not request.route.path.startswith("/worker")
        if _OVERLOAD in said[0].error:
            assert not has_status or (reply.status == 503 and b"retry-after" in reply.headers)
            return REFUSED
        assert request.manner is Manner.INVALID, "a good request failed"
        assert reply.whole, "cut short"
        assert not has_status or reply.status == 400
        assert "internal error" not in said[0].error
        return Manner.INVALID.value
