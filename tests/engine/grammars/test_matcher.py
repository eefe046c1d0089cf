"""What a matcher bars beyond its grammar."""

import pytest

from headrace.engine.grammars.build import build_grammar
from headrace.engine.grammars.first_bytes import FirstBytes
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.grammars.parser import TokenizerSpec, compile_parser, load_tokenizer
from headrace.engine.grammars.source import GrammarSource
from tests.support.models.toy_tokenizers import EOS, byte_level

BRACES = ["{", '{"', "{}", " {", ' {"', " {}"]


def allowed_braces(source, written, pieces=BRACES):
    toy = byte_level(more_pieces=[piece.encode() for piece in pieces if piece != "{"])
    tokenizer = load_tokenizer(TokenizerSpec(toy.to_str(), toy.get_vocab_size(), [EOS], {}))
    parser = compile_parser(tokenizer, build_grammar(source, {}).text)
    matcher = Matcher(source, parser, tokenizer, FirstBytes(tokenizer))
    matcher.consume(tokenizer.tokenize_str(written))
    mask = int.from_bytes(matcher.allowed(), "little")
    return [piece for piece in pieces if mask >> tokenizer.greedy_tokenize(piece)[0] & 1]


@pytest.mark.parametrize(("written", "expected"), [("", ['{"', "{}"]), ('{"a":', [' {"', " {}"]), ('{"a": "b', BRACES)])
def test_any_object_opens_together_with_its_first_quote(written, expected):
    assert allowed_braces(GrammarSource("json_object", "true"), written) == expected


def test_a_lone_brace_stays_where_it_is_needed():
    assert "{" in allowed_braces(GrammarSource("json_object", "true", whitespace_pattern=r"\n?"), "")
    assert "{" in allowed_braces(GrammarSource("json_object", "true"), "", pieces=["{", '{"'])  # for an empty object
