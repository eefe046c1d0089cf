"""Where each token stands in a text, counted in characters. Part of a character stands where the character does."""

from collections.abc import Iterable, Iterator

from headrace.text.detokenizer import Detokenizer
from headrace.text.vocabulary import Vocabulary


def prompt_offsets(tokens: Iterable[int], text: str, vocabulary: Vocabulary) -> Iterator[int]:
    """`text` may lack what the tokenizer added to it: special tokens, and a space before a word."""
    detokenizer = Detokenizer(vocabulary, skip_special_tokens=False)
    offset = 0
    for token in tokens:
        yield offset + 1 if detokenizer.breaks_off(token) else offset
        piece = detokenizer.push(token)
        if not text.startswith(piece, offset):
            piece = "" if token in vocabulary.special_ids else piece.removeprefix(" ")
        offset = min(offset + len(piece), len(text))


class AnswerOffsets:
    """Follows the text of one answer, which may come in several parts."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._offset = 0

    def skip(self, text: str) -> None:
        self._offset += len(text)

    def push(self, token: int) -> int:
        offset = self._offset + 1 if self._detokenizer.breaks_off(token) else self._offset
        self._offset += len(self._detokenizer.push(token))
        return offset
