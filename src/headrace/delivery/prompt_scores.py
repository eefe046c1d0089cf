"""A prompt's log probabilities, which the engine sends all at once."""

import asyncio

from headrace.backends.interface import TokenLogprobs
from headrace.delivery.choice import position_logprobs
from headrace.outputs import PositionLogprobs
from headrace.text.vocabulary import Vocabulary

_POSITIONS_A_TURN = 128


class PromptScores:
    def __init__(self, prompt: list[int], scores: list[TokenLogprobs], vocabulary: Vocabulary) -> None:
        self._prompt = prompt
        self._unread = scores[::-1]  # from the prompt's last token to its second
        self._vocabulary = vocabulary
        self._positions: list[PositionLogprobs | None] = [None]

    async def prepare(self) -> None:
        """Do the work of `positions` in turns with the event loop's other tasks."""
        while len(self._unread) > _POSITIONS_A_TURN:
            self._read(_POSITIONS_A_TURN)
            await asyncio.sleep(0)

    def positions(self) -> list[PositionLogprobs | None]:
        self._read(len(self._unread))
        return self._positions

    def _read(self, count: int) -> None:
        for _ in range(count):
            token = self._prompt[len(self._positions)]
            self._positions.append(position_logprobs(token, self._unread.pop(), self._vocabulary))
