"""Builds a tokenizer from the vocabulary in a GGUF file."""

import base64
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headrace.checkpoints.gguf.splitting import SPLITTINGS
from headrace.checkpoints.gguf.vocabulary import Kind, Vocabulary
from headrace.checkpoints.wordpiece import wordpiece_tokenizer
from headrace.errors import CheckpointError

_SPACE = "▁"
_ADDED_KINDS = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
_GEMMA_TURN_TOKENS = ("<start_of_turn>", "<end_of_turn>")  # some files list them as ordinary tokens
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")

_Merges = list[tuple[str, str]]


def build_tokenizer(vocabulary: Vocabulary, architecture: object, path: Path) -> Tokenizer:
    build = _BUILDERS.get(vocabulary.model)
    if build is None or (vocabulary.model == "gpt2" and vocabulary.pre not in SPLITTINGS):
        raise CheckpointError(f"{path}: tokenizer {vocabulary.model!r} of kind {vocabulary.pre!r} is not supported")
    try:
        tokenizer = build(vocabulary)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} has a damaged tokenizer: {error}") from None
    tokenizer.add_tokens(_added_tokens(vocabulary, takes_spaces=architecture == "phi3" and vocabulary.model == "llama"))
    return tokenizer


def _added_tokens(vocabulary: Vocabulary, takes_spaces: bool) -> list[AddedToken]:
    """With `takes_spaces`, most swallow the space that follows them, for which GGUF has no key."""
    kinds = {
        token: kind
        for token, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=False)
        if kind in _ADDED_KINDS
    }
    kinds |= {token: Kind.CONTROL for token in _GEMMA_TURN_TOKENS if token in vocabulary.tokens}
    return [
        AddedToken(
            token,
            normalized=False,
            special=kind != Kind.USER_DEFINED,
            rstrip=takes_spaces and token not in _PHI3_KEEPS_SPACE_AFTER,
        )
        for token, kind in kinds.items()
    ]


def _byte_level(vocabulary: Vocabulary) -> Tokenizer:
    splitting = SPLITTINGS[vocabulary.pre or ""]
    model = models.BPE(_ids(vocabulary), _listed_merges(vocabulary), ignore_merges=splitting.whole_pieces)
    tokenizer = Tokenizer(model)
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _surround(tokenizer, vocabulary, usually_adds_bos=splitting.add_bos)
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    """SentencePiece always makes the join whose result has the best score, so that order gives the merges."""
    ids = _ids(vocabulary)
    scores = dict(zip(vocabulary.tokens, vocabulary.scores, strict=False))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[token])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    return _character_level(vocabulary, ids, merges)


def _sentencepiece_by_rank(vocabulary: Vocabulary) -> Tokenizer:
    return _character_level(vocabulary, _ids(vocabulary), _listed_merges(vocabulary))


def _character_level(vocabulary: Vocabulary, ids: dict[str, int], merges: _Merges) -> Tokenizer:
    unknown = vocabulary.token(vocabulary.unknown_token_id)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.add_space_prefix:
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    _surround(tokenizer, vocabulary)
    return tokenizer


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    scores = vocabulary.scores[: len(vocabulary.tokens)]
    pieces = list(zip(vocabulary.tokens, scores, strict=True))
    tokenizer = Tokenizer(models.Unigram(pieces, vocabulary.unknown_token_id, byte_fallback=False))
    if vocabulary.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(_character_map(vocabulary.precompiled_charsmap))
    scheme = "always" if vocabulary.add_space_prefix else "never"
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Metaspace(_SPACE, scheme)]
    if vocabulary.remove_extra_whitespaces and vocabulary.add_space_prefix:
        steps.insert(0, pre_tokenizers.WhitespaceSplit())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.Metaspace(_SPACE, scheme)
    _surround(tokenizer, vocabulary)
    return tokenizer


def _character_map(stored: list[int | str]) -> bytes:
    if isinstance(stored[0], str):
        return base64.b64decode("".join(map(str, stored)))
    return bytes(int(value) & 0xFF for value in stored)


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    """GGUF marks the start of a word, where BERT marks the rest of one."""
    added = {token_id for token_id, kind in enumerate(vocabulary.token_type) if kind in _ADDED_KINDS}
    tokens = [
        token if token_id in added else _mark_continuation(token) for token_id, token in enumerate(vocabulary.tokens)
    ]
    opening_id = vocabulary.bos_token_id if vocabulary.cls_token_id is None else vocabulary.cls_token_id
    lowercase = vocabulary.lowercase
    if lowercase is None:  # older files do not say
        lowercase = "A" not in tokens
    return wordpiece_tokenizer(
        tokens,
        unknown=vocabulary.token(vocabulary.unknown_token_id) or "[UNK]",
        opening=vocabulary.token(opening_id) or "[CLS]",
        separator=vocabulary.token(vocabulary.separator_token_id) or "[SEP]",
        lowercase=lowercase,
        strip_accents=vocabulary.strip_accents,
    )


def _mark_continuation(token: str) -> str:
    return token[1:] if token.startswith(_SPACE) else f"##{token}"


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(vocabulary.tokens)}


def _listed_merges(vocabulary: Vocabulary) -> _Merges:
    return [(left, right) for left, right in (merge.split(" ") for merge in vocabulary.merges)]


def _surround(tokenizer: Tokenizer, vocabulary: Vocabulary, usually_adds_bos: bool = False) -> None:
    """Makes the tokenizer add BOS and EOS where the file wants them. Two texts are joined as RoBERTa joins them."""
    add_bos = usually_adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    ids = {
        "BOS": vocabulary.bos_token_id if add_bos else None,
        "EOS": vocabulary.eos_token_id if vocabulary.add_eos_token else None,
    }
    added = {
        name: {"id": name, "ids": [token_id], "tokens": [vocabulary.token(token_id)]}
        for name, token_id in ids.items()
        if vocabulary.token(token_id)
    }

    def template(pieces: str) -> str:
        return " ".join(piece for piece in pieces.split() if piece.startswith("$") or piece in added)

    if added:
        single = template("BOS $A EOS")
        pair = template("BOS $A EOS EOS $B EOS")
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, list(added.values()))


_BUILDERS = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _sentencepiece_by_rank,
    "t5": _unigram,
    "bert": _wordpiece,
}
