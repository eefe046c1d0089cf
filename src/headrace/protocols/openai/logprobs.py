"""Log probabilities in the shapes of completions and of scored prompts."""

from collections.abc import Sequence
from typing import Any

from headrace.outputs import Logprob, PositionLogprobs
from headrace.protocols.logprobs import finite
from headrace.text.vocabulary import Vocabulary


def completion_logprobs(
    tokens: Sequence[int], positions: Sequence[PositionLogprobs | None], offset: int, vocabulary: Vocabulary
) -> tuple[dict[str, Any], int]:
    """Also gives the offset of the token after these."""
    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, scores in zip(tokens, positions, strict=True):
        text = vocabulary.text(token)
        columns["tokens"].append(text)
        columns["token_logprobs"].append(finite(scores[token]) if scores else None)
        columns["top_logprobs"].append(_by_text(scores) if scores else None)
        columns["text_offset"].append(offset)
        offset += len(text)
    return columns, offset


def prompt_logprobs(positions: Sequence[PositionLogprobs | None] | None) -> list[PositionLogprobs | None]:
    return [
        scores and {token: Logprob(finite(s), s.rank, s.decoded_token) for token, s in scores.items()}
        for scores in positions or ()
    ]


def _by_text(scores: PositionLogprobs) -> dict[str, float]:
    by_text: dict[str, float] = {}
    for score in scores.values():
        by_text.setdefault(score.decoded_token, finite(score))  # of tokens that look alike, the likeliest
    return by_text
