"""A step on its way to the ranks. Only rank 0 samples, so only it gets the draws, and of a history just what is new."""

import pickle
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from headrace.backends.interface import Chunk, Draw, Drawn, PageCopy
from headrace.models.blocks import Vector
from headrace.sampling import SamplingParams

ADAPTER_FOLLOWS = b""  # in place of a step: the next message is a place and a path, and every rank answers it

_UNREAD_PARAMS = SamplingParams()
_OTHER_FIELDS = attrgetter(*(field.name for field in fields(Chunk)[4:]))


class Growth(NamedTuple):
    """What a history has gained since the last step."""

    key: int
    known: int  # leading tokens that rank 0 has
    tokens: list[int]


class StepMessage(NamedTuple):
    copies: Sequence[PageCopy]
    chunks: list[tuple[Any, ...]]  # tokens, start, pages, the positions of the draws, and the other fields
    draws: list[Draw] | None = None  # with no history
    growths: dict[int, Growth] | None = None  # by the index of the draw


class Answer(NamedTuple):
    """From rank 0."""

    drawn: list[Drawn]
    hidden_states: Vector | None  # if a chunk asked for some


class StepWriter:
    def __init__(self) -> None:
        # By id, the histories of the last step, and their lengths then. Holding them keeps their ids from being reused.
        self._sent: dict[int, tuple[list[int], int]] = {}

    def write(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> tuple[bytes, bytes]:
        """The message for rank 0, and the one for the others."""
        draws = [draw for chunk in chunks for draw in chunk.draws]
        sent: dict[int, tuple[list[int], int]] = {}
        growths = {}
        for index, draw in enumerate(draws):
            if draw.given is None and draw.reads_history:
                key = id(draw.history)
                _, known = sent.get(key) or self._sent.get(key) or (None, 0)
                growths[index] = Growth(key, known, draw.history[known:])
                sent[key] = (draw.history, len(draw.history))
        work = [
            (chunk.tokens, chunk.start, chunk.pages, [draw.position for draw in chunk.draws], _OTHER_FIELDS(chunk))
            for chunk in chunks
        ]
        first = pickle.dumps(StepMessage(copies, work, [replace(draw, history=[]) for draw in draws], growths))
        others = pickle.dumps(StepMessage(copies, work))
        self._sent = sent
        return first, others


class StepReader:
    def __init__(self) -> None:
        self._histories: dict[int, list[int]] = {}

    def read(self, data: bytes) -> tuple[Sequence[PageCopy], list[Chunk]]:
        message: StepMessage = pickle.loads(data)
        draws = message.draws
        if draws is None:
            draws = [Draw(_UNREAD_PARAMS, 0, [], at, 0) for *_, positions, _ in message.chunks for at in positions]
        self._restore_histories(draws, message.growths or {})
        remaining = iter(draws)
        chunks = [
            Chunk(tokens, start, pages, list(islice(remaining, len(positions))), *rest)
            for tokens, start, pages, positions, rest in message.chunks
        ]
        return message.copies, chunks

    def _restore_histories(self, draws: list[Draw], growths: dict[int, Growth]) -> None:
        histories: dict[int, list[int]] = {}
        for index, (key, known, tokens) in growths.items():
            if key not in histories:
                histories[key] = self._histories[key] if known else []
            histories[key] += tokens
            draws[index].history = histories[key]
        self._histories = histories
