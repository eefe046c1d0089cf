"""What the scheduler runs: tokens, and a count of those computed. Each is a `Generation` or a `PooledInput`."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from headrace.backends.interface import Chunk
from headrace.engine.answers import Answers
from headrace.engine.messages import Update
from headrace.engine.page_tree import Match, PageTable
from headrace.engine.request import Request


class Order(NamedTuple):
    """Within a tenant, lower runs sooner and is preempted later."""

    priority: int
    arrival: int
    choice: int


class Sequence(ABC):
    def __init__(self, request: Request, choice: int, tokens: list[int]) -> None:
        self.request = request
        self.choice = choice
        self.order = Order(*request.order, choice)
        self.tokens = tokens
        self.table = PageTable(request.spec.scope)
        self.match = Match()  # the latest look-up, while it waits
        self.is_whole = False  # if so, one chunk must hold all its tokens
        self.tokens_behind = 0  # of other sequences, that its request's answer has to wait for
        self.accepted = 0  # how many drafted tokens of its last chunk were right
        self.is_finished = False

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    @abstractmethod
    def reusable(self) -> int:
        """How many leading tokens may come from the cache: those whose results nobody is waiting for."""

    def start(self) -> None:
        """It has been given its pages, for the first time or after preemption."""
        self.request.start(self.match.length)

    @abstractmethod
    def next_chunk(self, count: int) -> Chunk: ...

    @abstractmethod
    def accept(self, chunk: Chunk, answers: Answers) -> Update | None:
        """Take what the chunk asked for. None if there is nothing to report yet."""

    def fail(self, error: str, param: str | None = None) -> Update:
        self.is_finished = True
        return Update(self.request.number, self.choice, [], "error", error=error, param=param)
