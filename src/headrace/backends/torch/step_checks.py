"""Refuses a step's arguments on the host. On a GPU, one index out of range would end the process."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from headrace.backends.interface import Chunk, PageCopy
from headrace.backends.torch.batch import pages_for


class RejectedStepError(ValueError):
    """An argument is wrong. The ranks have made the same collectives, so they can go on to the next step."""


@contextmanager
def blaming_arguments() -> Iterator[None]:
    """For host code that reads a step's arguments, and makes no collective."""
    try:
        yield
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise RejectedStepError(f"{type(error).__name__}: {error}") from error


def check_step(copies: Sequence[PageCopy], chunks: Sequence[Chunk], vocabulary: int, page_count: int) -> None:
    """Reads only what every rank is sent, so all come to the same verdict."""
    check_ids("page", [page for copy in copies for page in copy], page_count)
    for chunk in chunks:
        end = chunk.start + len(chunk.tokens)
        if not 0 <= chunk.start < end:
            raise ValueError(f"a chunk cannot run from position {chunk.start} to {end}")
        if len(chunk.pages) < pages_for(end):
            raise ValueError(f"{len(chunk.pages)} pages cannot hold {end} tokens")
        check_ids("token", chunk.tokens, vocabulary)
        check_ids("page", chunk.pages, page_count)
        for draw in chunk.draws:
            if draw.position not in range(chunk.start + 1, end + 1):
                raise ValueError(f"a draw at {draw.position} is outside its chunk, from {chunk.start} to {end}")


def check_ids(kind: str, ids: Collection[int], count: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= count):
        wrong = next(each for each in ids if not 0 <= each < count)
        raise IndexError(f"{kind} {wrong} is not from 0 to {count - 1}")
