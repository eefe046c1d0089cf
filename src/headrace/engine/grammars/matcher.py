"""Follows one sequence through its grammar. It runs on the engine's loop, so each call's work is bounded."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from headrace.engine.grammars.parser import explain
from headrace.engine.grammars.source import GrammarSource, cannot_constrain
from headrace.limits import MAX_GRAMMAR_SECONDS_PER_TOKEN

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from headrace.engine.grammars.first_bytes import FirstBytes

MAX_FORCED_BYTES = 128  # in one step

# A JSON schema cannot say that a number ends, and a model that has begun to repeat digits would never stop.
MAX_DIGITS = 40  # in a row; more than a 128-bit integer has
_DIGITS = b"0123456789"

_SPARE_SECONDS = 0.25  # a request may be this far over its time for each token
_TOO_SLOW = f"it takes over {MAX_GRAMMAR_SECONDS_PER_TOKEN * 1000:g} ms for each token: make it less ambiguous"


@dataclass(slots=True)
class Allowance:
    """The CPU time that the choices of one request may still spend in their grammar."""

    on_use: Callable[[float, bool], None] = lambda seconds, failed: None
    seconds: float = _SPARE_SECONDS

    def add_token(self) -> None:
        if self.seconds > 0:
            self.seconds = min(self.seconds + MAX_GRAMMAR_SECONDS_PER_TOKEN, _SPARE_SECONDS)

    def spend(self, seconds: float, failed: bool) -> None:
        self.seconds -= seconds
        self.on_use(seconds, failed)


@dataclass(slots=True)
class Matcher:
    source: GrammarSource
    _parser: "LLMatcher"
    _tokenizer: "LLTokenizer"
    _first_bytes: "FirstBytes"
    unenforced: tuple[str, ...] = ()  # the keywords of its schemas that the grammar leaves out
    _allowance: Allowance = field(default_factory=Allowance)
    _scouts_allowance: Allowance = field(default_factory=Allowance)
    _last_token: int | None = None
    _digits: int = 0  # with which the output ends
    # These two are of the present place, and are worked out when first asked for.
    _mask: bytes | None = None
    _forced: list[int] | None = None

    def copy(self) -> "Matcher":
        """For another choice of the same request."""
        return replace(self, _parser=self._parser.deep_copy())

    def for_request(self, allowance: Allowance) -> "Matcher":
        """One to make copies of, which is itself never advanced."""
        return replace(self, _allowance=allowance, _scouts_allowance=Allowance(allowance.on_use))

    def scout(self) -> "Matcher":
        """A copy to try guesses on. Its time is counted apart, since no guess may make a request fail."""
        return replace(self, _parser=self._parser.deep_copy(), _allowance=self._scouts_allowance)

    @property
    def has_ended(self) -> bool:
        """Whether only an end of sequence may follow."""
        return self._parser.is_stopped()

    @property
    def error(self) -> str | None:
        if self._parser.is_error():
            return cannot_constrain(self.source.kind, explain(self._parser.get_error(), self.source.kind))
        if self._allowance.seconds <= 0:
            return cannot_constrain(self.source.kind, _TOO_SLOW)
        return None

    def consume(self, tokens: list[int]) -> None:
        if not tokens:
            return
        began = time.thread_time()
        self._parser.consume_tokens(tokens)
        self._allowance.add_token()
        self._allowance.spend(time.thread_time() - began, self._parser.is_error())
        self._last_token = tokens[-1]
        self._mask = None
        self._forced = None
        if self._writes_json:
            text = self._tokenizer.decode_bytes(tokens)
            before_digits = text.rstrip(_DIGITS)
            if before_digits:
                self._digits = 0
            self._digits += len(text) - len(before_digits)

    def allowed(self) -> bytes:
        """A bit for each token that may come next."""
        mask = self._grammars_mask()
        if self.source.kind == "json_object" and not self.source.whitespace_pattern:
            mask = self._without_lone_braces(mask)
        if self._digits < MAX_DIGITS or self._parser.validate_tokens(self._tokenizer.greedy_tokenize('"')):
            return mask  # where a quote may follow, the digits are part of a text
        ending = self._first_bytes.without(mask, _DIGITS + b".eE")
        return ending if any(ending) else mask

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, or the first of them if there are many."""
        if self._forced is None:
            self._forced = self._look_ahead()
        return self._forced

    @property
    def _writes_json(self) -> bool:
        if self.source.kind == "grammar":
            return "%json" in self.source.text
        return self.source.kind not in ("regex", "choice")

    def _without_lone_braces(self, mask: bytes) -> bytes:
        """A model that writes `{` alone means a line break to follow. As none may, it has to write `{"` or `{}`.

        Otherwise it goes on from tokens that it has never seen side by side, and makes up keys such as "" or "./".
        """
        bits = bytearray(mask)
        for brace, with_quote in self._first_bytes.lone_braces.items():
            if bits[with_quote // 8] & (1 << with_quote % 8) and not self._is_within_text(brace):
                bits[brace // 8] &= ~(1 << brace % 8)
        return bytes(bits)

    def _is_within_text(self, brace: int) -> bool:
        with_space = [brace, *self._tokenizer.greedy_tokenize(" ")]
        return self._parser.validate_tokens(with_space) == len(with_space)

    def _grammars_mask(self) -> bytes:
        if self._mask is None:
            self._mask = self._compute_mask(self._parser)
        return self._mask

    def _compute_mask(self, parser: "LLMatcher") -> bytes:
        if self._allowance.seconds <= 0:  # the request fails at this draw, so any token will do
            return b"\xff" * self._first_bytes.mask_bytes
        began = time.thread_time()
        mask = parser.compute_bitmask()
        self._allowance.spend(time.thread_time() - began, parser.is_error())
        return mask

    def _look_ahead(self) -> list[int]:
        """Walk a copy of the parser forward for as long as only one byte can follow."""
        byte = self._first_bytes.forced_byte(self._grammars_mask())
        if byte is None:
            return []
        scout = self._parser.deep_copy()
        text = bytearray()
        while byte is not None and len(text) < MAX_FORCED_BYTES:
            text.append(byte)
            scout.consume_token(self._first_bytes.byte_tokens[byte])
            byte = self._first_bytes.forced_byte(self._compute_mask(scout))
        recent = [] if self._last_token is None else [self._last_token]
        # The last bytes are left to the model, since a token may join them to what follows.
        tokens, rest = self._tokenizer.tokenize_partial(bytes(text), recent_tokens=recent)
        if scout.is_stopped():
            tokens += self._tokenizer.tokenize_bytes(rest)
        return tokens[: self._parser.validate_tokens(tokens)]  # a tokenizer may change a text, or find markers in it
