"""Mistral's own tokenizer file, which is the only one that some of its models have."""

from pathlib import Path
from typing import Annotated

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from headrace.checkpoints.files import read_text
from headrace.checkpoints.own_templates import own_template
from headrace.errors import CheckpointError

TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_VERSIONS_WITH_TEMPLATE = ("v11", "v13")


class _Config(msgspec.Struct):
    pattern: str
    version: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=100_000)]


class _Piece(msgspec.Struct):
    token_bytes: bytes


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _Config
    vocab: list[_Piece]  # by rank; the model knows only the first ones
    special_tokens: list[_Special]


def read_tekken(path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the chat templates that its version stands for."""
    try:
        tekken = msgspec.json.decode(read_text(path), type=_Tekken)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or of a kind that is not supported: {error}") from None
    try:
        tokenizer = _build(tekken)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is not a tokenizer: {error}") from None
    version = tekken.config.version
    if version not in _VERSIONS_WITH_TEMPLATE:
        return tokenizer, {}
    return tokenizer, {"default": own_template("mistral", is_version_11=version == "v11")}


def _build(tekken: _Tekken) -> Tokenizer:
    """Two pieces join if the result is a piece, and the lowest rank joins first."""
    config = tekken.config
    named = {special.rank: special.token_str for special in tekken.special_tokens}
    specials = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(config.default_num_special_tokens)]
    known = tekken.vocab[: config.default_vocab_size - len(specials)]
    letters = _letters_of_bytes()
    pieces = [piece.token_bytes.decode("latin-1").translate(letters) for piece in known]
    ids = {piece: token_id for token_id, piece in enumerate(pieces, len(specials))}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    ids |= {special: token_id for token_id, special in enumerate(specials)}

    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(config.pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(special, normalized=False) for special in specials])
    bos = TEKKEN_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos} $B", [(bos, ids[bos])])
    return tokenizer


def _letters_of_bytes() -> dict[int, str]:
    """For the bytes that byte-level BPE does not spell as themselves."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    unprintable = [byte for byte in range(0x100) if chr(byte) not in alphabet]
    return {byte: chr(0x100 + place) for place, byte in enumerate(unprintable)}
