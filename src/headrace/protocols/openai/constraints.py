"""The three ways in which a request can constrain its output."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from headrace.errors import InvalidRequestError
from headrace.protocols.meanings import means
from headrace.protocols.sampling_fields import SamplingFields
from headrace.sampling import StructuredOutputsParams

# And the kind of constraint that each holds.
_OLDER_FIELDS = {
    "guided_json": "json",
    "guided_choice": "choice",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    structures: list[Any] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> StructuredOutputsParams | None:
        if self.type == "json_schema":
            if self.json_schema is None or self.json_schema.schema is None:
                raise InvalidRequestError("response_format.json_schema.schema is missing", "response_format")
            return StructuredOutputsParams(json=self.json_schema.schema, strict=self.json_schema.strict)
        if self.type == "structural_tag":
            return StructuredOutputsParams(structural_tag={"structures": self.structures, "triggers": self.triggers})
        if self.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        return None


class ConstrainedRequest(SamplingFields, kw_only=True):
    response_format: Annotated[ResponseFormat | None, means("OpenAI's form of a constraint")] = None
    structured_outputs: Annotated[StructuredOutputsParams | None, means("vLLM's form of one")] = None
    guided_json: Annotated[str | dict[str, Any] | None, means("An older form: a JSON schema")] = None
    guided_choice: Annotated[list[str] | None, means("An older form: one of these strings")] = None
    guided_regex: Annotated[str | None, means("An older form: a regular expression")] = None
    guided_grammar: Annotated[str | None, means("An older form: GBNF or Lark")] = None
    guided_whitespace_pattern: Annotated[str | None, means("What may stand between JSON's tokens")] = None
    structural_tag: Annotated[str | dict[str, Any] | None, means("Free text with tagged JSON")] = None

    def constraint(self) -> tuple[str | None, StructuredOutputsParams | None]:
        """The field that holds the request's constraint, and that constraint."""
        given = {
            "response_format": self.response_format.constraint() if self.response_format else None,
            "structured_outputs": self.structured_outputs,
        }
        for field, kind in _OLDER_FIELDS.items():
            if (value := getattr(self, field)) is not None:
                given[field] = StructuredOutputsParams(**{kind: value})
        found = {field: constraint for field, constraint in given.items() if constraint is not None}
        if len(found) > 1 and self.response_format and self.response_format.type == "json_object":
            del found["response_format"]  # clients send it beside the schema that they mean
        if len(found) > 1:
            raise InvalidRequestError(f"give only one of {' and '.join(found)}", next(iter(found)))
        if not found:
            return None, None
        field, constraint = found.popitem()
        if self.guided_whitespace_pattern and not constraint.whitespace_pattern:
            constraint = replace(constraint, whitespace_pattern=self.guided_whitespace_pattern)
        return field, replace(constraint, strict=bool(constraint.strict))
