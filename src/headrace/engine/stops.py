"""Where others are expected to go on from a prompt. A state or a window is kept there, and nowhere else on the way."""

from collections import Counter

from headrace.backends.interface import BackendInfo
from headrace.engine.backlog import Backlog
from headrace.engine.sequence import Sequence


class Stops:
    """To stop costs a sequence a step, and a snapshot takes a slot. So a place must save a page's worth of tokens."""

    def __init__(self, backlog: Backlog, info: BackendInfo) -> None:
        self._backlog = backlog
        self._least_saving = info.page_size
        self._are_needed = bool(info.state_count or info.window)
        self._cuts_chunks = bool(info.state_count)  # a state exists only at the end of a chunk

    def tokens_ahead(self, sequence: Sequence) -> int:
        """How many tokens its next chunk may have."""
        if self._are_needed:
            self._plan(sequence)
        if not self._cuts_chunks:
            return sequence.uncomputed
        table = sequence.table
        ahead = [stop - table.computed for stop in table.stops if stop > table.computed]
        return min([sequence.uncomputed, *ahead])

    def _plan(self, sequence: Sequence) -> None:
        """It is done again for each chunk, since requests keep coming."""
        table = sequence.table
        request = sequence.request
        table.stops.update(request.landmarks)
        # The queue knows a request by its first sequence.
        followers = self._backlog.forks(request) if sequence.choice == 0 else Counter()
        # Further choices, and a client that asks again, go on from where the choices part.
        followers[request.parting] += len(request.unmade) + 1
        previous = sequence.match.length
        for position in sorted(followers.keys() | table.stops):
            if position <= previous:
                continue
            is_worth_it = (position - previous) * followers[position] >= self._least_saving
            if position in table.stops or (is_worth_it and position > table.computed):
                table.stops.add(position)
                previous = position
