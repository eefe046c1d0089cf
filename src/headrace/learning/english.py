"""Which texts are English. When in doubt they are not, as the multilingual encoder reads English nearly as well."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from headrace.config import EngineConfig
from headrace.settings.model_path import locate_model
from headrace.settings.model_text import load_model_text

_WORD = re.compile(r"[^\W\d_]+")
_COMMON_IDS = 20_000  # the vocabulary is in order of frequency, and further down it has other languages' words
_KNOWN_SHARE = 0.75  # of the words
_ASCII_SHARE = 0.95  # of the examples
_ONLY_ENGLISH = frozenset({"the", "what", "why", "how", "where", "when", "you", "your", "with", "this", "please"})
_CHARACTERS_READ = 2000


@dataclass(frozen=True)
class English:
    words: frozenset[str]

    def reads(self, text: str) -> bool:
        words = _words(text)
        is_telling = not _ONLY_ENGLISH.isdisjoint(words)
        return _are_ascii(words) and (is_telling or self.knows_most(words))

    def knows_most(self, words: Sequence[str], share: float = _KNOWN_SHARE) -> bool:
        return sum(word in self.words for word in words) >= share * len(words)


def english_of(texts: Sequence[str], encoder: EngineConfig) -> English | None:
    """Blocks. None unless the texts are English by the vocabulary of `encoder`. Their own words then count too."""
    in_ascii = [words for words in map(_words, texts) if _are_ascii(words)]
    if len(in_ascii) < _ASCII_SHARE * len(texts):
        return None
    vocabulary = load_model_text(locate_model(encoder), encoder, None).tokenizer.get_vocab()
    common = English(frozenset(word for word, token in vocabulary.items() if token < _COMMON_IDS))
    own = [word for words in in_ascii for word in words]
    if not common.knows_most(own):
        return None
    from_english_texts = (word for words in in_ascii if common.knows_most(words, 0.5) for word in words)
    return English(common.words.union(from_english_texts))


def _words(text: str) -> list[str]:
    return _WORD.findall(text[:_CHARACTERS_READ].lower())


def _are_ascii(words: Iterable[str]) -> bool:
    return all(map(str.isascii, words))
