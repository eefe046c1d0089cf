"""What layers remember that do not keep every token: the pages of a window, or a recurrent state.

The radix tree stays the only index. But a prefix whose pages are cached may lack this part, and then a sequence goes on
from an earlier place that has it.
"""

from collections.abc import Collection
from typing import Protocol

from headrace.backends.interface import PageCopy
from headrace.engine.page_tree import Match, Node, PageTable, Pin


class PartialMemory(Protocol):
    """The prefix cache calls each method beside its own of that name."""

    lost_snapshots: int  # how often it had to give up what a later sequence might have gone on from

    @property
    def usage(self) -> float:
        """The share that running sequences hold of what they may."""

    def resumable(self, match: Match, tokens: list[int]) -> int:
        """The last place within the match that a sequence can go on from. The start, and a pin's end, always are."""

    def can_attach(self, match: Match, tokens: list[int], running: int) -> bool:
        """Whether there is room for one more sequence beside that many."""

    def attach(self, table: PageTable, tokens: list[int], match: Match) -> None:
        """Hold what the match goes on from. The table has yet to get pages of its own."""

    def first_copies(self, table: PageTable, token_count: int) -> list[PageCopy]:
        """Follows `attach`, once the table has its own pages."""

    def can_extend(self, table: PageTable, token_count: int) -> bool: ...

    def extend(self, table: PageTable, token_count: int) -> None: ...

    def commit(self, table: PageTable, tokens: list[int]) -> None:
        """A step has brought the table up to `table.computed`."""

    def release(self, table: PageTable, tokens: list[int]) -> None:
        """The table still has its pages."""

    def forget(self, node: Node) -> None:
        """The node has left the tree."""

    def pin(self, pin: Pin, match: Match) -> None:
        """Keep for good what this match of the whole pin goes on from."""

    def unpin(self, pin: Pin) -> None: ...

    def has_room_for(self, token_count: int) -> bool:
        """Whether the pins leave enough for one sequence of that length."""

    def check_invariants(self, tables: Collection[PageTable], pins: Collection[Pin], nodes: Collection[Node]) -> None:
        """Assert that these, which are all that there are, and the free list account for everything once."""
