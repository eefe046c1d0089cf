"""Log probabilities in the shape that OpenAI's chat and Ollama share."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from headrace.outputs import Logprob, PositionLogprobs
from headrace.text.vocabulary import Vocabulary

_FLOOR = -9999.0  # JSON has no infinity


def token_entries(
    tokens: Sequence[int], positions: Sequence[PositionLogprobs], top: int, vocabulary: Vocabulary
) -> Iterator[dict[str, Any]]:
    """For `encode_in_turns`. A token that is part of a character is exact in its `bytes`."""

    def entry(token: int, score: Logprob) -> dict[str, Any]:
        return {"token": score.decoded_token, "logprob": finite(score), "bytes": list(vocabulary[token])}

    for token, scores in zip(tokens, positions, strict=True):
        alternatives = [entry(other, score) for other, score in islice(scores.items(), top)]
        yield entry(token, scores[token]) | {"top_logprobs": alternatives}


def finite(score: Logprob) -> float:
    return max(_FLOOR, score.logprob)
