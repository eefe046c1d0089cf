"""Counts tokens where the server cannot be asked."""

import math
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from headrace.bench.job import BenchError
from headrace.checkpoints.locate import locate_tokenizer
from headrace.checkpoints.text_assets import load_text_assets

CountTokens = Callable[[str], int]

CHARACTERS_PER_TOKEN = 4  # in English


def estimate_tokens(text: str) -> int:
    """A character outside ASCII takes about one token in Chinese or Japanese, and half of one in Cyrillic."""
    ascii_characters = len(text.encode("ascii", errors="ignore"))
    further_bytes = len(text.encode(errors="replace")) - len(text)
    return math.ceil(ascii_characters / CHARACTERS_PER_TOKEN + further_bytes / 2)


class TokenCounter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def with_special_tokens(self, text: str) -> int:
        """With BOS and the like, as vLLM measures ShareGPT's turns."""
        return len(self._tokenizer.encode(text))


def token_counter(name: str) -> TokenCounter:
    """`name` is a model's folder, its tokenizer.json, a GGUF file or a name on the hub."""
    try:
        tokenizer = _load(name)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise BenchError(f"--tokenizer: cannot load {name}: {' '.join(str(error).split())[:200]}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return TokenCounter(tokenizer)


def _load(name: str) -> Tokenizer:
    if name.endswith(".json"):
        return Tokenizer.from_file(str(Path(name).expanduser()))
    return load_text_assets(locate_tokenizer(name)).tokenizer
