"""The engine's loop: read the front's messages, turn away what must be, compute a step, and report."""

from headrace.engine.channel import Channel
from headrace.engine.engine import Engine
from headrace.engine.grammars.compiler import GrammarCompiler
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.messages import (
    Abort,
    Add,
    LoadAdapter,
    Pool,
    Refused,
    SetPins,
    Stats,
    Step,
    ToEngine,
    Update,
    UseTokenizer,
)
from headrace.engine.turns import Turns

COMPILER_POLL_MILLISECONDS = 1


class Loop:
    def __init__(self, channel: Channel, engine: Engine, turns: Turns | None = None) -> None:
        """`turns` is for an engine that shares its cores with others."""
        self._channel = channel
        self._engine = engine
        self._turns = turns
        self._compiler = GrammarCompiler()
        self._admitted: list[int] = []
        self._unenforced: dict[int, tuple[str, ...]] = {}
        self._refusals: list[Refused] = []

    def run(self, messages: list[ToEngine]) -> None:
        """Begins with these messages, and goes on until the channel closes."""
        while True:
            self.turn(messages)
            if self._engine.idle:
                if self._turns:
                    self._turns.give_up()
                messages = self._channel.wait(COMPILER_POLL_MILLISECONDS if self._compiler.pending else None)
            else:
                messages = self._channel.receive()

    def turn(self, messages: list[ToEngine]) -> None:
        for message in messages:
            self._handle(message)
        self._refuse(self._engine.refuse_overdue())
        updates = self._take_grammars()
        has_news = bool(messages or updates or self._refusals)
        if self._refusals:  # these do not wait for the step
            self._channel.send(*self._refusals)
            self._refusals = []
        if not self._engine.idle:
            if self._turns:
                self._turns.take()
            updates += self._engine.step()
            has_news = True
        self._refuse(self._engine.refuse_surplus())
        if has_news:
            self._channel.send(*self._refusals, Step(updates, self._stats(), self._admitted, self._unenforced))
            self._refusals = []
            self._admitted = []
            self._unenforced = {}

    def _stats(self) -> Stats:
        stats = self._engine.stats()
        if self._turns:
            stats.turn_seconds = self._turns.waited_seconds
        return stats

    def _handle(self, message: ToEngine) -> None:
        match message:
            case Add() | Pool():
                self._add(message)
            case Abort():
                self._compiler.abort(message.request)
                self._engine.abort(message)
            case SetPins():
                self._engine.pin(message.prompts)
            case LoadAdapter():
                self._channel.send(self._engine.load_adapter(message))
            case UseTokenizer():
                self._compiler.start(message)

    def _add(self, spec: Add | Pool) -> None:
        refusals = self._engine.add(spec)
        self._refuse(refusals)
        if any(refusal.request == spec.request for refusal in refusals):
            return
        if isinstance(spec, Add) and spec.grammar is not None:
            self._compiler.add(spec)
        else:
            self._announce(spec.request)

    def _refuse(self, refusals: list[Refused]) -> None:
        for refusal in refusals:
            self._compiler.abort(refusal.request)
        self._refusals += refusals

    def _take_grammars(self) -> list[Update]:
        """Returns the last update of each request whose grammar did not compile."""
        if not self._compiler.pending:
            return []
        failures = self._compiler.hand_over(self._release)
        for failure in failures:
            self._engine.abort(Abort(failure.request))
        self._refusals += [failure for failure in failures if isinstance(failure, Refused)]
        return [failure for failure in failures if isinstance(failure, Update)]

    def _release(self, spec: Add, grammar: Matcher) -> None:
        self._engine.release(spec.request, grammar)
        if grammar.unenforced:
            self._unenforced[spec.request] = grammar.unenforced
        self._announce(spec.request)

    def _announce(self, request: int) -> None:
        if self._engine.is_safe(request):
            self._admitted.append(request)
