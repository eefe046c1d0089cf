"""Where others are expected to go on from a prompt. A state or a window is kept there, and nowhere else on the way."""

from headrace.engine.backlog import Backlog
from headrace.engine.sequence import Sequence


class Stops:
    """To stop costs a sequence a step, and a snapshot takes a slot. So a place must save a page's worth of tokens."""

    def __init__(self, backlog: Backlog, page_size: int, cuts_chunks: bool) -> None:
        self._backlog = backlog
        self._least_saving = page_size
        self._cuts_chunks = cuts_chunks  # a state exists only at the end of a chunk

    def tokens_ahead(self, sequence: Sequence) -> int:
        """Bring its stops up to date with the queue, and say how many tokens its next chunk may have."""
        table = sequence.table
        table.stops.update(sequence.request.landmarks)
        followers = self._backlog.forks(sequence.request)
        # Further choices, and a client that asks again, go on from the last token.
        followers[sequence.reusable] += max(1, len(sequence.request.unmade) + 1)
        previous = sequence.match.length
        for position in sorted(followers.keys() | table.stops):
            if position <= previous:
                continue
            is_worth_it = (position - previous) * followers[position] >= self._least_saving
            if position in table.stops or (is_worth_it and position > table.computed):
                table.stops.add(position)
                previous = position
        if not self._cuts_chunks:
            return sequence.uncomputed
        ahead = [stop - table.computed for stop in table.stops if stop > table.computed]
        return min([sequence.uncomputed, *ahead])
