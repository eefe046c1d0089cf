"""llguidance's parser as we set it up, and its errors in words that say what to change."""

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_OPEN_RULES = 4096  # each of the most tools that a request may have opens two
_MESSAGE_CHARACTERS = 400

_SIMPLER_PATTERNS = "simplify its regular expressions, or lower their counts and `maxLength`"
_FEWER_ALTERNATIVES = "give it fewer alternatives and optional properties, and make recursive rules left-recursive"
_EXPLANATIONS = {
    "Current row has": f"over {_MAX_OPEN_RULES:,} of its rules are open at one place: {_FEWER_ALTERNATIVES}",
    "Too many items": f"it passes the parser's limit of work for one token: {_FEWER_ALTERNATIVES}",
    "too many expressions": f"it passes the lexer's limit of work for one token: {_SIMPLER_PATTERNS}",
    "too many states": f"it passes the lexer's limit of states: {_SIMPLER_PATTERNS}",
    "lexer precomputation failed": f"it passes the lexer's limit of work: {_SIMPLER_PATTERNS}",
    "NoExtension": "it leads to a place where none of the model's tokens can follow",
}


class TokenizerSpec(msgspec.Struct):
    json: str
    size: int
    eos_ids: list[int]
    added_ids: dict[str, int]


def load_tokenizer(spec: TokenizerSpec) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(spec.json, n_vocab=spec.size, eos_token=spec.eos_ids)


def compile_parser(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """Works without the GIL. Raises ValueError for a grammar that is wrong."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_MAX_OPEN_RULES, verbose_errors=False)
    parser = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    parser.consume_tokens([])  # notices a grammar that ends at once
    parser.compute_bitmask()  # the first mask is the slowest, and copies keep what it has worked out
    if parser.is_error():
        raise ValueError(parser.get_error())
    return parser


def explain(error: str) -> str:
    first_line = error.partition("\n")[0]
    for words, explanation in _EXPLANATIONS.items():
        if words in first_line:
            return explanation
    return " ".join(error.replace("<non-verbose/>", "")[:_MESSAGE_CHARACTERS].split())
