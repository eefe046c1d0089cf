"""The vocabulary in a GGUF file, with what older converters and Ollama's leave out or get wrong put right."""

import re
from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec

from headrace.checkpoints.files import validate
from headrace.errors import CheckpointError

_PREFIX = "tokenizer.ggml."
_DEFAULTS: dict[str, dict[str, object]] = {
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True},
    "bert": {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
    "t5": {"unknown_token_id": 2, "eos_token_id": 1, "add_eos_token": True},
}

# For a file that names no `pre`: what its architecture always has, or else a token that marks a known vocabulary.
_PRE_OF_ARCHITECTURE = {
    **dict.fromkeys(["qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"], "qwen2"),
    **dict.fromkeys(["qwen35", "qwen35moe"], "qwen35"),
    **dict.fromkeys(["gpt-oss", "gptoss"], "gpt-4o"),
    **dict.fromkeys(["glm4", "glm4moe"], "glm4"),
    **dict.fromkeys(["lfm2", "lfm2moe"], "lfm2"),
    "gpt2": "gpt-2",
    "mistral3": "tekken",
    "smollm3": "smaug-bpe",
}
_PRE_OF_TOKEN = {
    (128006, "<|start_header_id|>"): "llama-bpe",
    (3, "[INST]"): "tekken",
    (199999, "<|endoftext|>"): "gpt-4o",
    (100257, "<|endoftext|>"): "dbrx",
    (1, "<fim_prefix>"): "refact",
}

# Few files list every end of generation, so these count by their text.
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),  # what follows the filled middle of a file
)
_GLM_END_TOKENS = ("<|user|>", "<|observation|>")  # it ends its turn by opening the next
_FILLER = re.compile(r"▁?\[PAD\d+\]")


class Kind(IntEnum):
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class Vocabulary(msgspec.Struct):
    """The keys under `tokenizer.ggml.`."""

    model: str
    tokens: list[str]
    pre: str | None = None
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eos_token_ids: list[int] = []  # Ollama's
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    cls_token_id: int | None = None
    separator_token_id: int | None = msgspec.field(default=None, name="seperator_token_id")
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    remove_extra_whitespaces: bool = False
    precompiled_charsmap: list[int | str] = []  # bytes; in Ollama's files, the letters of their base64
    lowercase: bool | None = msgspec.field(default=None, name="normalizer.lowercase")
    strip_accents: bool | None = msgspec.field(default=None, name="normalizer.strip_accents")
    suppress_tokens: list[int] = []

    def token(self, token_id: int | None) -> str | None:
        return self.tokens[token_id] if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def end_ids(self) -> frozenset[int]:
        named = [self.eos_token_id, self.eot_token_id, self.eom_token_id, *self.eos_token_ids]
        named += [self.fim_pad_token_id, self.fim_rep_token_id, self.fim_sep_token_id]
        return frozenset(end for end in named if end is not None) | frozenset(self._ends_by_text().values())

    def _ends_by_text(self) -> dict[str, int]:
        texts = {*_END_TOKENS, *(_GLM_END_TOKENS if self.pre in ("glm4", "chatglm-bpe") else ())}
        ends = {token: token_id for token_id, token in enumerate(self.tokens) if token in texts}
        if "<|return|>" in ends:  # in harmony, a reply is several messages, and this ends just one
            ends.pop("<|end|>", None)
        return ends


def read_vocabulary(metadata: dict[str, Any], path: Path) -> Vocabulary:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if "tokens" not in keys:
        raise CheckpointError(f"{path} holds no tokenizer")
    if keys.get("pre") == "gemma4" or keys.get("model") == "gemma4":
        keys |= {"model": "gemma4", "add_bos_token": True, "add_space_prefix": False}
    architecture = str(metadata.get("general.architecture"))
    if architecture.startswith("gemma"):  # Ollama's files do not say so
        keys.setdefault("add_space_prefix", False)
    vocabulary = validate(_DEFAULTS.get(str(keys.get("model")), {}) | keys, Vocabulary, path)

    if vocabulary.model == "gpt2" and vocabulary.pre in (None, "", "default"):
        vocabulary.pre = _known_pre(vocabulary, architecture) or vocabulary.pre

    # The output layer's spare rows have made-up tokens, which must stay outside the vocabulary.
    while vocabulary.tokens and _FILLER.fullmatch(vocabulary.tokens[-1]):
        vocabulary.tokens.pop()
    return vocabulary


def _known_pre(vocabulary: Vocabulary, architecture: str) -> str | None:
    if architecture in _PRE_OF_ARCHITECTURE:
        return _PRE_OF_ARCHITECTURE[architecture]
    return next((pre for (token_id, text), pre in _PRE_OF_TOKEN.items() if vocabulary.token(token_id) == text), None)
