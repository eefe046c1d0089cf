"""One choice of a request: the engine's tokens become text, up to a stop string or a repetition."""

from operator import itemgetter

from headrace.backends.interface import TokenLogprobs
from headrace.delivery.repetition import RepetitionDetector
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
        self._deltas = params.output_kind is RequestOutputKind.DELTA
        self._detokenizer = Detokenizer(vocabulary, prompt, params.skip_special_tokens)
        stops = _stop_strings(params)
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None
        detection = params.repetition_detection
        self._repetitions = RepetitionDetector(detection) if detection and detection.max_pattern_size else None

        self._text = ""  # with deltas, these three start again after each `take`
        self._token_ids: list[int] = []
        self._logprobs: list[PositionLogprobs] = []
        self.length = 0
        self._cumulative_logprob = 0.0
        self._stop_reason: str | int | None = None
        self.finish_reason: FinishReason | None = None
        self.has_news = False  # tokens that show no text yet are no news: they go out with the next text

    def add(self, update: Update) -> None:
        """Take the update's tokens, up to the one that ends the choice."""
        last = len(update.tokens) - 1
        for position, token in enumerate(update.tokens):
            self._token_ids.append(token)
            self.length += 1
            if update.logprobs:
                scores = update.logprobs[position]
                self._logprobs.append(position_logprobs(token, scores, self._vocabulary))
                self._cumulative_logprob += scores.logprob

            engines_reason = update.finish_reason if position == last else None
            if engines_reason == "stop":
                self._read_stop_token(token)
            else:
                self._read(token)

            if self._stops and self._stops.matched:
                self._end("stop", self._stops.matched)
                return
            if engines_reason == "stop":
                self.finish("stop", token if token in (self._params.stop_token_ids or ()) else None)
            elif engines_reason == "length":
                self.finish("length")
            elif self._repetitions and self._repetitions.push(token) and self.length >= self._params.min_tokens:
                self.finish("repetition", "repetition_detected")
                return

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        """End without a stop string, releasing the text that was held back."""
        if self._stops:
            self._show(self._stops.held)
        self._show(self._detokenizer.finish())
        self._end(reason, stop_reason)

    def take(self) -> CompletionOutput:
        output = CompletionOutput(
            self._index, self._text, self._token_ids.copy(), None, None, self.finish_reason, self._stop_reason
        )
        if self._params.logprobs is not None:
            output.cumulative_logprob = self._cumulative_logprob
            output.logprobs = self._logprobs.copy()
        if self._deltas:
            self._text = ""
            self._token_ids.clear()
            self._logprobs.clear()
        self.has_news = False
        return output

    def _read(self, token: int) -> None:
        if self._stops is None:
            self._show(self._detokenizer.push(token))
            return
        may_stop = self.length > self._params.min_tokens
        if self._is_hidden(token):
            self._show(self._stops.push_hidden(self._vocabulary.text(token), may_stop))
        else:
            self._show(self._stops.push(self._detokenizer.push(token), may_stop))

    def _read_stop_token(self, token: int) -> None:
        """It is no part of the text unless that was asked for, but it may complete a stop string that spells it."""
        text = self._vocabulary.text(token)
        if self._params.include_stop_str_in_output and not self._is_hidden(token):
            self._read(token)
        elif self._stops and token in self._vocabulary.special_ids and self._stops.mentions(text):
            self._show(self._stops.push_hidden(text))

    def _is_hidden(self, token: int) -> bool:
        return self._params.skip_special_tokens and token in self._vocabulary.special_ids

    def _show(self, text: str) -> None:
        if not self._params.detokenize:
            self.has_news = True  # the token itself is the news
        elif text:
            self._text += text
            self.has_news = True

    def _end(self, reason: FinishReason, stop_reason: str | int | None) -> None:
        self.finish_reason = reason
        self._stop_reason = stop_reason
        self.has_news = True


def _stop_strings(params: SamplingParams) -> list[str]:
    """The request's, and the model's own."""
    rules = params.token_rules
    if rules is None or rules.model is None:
        return params.stop_strings
    return params.stop_strings + rules.model.stop_strings


def position_logprobs(token: int, scores: TokenLogprobs, vocabulary: Vocabulary) -> PositionLogprobs:
    """Tokens that the request named are ranked among themselves."""
    top = sorted(zip(scores.top_ids, scores.top_logprobs, strict=True), key=itemgetter(1), reverse=True)
    logprobs = {other: Logprob(logprob, rank, vocabulary.text(other)) for rank, (other, logprob) in enumerate(top, 1)}
    if token not in logprobs:
        logprobs[token] = Logprob(scores.logprob, scores.rank, vocabulary.text(token))
    return logprobs
