"""The bytes that each token stands for."""

import json
import re
from typing import TYPE_CHECKING

from headrace.errors import CheckpointError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class Vocabulary(dict[int, bytes]):
    """Maps a token id to its bytes, for byte-level, SentencePiece and WordPiece tokenizers. Filled as it is used."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._texts: dict[int, str] = {}
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.added_ids: dict[str, int] = {added.content: token for token, added in self._added.items()}
        self.size: int = max(tokenizer.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)

        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": "none"}
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        self._byte_level = steps == {"ByteLevel"}
        self._byte_fallback = "ByteFallback" in steps
        self._word_pieces = steps == {"WordPiece"}
        if not (self._byte_level or self._word_pieces or steps <= _SENTENCEPIECE_STEPS):
            raise CheckpointError(f"the tokenizer's decoder ({', '.join(sorted(steps))}) is not supported")
        # SentencePiece puts a space before a text when it encodes, and takes it off again when it decodes.
        self.drops_first_space: bool = self._word_pieces or tokenizer.decoder.decode(["▁a"]) == "a"

    def __missing__(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            spelled = token not in self._added and all(character in _BYTE_OF for character in piece)
            data = bytes(map(_BYTE_OF.__getitem__, piece)) if spelled else piece.encode()
        elif self._word_pieces:
            data = (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        elif self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            data = bytes.fromhex(match[1])
        else:
            data = piece.replace("▁", " ").encode()
        self[token] = data
        return data

    def text(self, token: int) -> str:
        """The token on its own; part of a character shows as U+FFFD."""
        text = self._texts.get(token)
        if text is None:  # kept, so that the many log probabilities of one token share a string
            text = self._texts[token] = self[token].decode(errors="replace")
        return text
