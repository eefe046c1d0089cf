"""Token ids to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from headrace.text.vocabulary import Vocabulary

_LONGEST_TAIL = 3  # bytes of an unfinished character, and so tokens too


class Detokenizer:
    """Decodes what follows a prompt, so that the prompt's text and the pieces join to the text of all the ids."""

    __slots__ = ("_drop_space", "_skipped", "_tail", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = (), skip_special_tokens: bool = True) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._drop_space = vocabulary.drops_first_space and self._skipped.issuperset(prompt)
        ending = b"".join(vocabulary[token] for token in prompt[-_LONGEST_TAIL:])
        _, used = utf_8_decode(ending, "replace", False)
        self._tail = ending[used:]  # the bytes of a character that is not finished yet

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._skipped:
            return ""
        data = self._tail + self._vocabulary[token]
        if self._drop_space:
            data = data.removeprefix(b" ")
            self._drop_space = False
        text, used = utf_8_decode(data, "replace", False)
        self._tail = data[used:]
        return text

    def breaks_off(self, token: int) -> bool:
        """Whether the tokens so far end in part of a character, and this one does not go on with it."""
        if not self._tail or token in self._skipped:
            return False
        first_byte = self._vocabulary[token][:1]
        try:
            utf_8_decode(self._tail + first_byte, "strict", False)
        except UnicodeDecodeError:
            return True
        return False

    def finish(self) -> str:
        """U+FFFD if the last character was left unfinished."""
        return self._tail.decode(errors="replace")


def decode(tokens: Sequence[int], vocabulary: Vocabulary) -> str:
    """Special tokens are kept."""
    data = b"".join(map(vocabulary.__getitem__, tokens))
    if vocabulary.drops_first_space and tokens and vocabulary[tokens[0]].startswith(b" "):
        data = data[1:]
    return data.decode(errors="replace")
