"""Log probabilities in the shapes of completions and of scored prompts. The iterators are for `encode_in_turns`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from headrace.outputs import CompletionOutput, Logprob, PositionLogprobs, RequestOutput
from headrace.protocols.logprobs import finite
from headrace.text.detokenizer import Detokenizer
from headrace.text.offsets import AnswerOffsets, prompt_offsets
from headrace.text.vocabulary import Vocabulary

Scored = tuple[int, PositionLogprobs | None]


class CompletionLogprobs:
    """The columns of one choice, whole or chunk by chunk. Encode each result before asking for the next."""

    def __init__(self, output: RequestOutput, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._offsets = AnswerOffsets(Detokenizer(vocabulary, output.prompt_token_ids, skip_special_tokens))

    def columns(self, output: RequestOutput, completion: CompletionOutput, echoed: str | None) -> dict[str, Any]:
        """`echoed` is the prompt's text, if it stands before the completion's."""
        vocabulary = self._vocabulary
        offsets: Iterator[int] = map(self._offsets.push, completion.token_ids)
        if echoed is not None:
            self._offsets.skip(echoed)
            offsets = chain(prompt_offsets(output.prompt_token_ids, echoed, vocabulary), offsets)

        def scored() -> Iterator[Scored]:
            if echoed is not None:
                yield from zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True)
            yield from zip(completion.token_ids, completion.logprobs or (), strict=True)

        return {
            "tokens": (_name(token, vocabulary) for token, _ in scored()),
            "token_logprobs": (finite(scores[token]) if scores else None for token, scores in scored()),
            "top_logprobs": (_by_name(token, scores, vocabulary) if scores else None for token, scores in scored()),
            "text_offset": offsets,
        }


def prompt_logprobs(positions: Sequence[PositionLogprobs | None] | None) -> Iterator[PositionLogprobs | None]:
    for scores in positions or ():
        if scores is None:
            yield None
        else:
            yield {token: Logprob(finite(score), score.rank, score.decoded_token) for token, score in scores.items()}


def _name(token: int, vocabulary: Vocabulary) -> str:
    """Its text. One that holds part of a character is spelled as OpenAI does: `bytes:\\xe6\\x88`."""
    text = vocabulary.text(token)
    if "\ufffd" in text and text.encode() != vocabulary[token]:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in vocabulary[token])
    return text


def _by_name(actual: int, scores: PositionLogprobs, vocabulary: Vocabulary) -> dict[str, float]:
    """Of tokens with the same bytes, the actual one or else the likeliest has the name. The others go by their ids."""
    owners = {_name(actual, vocabulary): actual}
    by_name = {}
    for token, score in scores.items():
        name = _name(token, vocabulary)
        if owners.setdefault(name, token) != token:
            name = f"token_id:{token}"
        by_name[name] = finite(score)
    return by_name
