"""Judges each reply, and counts what the server must have counted too."""

from collections import Counter
from typing import NamedTuple

from tests.soak.clients import DONE
from tests.soak.deployment import CAPPED
from tests.soak.traffic import LEAVING_A_STREAM, MOST_CHOICES, Manner

OVERLOADED = "refused as overload"
OVER_CAP = "refused by a tenant's cap"
LOST = "lost with a killed engine"
OUTCOMES = {*(manner.value for manner in Manner), OVERLOADED, OVER_CAP, LOST}

# gRPC's streams and FastChat have no status, so the message has to tell.
_WORDS = {OVERLOADED: "is overloaded", OVER_CAP: "rate limit reached", LOST: "the engine's process"}
_STATUSES = {OVERLOADED: 503, OVER_CAP: 429, LOST: 503}


class Excuses(NamedTuple):
    """For which a good request may fail, in one round."""

    killed: str | None = None  # an engine
    is_crowded: bool = False


class Ledger:
    def __init__(self):
        self.excuses = Excuses()
        self.answers = {}  # of the quiet run, by question
        self.outcomes = Counter()
        self.compared = Counter()  # answers that matched the quiet run's, by model and by route
        # Since the last `settle`: each engine's choices, and each tenant's requests that had a token.
        self._certain = Counter()
        self._in_doubt = Counter()

    def learn(self, request, reply):
        """Keeps an answer of the quiet run."""
        said = _read(request, reply)
        assert not said[-1].error, "a good request failed"
        self.answers[request.question] = _text(request, said)

    def enter(self, request, reply):
        """Raises AssertionError for a reply that is not as it must be. Gives what its last event said."""
        if request.manner in (Manner.LEAVES_UNSENT, Manner.LEAVES_UNANSWERED):
            self.outcomes[request.manner.value] += 1
            if request.manner is Manner.LEAVES_UNANSWERED:
                self._doubt(request)
            return None
        said = _read(request, reply)
        if said[-1].error:
            self.outcomes[self._judge_error(request, reply, said)] += 1
        else:
            self._judge_answer(request, reply, said)
            self.outcomes[request.manner.value] += 1
        return said[-1]

    def allow_own_request(self, engine):
        """One that the server makes by itself, as a classifier does when its encoder is loaded."""
        self._in_doubt[engine] += 1

    def settle(self, counted):
        """`counted` is the rise in the server's counters since the last call, by engine and by tenant."""
        for name in {*counted, *self._certain}:
            unexplained = counted[name] - self._certain[name]
            assert 0 <= unexplained <= self._in_doubt[name], f"for {name}, the server's count is off by {unexplained:+}"
        self._certain.clear()
        self._in_doubt.clear()

    def _judge_answer(self, request, reply, said):
        assert request.manner is not Manner.INVALID, "an invalid request was answered"
        assert reply.status in (200, None), "an answer with an error's status"
        if request.manner not in LEAVING_A_STREAM:
            assert sum(each.ends for each in said) == request.choices, "not one ending for each choice"
            assert said[-1].ends, "events after the ending"
        if request.question:
            assert _text(request, said) == self.answers[request.question], "another answer than in the quiet run"
            self.compared.update([request.model, request.route.path])
        self._certain[request.model.engine] += said[-1].forks or request.choices
        self._certain[request.tenant] += 1

    def _judge_error(self, request, reply, said):
        error = said[-1].error
        has_status = request.route.has_status
        outcome = next((outcome for outcome, words in _WORDS.items() if words in error), None)
        if outcome is None:
            assert request.manner is Manner.INVALID, "a good request failed"
            assert "internal error" not in error, "an invalid request was taken for the server's fault"
            assert len(said) == 1 and (reply.status == 400 or not has_status), "an invalid request got no plain 400"
            return Manner.INVALID.value

        is_excused = {
            OVERLOADED: self.excuses.is_crowded,
            OVER_CAP: request.tenant == CAPPED,
            LOST: request.model.engine == self.excuses.killed,
        }
        assert is_excused[outcome], f"{outcome}, with no cause"
        has_begun = request.route.streams and reply.status == 200
        if has_status and not has_begun:
            assert reply.status == _STATUSES[outcome] and b"retry-after" in reply.headers, "the wrong status or head"
        if outcome == LOST:
            assert sum(each.ends for each in said) < request.choices, "an error after the ending"
            self._doubt(request)
        else:
            assert not any(each.text or each.ends for each in said), "refused after its first token"
        return outcome

    def _doubt(self, request):
        self._in_doubt[request.model.engine] += MOST_CHOICES
        self._in_doubt[request.tenant] += 1


def _read(request, reply):
    events = reply.events
    if request.manner not in LEAVING_A_STREAM:
        assert reply.whole, "cut short"
        assert (DONE in events) == (request.route.ends_with_done and reply.status == 200), "[DONE] is missing or astray"
    assert DONE not in events[:-1], "events after [DONE]"
    said = [request.route.said(event) for event in events if event != DONE]
    assert said, "no event"
    assert not any(each.error for each in said[:-1]), "events after an error"
    return said


def _text(request, said):
    return said[-1].text if request.route.is_cumulative else "".join(each.text for each in said)
