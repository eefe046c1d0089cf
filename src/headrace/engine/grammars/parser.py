"""llguidance's parser as we set it up, and its errors in words that say what to change."""

import re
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
    "schema too large": "it has too many parts, or too many combinations of them",
    "circular references": "a recursive `$ref` in it stands beside other keywords, or in an `allOf`",
    "stack level exceeded": "its `allOf`s or references are nested too deeply",
    "unknown field": "its x-guidance has an option that does not exist",
}
# What llguidance says of a schema is about its own inner forms, but for these parts.
_SCHEMA_KINDS = ("json", "json_object", "tools")
_CONTRADICTIONS = re.compile(r"property '.{1,60}?' is unsatisfiable|\w+ \(\S+\) is greater than [\w ]+ \(\S+\)")


class CompileError(ValueError):
    """In llguidance's words, which `explain` turns into ours."""


class TokenizerSpec(msgspec.Struct):
    json: str
    size: int
    eos_ids: list[int]
    added_ids: dict[str, int]


def load_tokenizer(spec: TokenizerSpec) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(spec.json, n_vocab=spec.size, eos_token=spec.eos_ids)


def compile_parser(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """Works without the GIL. Raises CompileError for a grammar that is wrong."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_MAX_OPEN_RULES, verbose_errors=False)
    parser = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    parser.consume_tokens([])  # notices a grammar that ends at once
    parser.compute_bitmask()  # the first mask is the slowest, and copies keep what it has worked out
    if parser.is_error():
        raise CompileError(parser.get_error())
    return parser


def explain(error: str, kind: str) -> str:
    first_line = error.partition("\n")[0]
    for words, explanation in _EXPLANATIONS.items():
        if words in first_line:
            return explanation
    if "Unsatisfiable" in error:
        return shorten(": ".join(["no value can fit its schema", *_CONTRADICTIONS.findall(error)]))
    if kind in _SCHEMA_KINDS:
        return "its keywords or whitespace pattern cannot be compiled together: simplify them"
    return shorten(error.replace("<non-verbose/>", ""))  # it points into the user's own grammar


def shorten(problem: str) -> str:
    return " ".join(problem[:_MESSAGE_CHARACTERS].split())
