"""How a request's tokens are chosen, and when it ends."""

import enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from headrace.checks import (
    INT32_MAX,
    check_count,
    check_fields,
    check_integer,
    check_json,
    check_type,
    number,
    whole_number,
    wrong_value,
)
from headrace.errors import InvalidRequestError
from headrace.limits import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_LENGTH,
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_CHOICES,
    MAX_LISTED_TOKENS,
    MAX_PATTERN_TOKENS,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)
from headrace.token_rules import TokenRules

Count = Annotated[int, whole_number(0)]
TokenIds = Annotated[list[Count], Meta(description="a list of token ids")]
LogitBias = Annotated[
    dict[Count, Annotated[float, number(-100, 100)]], Meta(description="a map of token ids to numbers from -100 to 100")
]
BadWord = Annotated[
    str,
    Meta(
        min_length=1,
        max_length=MAX_BAD_WORD_LENGTH,
        description=f"a list of strings of 1 to {MAX_BAD_WORD_LENGTH} characters",
    ),
]

CONSTRAINT_KINDS = ("json", "json_object", "choice", "regex", "grammar", "structural_tag")

_MOST_ENTRIES = {
    "logit_bias": MAX_BIASED_TOKENS,
    "allowed_token_ids": MAX_ALLOWED_TOKENS,
    "bad_words": MAX_BAD_WORDS,
    "stop_token_ids": MAX_LISTED_TOKENS,
    "logprob_token_ids": MAX_LISTED_TOKENS,
}


class RequestOutputKind(enum.Enum):
    """What each output of a running request holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StructuredOutputsParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A constraint on the output: exactly one of `CONSTRAINT_KINDS`, and its options."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    choice: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None  # GBNF or Lark
    structural_tag: str | dict[str, Any] | None = None

    strict: bool | None = None  # false leaves out the keywords of a schema that cannot be enforced, and names them
    whitespace_pattern: str | None = None  # what may stand between JSON tokens, in place of the fixed layout
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None

    @property
    def kind(self) -> str:
        given = [name for name in CONSTRAINT_KINDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise wrong_value("structured_outputs", f"exactly one of {', '.join(CONSTRAINT_KINDS)}", given)
        return given[0]

    def validate(self) -> None:
        check_json("structured_outputs", self)
        try:
            msgspec.convert(msgspec.structs.asdict(self), StructuredOutputsParams)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"structured_outputs is wrong: {error}", "structured_outputs") from None
        if self.kind == "choice" and not (self.choice and all(self.choice)):
            raise wrong_value(
                "structured_outputs.choice", "a list of one or more strings, none of them empty", self.choice
            )


class RepetitionDetectionParams(msgspec.Struct, omit_defaults=True):
    """Ends an answer once it closes with some run of tokens `min_count` times in a row."""

    max_pattern_size: Annotated[int, whole_number(0, MAX_PATTERN_TOKENS)] = 0  # 0 is off
    min_pattern_size: Count = 0
    min_count: Count = 0

    def validate(self) -> None:
        check_fields(self, "repetition_detection.")
        check_integer("repetition_detection.min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        if self.max_pattern_size:
            check_integer("repetition_detection.min_count", self.min_count, 2)


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Sampling settings, with vLLM's names and meanings."""

    n: Annotated[int, whole_number(1, MAX_CHOICES)] = 1
    temperature: Annotated[float, number(0, 2)] = 1.0
    top_k: Annotated[int, whole_number(-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")] = 1.0
    min_p: Annotated[float, number(0, 1)] = 0.0
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, number(0.001, 1000)] = 1.0
    penalty_window: Count = 0  # above 0, all three penalties see just this many of the latest tokens, prompt included
    logit_bias: LogitBias | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: list[BadWord] | None = None
    seed: Annotated[int, Meta(description="a whole number")] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    max_tokens: Annotated[int, whole_number(1)] | None = 16
    min_tokens: Count = 0
    stop: str | list[str] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    repetition_detection: RepetitionDetectionParams | None = None

    logprobs: Count | None = None
    logprob_token_ids: TokenIds | None = None  # report these, in place of the most likely
    prompt_logprobs: Count | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    token_rules: TokenRules | None = None  # not for callers: the front sets it in the engine's copy

    def __post_init__(self) -> None:
        self.validate()

    @property
    def stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return list(self.stop or ())

    def validate(self) -> None:
        """Raise InvalidRequestError for the first field that is wrong whatever the model."""
        self._validate_parts()
        check_fields(self)
        check_type("output_kind", self.output_kind, RequestOutputKind)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)  # wider than `Meta` can say
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens or INT32_MAX)
        for name, limit in _MOST_ENTRIES.items():
            if entries := getattr(self, name):
                check_count(name, entries, limit)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise wrong_value("allowed_token_ids", "a list of one or more token ids", self.allowed_token_ids)
        if self.bad_words:
            check_json("bad_words", self.bad_words)
        if self.stop is not None:
            self._validate_stops()

    def _validate_stops(self) -> None:
        stops = self.stop_strings
        check_count("stop", stops, MAX_STOP_STRINGS)
        check_json("stop", stops)
        for stop in stops:
            if not 0 < len(stop) <= MAX_STOP_LENGTH:
                raise wrong_value("stop", f"1 to {MAX_STOP_LENGTH} characters long", stop)
        if stops and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize=True", "stop")

    def _validate_parts(self) -> None:
        if self.structured_outputs is not None:
            check_type("structured_outputs", self.structured_outputs, StructuredOutputsParams)
            self.structured_outputs.validate()
        if self.repetition_detection is not None:
            check_type("repetition_detection", self.repetition_detection, RepetitionDetectionParams)
            self.repetition_detection.validate()
