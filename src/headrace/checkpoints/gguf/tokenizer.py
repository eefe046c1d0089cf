"""Builds a tokenizer from the vocabulary in a GGUF file."""

from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headrace.checkpoints.files import validate
from headrace.errors import CheckpointError


class _Kind(IntEnum):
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
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    suppress_tokens: list[int] = []

    def token(self, token_id: int | None) -> str | None:
        return self.tokens[token_id] if token_id is not None and 0 <= token_id < len(self.tokens) else None


class _Family(NamedTuple):
    """What GGUF leaves out of a byte-level tokenizer, and names in `pre` instead."""

    patterns: list[str]  # applied in turn, to split text into pieces that merges do not cross
    whole_pieces: bool = False  # a piece that is a token skips the merges
    add_bos: bool = False
    nfc: bool = False


_GPT2_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT4 = _Family([_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES])
_LLAMA3 = _Family(_GPT4.patterns, whole_pieces=True, add_bos=True)
_STARCODER = _Family([r"\p{N}", _GPT2_PIECES])
_QWEN2 = _Family([_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES], nfc=True)
_TEKKEN = _Family([_CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES], whole_pieces=True, add_bos=True)
_FAMILIES = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _TEKKEN,
    "smollm": _STARCODER,
    "refact": _STARCODER,  # Granite 3
    "dbrx": _GPT4,  # Granite 4
    "gpt-2": _Family([_GPT2_PIECES]),
}


def read_vocabulary(metadata: dict[str, Any], path: Path) -> Vocabulary:
    prefix = "tokenizer.ggml."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if "tokens" not in keys:
        raise CheckpointError(f"{path} holds no tokenizer")
    if metadata.get("general.architecture") == "qwen2":
        keys.setdefault("pre", "qwen2")  # the first Qwen2 files are older than this key
    if keys.get("model") == "llama":
        keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | keys
    vocabulary = validate(keys, Vocabulary, path)

    # The output layer's spare rows have made-up tokens, which must stay outside the vocabulary.
    while vocabulary.tokens[-1:] == [f"[PAD{len(vocabulary.tokens) - 1}]"]:
        vocabulary.tokens.pop()
    return vocabulary


def build_tokenizer(vocabulary: Vocabulary, path: Path) -> Tokenizer:
    family = _FAMILIES.get(vocabulary.pre or "")
    if vocabulary.model != "llama" and (vocabulary.model != "gpt2" or family is None):
        raise CheckpointError(f"{path}: tokenizer {vocabulary.model!r} of kind {vocabulary.pre!r} is not supported")
    ids = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    try:
        if vocabulary.model == "gpt2" and family:
            tokenizer = _byte_level(vocabulary, ids, family)
            add_bos = family.add_bos
        else:
            tokenizer = _sentencepiece(vocabulary, ids)
            add_bos = True
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} has a damaged tokenizer: {error}") from None

    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _Kind.USER_DEFINED)
            for token, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=False)
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]
    )
    if vocabulary.add_bos_token is not None:
        add_bos = vocabulary.add_bos_token
    bos = vocabulary.bos_token_id if add_bos else None
    eos = vocabulary.eos_token_id if vocabulary.add_eos_token else None
    _surround(tokenizer, vocabulary, {"BOS": bos, "EOS": eos})
    return tokenizer


def _surround(tokenizer: Tokenizer, vocabulary: Vocabulary, ids: dict[str, int | None]) -> None:
    """Makes the tokenizer add those of BOS and EOS that have an id."""
    added = {
        name: {"id": name, "ids": [token_id], "tokens": [vocabulary.token(token_id)]}
        for name, token_id in ids.items()
        if vocabulary.token(token_id)
    }
    if added:
        template = " ".join(piece for piece in ("BOS", "$A", "EOS") if piece == "$A" or piece in added)
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=list(added.values()))


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int], family: _Family) -> Tokenizer:
    merges = [(left, right) for left, right in (merge.split(" ") for merge in vocabulary.merges)]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=family.whole_pieces))
    if family.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    """SentencePiece always makes the join whose result has the best score, so that order gives the merges."""
    scores = dict(zip(vocabulary.tokens, vocabulary.scores, strict=False))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[token])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = vocabulary.token(vocabulary.unknown_token_id)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.add_space_prefix:
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
