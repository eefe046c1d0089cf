"""Counts tokens where the server cannot be asked."""

import math
import os
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from headrace.bench.job import BenchError
from headrace.checkpoints.text_assets import load_text_assets

CountTokens = Callable[[str], int]

CHARACTERS_PER_TOKEN = 4  # in English


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


def token_counter(name: str) -> CountTokens:
    """`name` is a model's folder, its tokenizer.json, a GGUF file or a name on the hub."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        tokenizer = _load(name)
    except Exception as error:  # both libraries raise plain exceptions
        raise BenchError(f"--tokenizer: cannot load {name}: {' '.join(str(error).split())[:200]}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def _load(name: str) -> Tokenizer:
    path = Path(name).expanduser()
    if not path.exists():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(name, "tokenizer.json"))  # and not the weights
    if path.is_dir():
        path /= "tokenizer.json"
    return Tokenizer.from_file(str(path)) if path.suffix == ".json" else load_text_assets(path).tokenizer
