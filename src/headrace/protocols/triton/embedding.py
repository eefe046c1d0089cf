"""The input `embedding_request`: JSON that asks for one vector, which comes back as JSON in `text_output`."""

from typing import Any

import msgspec

from headrace.pooling import PoolingParams
from headrace.protocols.parsing import convert_fields, parse_object


class _PoolingFields(msgspec.Struct):
    dimensions: tuple[int | None] | int | None = None  # Triton's front end sends a list of one
    truncate_prompt_tokens: int | None = None


class EmbeddingRequest(msgspec.Struct):
    input: str | list[Any]  # a text, or token ids
    pooling_params: _PoolingFields = msgspec.field(default_factory=_PoolingFields)

    @classmethod
    def read(cls, text: str) -> "EmbeddingRequest":
        return convert_fields(parse_object(text, "embedding_request"), cls, {})

    def params(self, cache_salt: str | None) -> PoolingParams:
        fields = self.pooling_params
        dimensions = fields.dimensions[0] if isinstance(fields.dimensions, tuple) else fields.dimensions
        return PoolingParams(
            dimensions=dimensions, truncate_prompt_tokens=fields.truncate_prompt_tokens, cache_salt=cache_salt
        )
