"""BERT's tokenizer, which a list of tokens and a few settings describe whole."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


def wordpiece_tokenizer(
    tokens: list[str],
    *,
    unknown: str,
    opening: str,
    separator: str,
    lowercase: bool,
    strip_accents: bool | None = None,
    split_chinese: bool = True,
) -> Tokenizer:
    """A token that continues a word starts with `##`. `strip_accents` follows `lowercase` unless it is given."""
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    for token in (unknown, opening, separator):
        if token not in ids:
            raise ValueError(f"it lacks the token {token!r}")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=split_chinese, strip_accents=strip_accents, lowercase=lowercase
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((separator, ids[separator]), (opening, ids[opening]))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
