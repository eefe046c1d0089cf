"""Small tokenizers of the two families, made for tests."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL_TOKENS = [
    "<unk>",
    "<s>",
    "</s>",
    "<|user|>",
    "<|assistant|>",
    "<|system|>",
    "<|a|>",
    "<|b|>",
    "<|c|>",
    "<|end|>",
]
BOS, EOS, END_OF_TURN = 1, 2, 9

# Tokens that a script can emit. The byte-level tokenizer has no merges, so a prompt takes one token a byte.
PIECES = [b" \xe9\xb9", b"ok", b" EN", b"ED now", b"ING", b"yes", b"##", b"#no", b"Hello", b" world", b"pass"]

_SHIFTED = bytes(byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable())


def spell(data):
    """Bytes as byte-level BPE writes them."""
    return "".join(chr(256 + _SHIFTED.index(byte) if byte in _SHIFTED else byte) for byte in data)


def byte_level(bos=False, more_pieces=()):
    pieces = [*(spell([byte]) for byte in range(256)), *map(spell, [*PIECES, *more_pieces])]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _finish(tokenizer, bos)


def sentencepiece(metaspace=False):
    """Laid out as Llama 2's, or with `metaspace` as Mistral's, which puts a space before the first text alone."""
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("p", "a"), ("s", "s"), ("pa", "ss"), ("▁", "a"), ("▁", "b")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _finish(tokenizer, bos=True)


def _numbered(pieces):
    return {piece: token for token, piece in enumerate([*SPECIAL_TOKENS, *pieces])}


def _finish(tokenizer, bos):
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL_TOKENS])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer
