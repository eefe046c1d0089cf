"""One choice of a request: the engine's tokens become text, up to a stop string."""

from headrace.backends.interface import TokenLogprobs
from headrace.engine.messages import Update
from headrace.outputs import CompletionOutput, FinishReason, Logprob, PositionLogprobs
from headrace.sampling import RequestOutputKind, SamplingParams
from headrace.text.detokenizer import Detokenizer
from headrace.text.stop_strings import StopStrings
from headrace.text.vocabulary import Vocabulary


class Choice:
    def __init__(self, index: int, params: SamplingParams, prompt: list[int], vocabulary: Vocabulary) -> None:
        self._index = index
        self._params = params
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, prompt, params.skip_special_tokens) if params.detokenize else None
        self._stops = StopStrings(params.stop_strings, params.include_stop_str_in_output) if params.stop else None
        self._deltas = params.output_kind is RequestOutputKind.DELTA

        self._text = ""  # with deltas, these three start again after each `take`
        self._token_ids: list[int] = []
        self._logprobs: list[PositionLogprobs] = []
        self.length = 0
        self._cumulative_logprob = 0.0
        self._stop_reason: str | int | None = None
        self.finish_reason: FinishReason | None = None
        self.has_news = False  # tokens that show no text yet are no news: they go out with the next text

    def add(self, update: Update) -> None:
        """Take the update's tokens, up to the one that completes a stop string."""
        stop_position = len(update.tokens) - 1 if update.finish_reason == "stop" else None
        for position, token in enumerate(update.tokens):
            self._token_ids.append(token)
            self.length += 1
            if update.logprobs:
                self._logprobs.append(position_logprobs(token, update.logprobs[position], self._vocabulary))
                self._cumulative_logprob += update.logprobs[position].logprob
            if position != stop_position or self._params.include_stop_str_in_output:
                self._show(token)
            if self._stops and self._stops.matched:
                self.finish_reason, self._stop_reason, self.has_news = "stop", self._stops.matched, True
                return
        if update.finish_reason == "length":
            self.finish("length")
        elif update.finish_reason == "stop":
            if update.tokens[-1] in (self._params.stop_token_ids or ()):
                self._stop_reason = update.tokens[-1]
            self.finish("stop")

    def finish(self, reason: FinishReason) -> None:
        """End without a stop string, releasing the text that was held back."""
        if self._stops:
            self._text += self._stops.held
        if self._detokenizer:
            self._text += self._detokenizer.finish()
        self.finish_reason, self.has_news = reason, True

    def take(self) -> CompletionOutput:
        output = CompletionOutput(
            self._index, self._text, self._token_ids.copy(), None, None, self.finish_reason, self._stop_reason
        )
        if self._params.logprobs is not None:
            output.cumulative_logprob, output.logprobs = self._cumulative_logprob, self._logprobs.copy()
        if self._deltas:
            self._text, self._token_ids, self._logprobs = "", [], []
        self.has_news = False
        return output

    def _show(self, token: int) -> None:
        if not self._detokenizer:
            self.has_news = True
            return
        text = self._detokenizer.push(token)
        if self._stops and self.length > self._params.min_tokens:
            text = self._stops.push(text)
        if text:
            self._text += text
            self.has_news = True


def position_logprobs(token: int, scores: TokenLogprobs, vocabulary: Vocabulary) -> PositionLogprobs:
    """Tokens that the request named are ranked among themselves."""
    top = enumerate(sorted(zip(scores.top_ids, scores.top_logprobs, strict=True), key=lambda pair: -pair[1]), 1)
    logprobs = {other: Logprob(logprob, rank, vocabulary.text(other)) for rank, (other, logprob) in top}
    logprobs.setdefault(token, Logprob(scores.logprob, scores.rank, vocabulary.text(token)))
    return logprobs
