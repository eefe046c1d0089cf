"""Log probabilities in the shape that OpenAI's chat and Ollama share."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from headrace.outputs import Logprob, PositionLogprobs
from headrace.text.vocabulary import Vocabulary

_FLOOR = -9999.0  # JSON has no infinity


def token_entries(
    tokens: Sequence[int], positions: Sequence[PositionLogprobs], top: int, vocabulary: Vocabulary
) -> list[dict[str, Any]]:
    def entry(token: int, score: Logprob) -> dict[str, Any]:
        return {"token": score.decoded_token, "logprob": finite(score), "bytes": list(vocabulary[token])}

    return [
        entry(token, scores[token]) | {"top_logprobs": [entry(*other) for other in islice(scores.items(), top)]}
        for token, scores in zip(tokens, positions, strict=True)
    ]


def finite(score: Logprob) -> float:
    return max(_FLOOR, score.logprob)
