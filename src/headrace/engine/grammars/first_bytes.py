"""Questions about a mask, a bit for each token, that the tokens' first bytes answer."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NO_BYTE = -1  # of a token that is no text
_BITS_IN_WORD = 32  # a mask is whole words, with room for one token more than there are


class FirstBytes:
    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self.byte_tokens: dict[int, int] = {}  # the token that is just this byte
        first_bytes = [_NO_BYTE] * (_BITS_IN_WORD * (tokenizer.vocab_size // _BITS_IN_WORD + 1))
        ends = set(tokenizer.eos_tokens)
        with_brace = {}
        for token in range(tokenizer.vocab_size):
            text = tokenizer.decode_bytes([token])
            if not text or token in ends or tokenizer.is_special_token(token):
                continue
            first_bytes[token] = text[0]
            if len(text) == 1:
                self.byte_tokens[text[0]] = token
            if b"{" in text:
                with_brace[text] = token
        # Each token that only opens an object, with the one that also opens a key, if a third closes it at once.
        self.lone_braces = {
            with_brace[text]: with_brace[text + b'"']
            for text in (b"{", b" {")
            if {text, text + b'"', text + b"}"} <= with_brace.keys()
        }
        self.mask_bytes = len(first_bytes) // 8
        self._first_bytes = np.array(first_bytes, np.int16)
        self._other_starts: dict[bytes, NDArray[np.uint8]] = {}

    def forced_byte(self, mask: bytes) -> int | None:
        """The byte with which all the allowed tokens begin, if there is one and it is a token too."""
        bits = np.frombuffer(mask, np.uint8)
        at = int(bits.argmax())
        some_token = 8 * at + mask[at].bit_length() - 1
        byte = int(self._first_bytes[some_token])
        if byte not in self.byte_tokens or np.count_nonzero(bits & self._not_starting_with(bytes([byte]))):
            return None
        return byte

    def without(self, mask: bytes, first_bytes: bytes) -> bytes:
        """The mask, less the tokens that begin with one of these bytes."""
        return (np.frombuffer(mask, np.uint8) & self._not_starting_with(first_bytes)).tobytes()

    def _not_starting_with(self, first_bytes: bytes) -> NDArray[np.uint8]:
        if first_bytes not in self._other_starts:
            others = np.isin(self._first_bytes, list(first_bytes), invert=True)
            self._other_starts[first_bytes] = np.packbits(others, bitorder="little")
        return self._other_starts[first_bytes]
