"""Log probabilities in the three shapes that replies give them."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from headrace.outputs import Logprob, PositionLogprobs
from headrace.text.vocabulary import Vocabulary

_FLOOR = -9999.0  # JSON has no infinity


def chat_logprobs(
    tokens: Sequence[int], positions: Sequence[PositionLogprobs], top: int, vocabulary: Vocabulary
) -> dict[str, Any]:
    def entry(token: int, score: Logprob) -> dict[str, Any]:
        return {"token": score.decoded_token, "logprob": _finite(score), "bytes": list(vocabulary[token])}

    content = [
        entry(token, scores[token]) | {"top_logprobs": [entry(*other) for other in islice(scores.items(), top)]}
        for token, scores in zip(tokens, positions, strict=True)
    ]
    return {"content": content}


def completion_logprobs(
    tokens: Sequence[int], positions: Sequence[PositionLogprobs | None], offset: int, vocabulary: Vocabulary
) -> tuple[dict[str, Any], int]:
    """Also gives the offset of the token after these."""
    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, scores in zip(tokens, positions, strict=True):
        text = vocabulary.text(token)
        columns["tokens"].append(text)
        columns["token_logprobs"].append(_finite(scores[token]) if scores else None)
        columns["top_logprobs"].append(_by_text(scores) if scores else None)
        columns["text_offset"].append(offset)
        offset += len(text)
    return columns, offset


def prompt_logprobs(positions: Sequence[PositionLogprobs | None] | None) -> list[PositionLogprobs | None]:
    return [
        scores and {token: Logprob(_finite(s), s.rank, s.decoded_token) for token, s in scores.items()}
        for scores in positions or ()
    ]


def _by_text(scores: PositionLogprobs) -> dict[str, float]:
    by_text: dict[str, float] = {}
    for score in scores.values():
        by_text.setdefault(score.decoded_token, _finite(score))  # of tokens that look alike, the likeliest
    return by_text


def _finite(score: Logprob) -> float:
    return max(_FLOOR, score.logprob)
