"""How a request's tokens are chosen, and when it ends."""

import enum
from typing import Any

import msgspec

from headrace.checks import INT32_MAX, check_count, check_integer, check_number, check_text, check_type, wrong_value
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_BIASED_TOKENS, MAX_CHOICES, MAX_LISTED_TOKENS, MAX_STOP_LENGTH, MAX_STOP_STRINGS


class RequestOutputKind(enum.Enum):
    """What each output of a running request holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StructuredOutputsParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A constraint on the output: exactly one of the first six."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    choice: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None  # GBNF or Lark
    structural_tag: str | dict[str, Any] | None = None

    whitespace_pattern: str | None = None  # what may stand between JSON tokens, in place of the fixed layout
    disable_any_whitespace: bool | None = None

    @property
    def kind(self) -> str:
        kinds = self.__struct_fields__[:6]
        given = [name for name in kinds if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise wrong_value("structured_outputs", f"exactly one of {', '.join(kinds)}", given)
        return given[0]

    def validate(self) -> None:
        try:
            msgspec.convert(msgspec.structs.asdict(self), StructuredOutputsParams)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InvalidRequestError(f"structured_outputs is wrong: {error}", "structured_outputs") from None
        if self.kind == "choice" and not (self.choice and all(self.choice)):
            raise wrong_value(
                "structured_outputs.choice", "a list of one or more strings, none of them empty", self.choice
            )


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Sampling settings, with vLLM's names and meanings."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    penalty_window: int = 0  # above 0, all three penalties see just this many of the latest tokens, prompt included
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    structured_outputs: StructuredOutputsParams | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False

    logprobs: int | None = None
    logprob_token_ids: list[int] | None = None  # report these, in place of the most likely
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self.validate()

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def validate(self) -> None:
        """Raise InvalidRequestError for the first field that is wrong whatever the model."""
        check_integer("n", self.n, 1, MAX_CHOICES)
        check_integer("top_k", self.top_k, -1)
        check_number("temperature", self.temperature, 0, 2)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        for name, lowest in (("max_tokens", 1), ("logprobs", 0), ("prompt_logprobs", 0)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), lowest)
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens or INT32_MAX)
        for name in ("ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output"):
            check_type(name, getattr(self, name), bool)
        check_type("output_kind", self.output_kind, RequestOutputKind)
        self._validate_stops()
        if self.structured_outputs is not None:
            check_type("structured_outputs", self.structured_outputs, StructuredOutputsParams)
            self.structured_outputs.validate()
        for name in ("stop_token_ids", "logprob_token_ids"):
            if (tokens := getattr(self, name)) is not None:
                check_type(name, tokens, list)
                check_count(name, tokens, MAX_LISTED_TOKENS)
                for token in tokens:
                    check_integer(name, token, 0)
        if self.logit_bias is not None:
            check_type("logit_bias", self.logit_bias, dict)
            check_count("logit_bias", self.logit_bias, MAX_BIASED_TOKENS)
            for token, bias in self.logit_bias.items():
                check_integer("logit_bias", token, 0)
                check_number("logit_bias", bias, -100, 100)

    def _validate_stops(self) -> None:
        if self.stop is None:
            return
        if not isinstance(self.stop, str | list):
            raise wrong_value("stop", "a string or a list of strings", self.stop)
        check_count("stop", self.stop_strings, MAX_STOP_STRINGS)
        for stop in self.stop_strings:
            check_text("stop", stop)
            if not 0 < len(stop) <= MAX_STOP_LENGTH:
                raise wrong_value("stop", f"1 to {MAX_STOP_LENGTH} characters long", stop)
            if not self.detokenize:
                raise InvalidRequestError("stop strings need detokenize=True", "stop")
