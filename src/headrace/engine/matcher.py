"""llguidance's matcher, and one rule that a JSON schema cannot state: a number ends after some digits.

Without it, a model that has begun to repeat digits would go on until its tokens are spent.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_DIGITS = 40  # in a row; more than a 128-bit integer has
_GOING_ON = tuple(bytes([byte]) for byte in b"0123456789.eE")


@dataclass(slots=True)
class Matcher:
    """Follows one sequence through its grammar."""

    parser: "LLMatcher"
    tokenizer: "LLTokenizer"
    is_json: bool
    digits: int = 0  # with which the output ends

    def copy(self) -> "Matcher":
        return replace(self, parser=self.parser.deep_copy())

    def consume(self, tokens: list[int]) -> None:
        self.parser.consume_tokens(tokens)
        if self.is_json:
            text = self.tokenizer.decode_bytes(tokens)
            rest = text.rstrip(b"0123456789")
            self.digits = len(text) - len(rest) + (0 if rest else self.digits)

    def allowed(self) -> bytes:
        """A bit for each token that may come next."""
        mask = self.parser.compute_bitmask()
        if self.digits < MAX_DIGITS or self.parser.validate_tokens(self.tokenizer.greedy_tokenize('"')):
            return mask  # where a quote may follow, the digits are part of a text
        ending = bytearray(mask)
        for token in (8 * at + bit for at, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1):
            if self.tokenizer.decode_bytes([token]).startswith(_GOING_ON):
                ending[token // 8] ^= 1 << token % 8
        return bytes(ending) if any(ending) else mask
