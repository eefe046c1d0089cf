"""Refuses a step's arguments on the host. On a GPU, one index out of range would end the process."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from headrace.backends.interface import Chunk, PageCopy
from headrace.backends.memory import Pools
from headrace.backends.torch.tiles import PAGE_SIZE, pages_for


class RejectedStepError(ValueError):
    """An argument is wrong. Nothing has been written, so the ranks can go on to the next step."""


class Bounds(NamedTuple):
    """What a model and its caches have room for."""

    vocabulary: int
    positions: int | None  # if they are looked up in a table
    counts: Pools
    window: int | None  # of the window layers' pool
    max_draft: int
    is_causal: bool
    generates: bool


@contextmanager
def blaming_arguments() -> Iterator[None]:
    """For host code that reads a step's arguments, before anything is written."""
    try:
        yield
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise RejectedStepError(f"{type(error).__name__}: {error}") from error


def check_step(copies: Sequence[PageCopy], chunks: Sequence[Chunk], bounds: Bounds) -> None:
    """Reads only what every rank is sent, so all come to the same verdict."""
    for source, target, of_window in copies:
        check_ids("page", (source, target), bounds.counts.window_pages if of_window else bounds.counts.pages)
    for chunk in chunks:
        _check_rows(chunk, bounds)
        if bounds.is_causal:
            _check_memory(chunk, bounds)
        elif chunk.start:
            raise ValueError(f"this model reads whole inputs, so a chunk cannot start at {chunk.start}")


def check_ids(kind: str, ids: Collection[int], count: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= count):
        wrong = next(each for each in ids if not 0 <= each < count)
        raise IndexError(f"{kind} {wrong} is not from 0 to {count - 1}")


def _check_rows(chunk: Chunk, bounds: Bounds) -> None:
    count = len(chunk.tokens)
    end = chunk.start + count
    if not 0 <= chunk.start < end <= (bounds.positions or end):
        raise ValueError(f"a chunk cannot run from position {chunk.start} to {end}")
    check_ids("token", chunk.tokens, bounds.vocabulary)
    if not 0 <= chunk.drafted <= min(bounds.max_draft, count - 1):
        raise ValueError(f"a chunk of {count} tokens cannot have {chunk.drafted} drafted ones")
    if not 0 <= chunk.hidden_rows <= count:
        raise ValueError(f"a chunk of {count} tokens cannot give {chunk.hidden_rows} hidden states")
    if chunk.draws and not bounds.generates:
        raise ValueError("this model has no output layer to draw from")
    for draw in chunk.draws:
        if draw.position not in range(chunk.start + 1, end + 1):
            raise ValueError(f"a draw at {draw.position} is outside its chunk, from {chunk.start} to {end}")


def _check_memory(chunk: Chunk, bounds: Bounds) -> None:
    end = chunk.start + len(chunk.tokens)
    needed = pages_for(end)
    if len(chunk.pages) < needed:
        raise ValueError(f"{len(chunk.pages)} pages cannot hold {end} tokens")
    check_ids("page", chunk.pages, bounds.counts.pages)
    if bounds.window:
        if len(chunk.window_pages) < needed:
            raise ValueError(f"{len(chunk.window_pages)} window pages cannot hold {end} tokens")
        first_seen = max(chunk.start - bounds.window + 1, 0) // PAGE_SIZE
        check_ids("window page", chunk.window_pages[first_seen:needed], bounds.counts.window_pages)
    if bounds.counts.states:
        if chunk.states is None:
            raise ValueError("a chunk of this model needs slots for its recurrent state")
        check_ids("slot", [chunk.states.target], bounds.counts.states)
