"""Writes under a schema's grammar with a toy tokenizer, and no engine."""

import json
import random

import numpy as np

from headrace.engine.grammars.build import build_grammar
from headrace.engine.grammars.parser import TokenizerSpec, compile_parser, load_tokenizer
from headrace.engine.grammars.source import GrammarSource
from tests.support.models.toy_tokenizers import EOS, byte_level

_TOY = byte_level()
TOKENIZER = load_tokenizer(TokenizerSpec(_TOY.to_str(), _TOY.get_vocab_size(), [EOS], {}))
_BYTES = [TOKENIZER.decode_bytes([token]) for token in range(TOKENIZER.vocab_size)]
_ENDINGS = (b'"', b"]", b"}", b",", b"@", b".")


class Writer:
    def __init__(self, schema, strict=True):
        grammar = build_grammar(GrammarSource("json", json.dumps(schema), strict=strict), {})
        self.unenforced = grammar.unenforced
        self._start = compile_parser(TOKENIZER, grammar.text)

    def can_write(self, value):
        parser = self._start.deep_copy()
        tokens = TOKENIZER.tokenize_str(json.dumps(value, ensure_ascii=False))
        return parser.try_consume_tokens(tokens) == len(tokens) and parser.is_accepting()

    def samples(self, count, favourites=_ENDINGS):
        """Texts of random tokens, with a leaning to some. Fails at a dead end."""
        return [self._sample(random.Random(seed), favourites) for seed in range(count)]

    def _sample(self, chance, favourites):
        parser = self._start.deep_copy()
        text = b""
        while not parser.is_stopped():
            bits = np.unpackbits(np.frombuffer(parser.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            assert not parser.is_error() and len(text) < 20_000, text
            favoured = [token for token in allowed if token == EOS or _BYTES[token] in favourites]
            token = chance.choice(favoured if favoured and chance.random() < 0.3 else allowed)
            if token == EOS:
                break
            parser.consume_token(token)
            text += _BYTES[token]
        assert not parser.is_error(), text
        return text.decode()
