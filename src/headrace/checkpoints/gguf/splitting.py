"""What GGUF leaves out of a byte-level tokenizer, and names in `tokenizer.ggml.pre` instead."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: list[str]  # applied in turn, to split text into pieces that merges do not cross
    whole_pieces: bool = False  # a piece that is a token skips the merges
    add_bos: bool = False
    nfc: bool = False


_GPT2_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _spaces_or(*pieces: str) -> list[str]:
    return ["|".join([*pieces, r"\s*[\r\n]+|\s+(?!\S)|\s+"])]


_GPT4 = _spaces_or(_CONTRACTION, _WORD, _DIGITS, _SIGNS)
_LLAMA3 = Splitting(_GPT4, whole_pieces=True, add_bos=True)
_GLM4 = Splitting(_GPT4, whole_pieces=True)
_STARCODER = Splitting([_DIGIT, _GPT2_PIECES])
_QWEN2 = Splitting(_spaces_or(_CONTRACTION, _WORD, _DIGIT, _SIGNS), nfc=True)
_QWEN35 = _spaces_or(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = Splitting(_spaces_or(_CASED_WORD, _DIGIT, _SIGNS_AND_SLASHES), whole_pieces=True, add_bos=True)
_GPT4O = _spaces_or(f"(?:{_CASED_WORD}){_CONTRACTION}?", _DIGITS, _SIGNS_AND_SLASHES)

SPLITTINGS = {
    "chatglm-bpe": _GLM4,
    "dbrx": Splitting(_GPT4),  # Granite 4 and Phi-4
    "deepseek-r1-qwen": _QWEN2,
    "glm4": _GLM4,
    "gpt-2": Splitting([_GPT2_PIECES]),
    "gpt-4o": Splitting(_GPT4O, whole_pieces=True),  # gpt-oss and Phi-4-mini
    "lfm2": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "pixtral": _TEKKEN,  # the same vocabulary, from exports that gave it Llama 3's pattern by mistake
    "qwen2": _QWEN2,
    "qwen35": Splitting(_QWEN35, nfc=True),
    "refact": _STARCODER,  # Granite 3
    "roberta-bpe": Splitting([_GPT2_PIECES], add_bos=True),
    "smaug-bpe": Splitting(_GPT4, whole_pieces=True),  # SmolLM3
    "smollm": _STARCODER,
    "tekken": _TEKKEN,
}
