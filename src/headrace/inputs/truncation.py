"""Keeping one end of a prompt, without tokenising what is thrown away."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.checks import check_integer

EXACT_CHARACTERS = 100_000  # up to here a text is tokenised whole, so the count of what was dropped is exact
_LEAST_CHARACTERS = 4096
_MARGIN_TOKENS = 256  # near a cut, the tokens may differ from those of the whole text


class Truncation(NamedTuple):
    keep: int  # -1 keeps what fits
    side: str = "left"  # the one that is cut
    room: int = 1  # for the answer, with -1

    def kept_tokens(self, max_model_len: int) -> int:
        keep = max(1, max_model_len - self.room) if self.keep == -1 else self.keep
        check_integer("truncate_prompt_tokens", keep, 1, max_model_len - 1)
        return keep


def encode_end(encode: Callable[[int, int], list[int]], length: int, keep: int, side: str) -> tuple[list[int], int]:
    """Enough ids for `keep` to be cut from, and an estimate of those in the rest of a text of this `length`.

    `encode` gives the ids of the text from one position to another.
    """
    wanted = keep + _MARGIN_TOKENS
    size = length if length <= EXACT_CHARACTERS else _LEAST_CHARACTERS
    while True:
        ids = encode(length - size, length) if side == "left" else encode(0, size)
        if size == length:
            return ids, 0
        if len(ids) >= wanted:
            return ids, len(ids) * (length - size) // size
        likely_size = size * wanted // max(1, len(ids))
        growth = min(max(likely_size * 5 // 4, 2 * size), 8 * size)  # bounded, as the rest may be denser
        size = min(length, growth)
