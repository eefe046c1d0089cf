"""Refuses a step's draws before the model runs: a recurrent state that has moved on cannot be moved back."""

from collections.abc import Sequence

from headrace.backends.interface import Chunk, Draw
from headrace.backends.torch.step_checks import check_ids


class DrawChecks:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        # By id, the histories of the last step, and their lengths then. Holding them keeps their ids from being reused.
        self._checked: dict[int, tuple[list[int], int]] = {}

    def check(self, chunks: Sequence[Chunk]) -> None:
        """Of a history, reads only what is new."""
        checked: dict[int, tuple[list[int], int]] = {}
        for chunk in chunks:
            for draw in chunk.draws:
                self._check_named_tokens(draw)
                if draw.given is None and draw.reads_history:
                    key = id(draw.history)
                    _, known = checked.get(key) or self._checked.get(key) or (None, 0)
                    check_ids("token", draw.history[known:], self._vocabulary)
                    checked[key] = (draw.history, len(draw.history))
        self._checked = checked

    def _check_named_tokens(self, draw: Draw) -> None:
        check_ids("token", draw.candidates, self._vocabulary)
        if draw.given is None:
            check_ids("token", draw.params.logit_bias or (), self._vocabulary)
        else:
            check_ids("token", [draw.given], self._vocabulary)
        if draw.logprobs is not None and draw.logprobs < 0:
            raise ValueError(f"a draw cannot report {draw.logprobs} alternatives")
