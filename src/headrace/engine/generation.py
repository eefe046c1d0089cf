"""One choice of one request: its tokens, what to draw next, and when it ends."""

from hashlib import blake2b
from itertools import takewhile

from headrace.backends.interface import NO_TOKEN, Chunk, Draw, Drawn, TokenLogprobs
from headrace.engine.answers import Answers
from headrace.engine.bans import restrict
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.messages import FinishReason, Update
from headrace.engine.request import GenerationRequest
from headrace.engine.sequence import Sequence


class Generation(Sequence):
    request: GenerationRequest

    def __init__(self, request: GenerationRequest, choice: int) -> None:
        spec = request.spec
        super().__init__(request, choice, list(spec.prompt))
        self.match = request.match  # so that its look-up goes on from there
        self._params = spec.params
        self._prompt_length = len(spec.prompt)
        self._stop_ids = frozenset(spec.stop_ids)
        self._seed = int.from_bytes(blake2b(b"%d %d" % (request.seed, choice), digest_size=8).digest(), "little")
        scores_prompt = choice == 0 and spec.params.prompt_logprobs is not None
        self._prompt_logprobs: list[TokenLogprobs] | None = [] if scores_prompt else None
        self._logprobs: list[TokenLogprobs] = []  # of the output that has yet to be reported
        self._reported = self._prompt_length
        self._next_draw = 1 if scores_prompt else self._prompt_length  # at a known token, a draw only scores it
        self._grammar = request.grammar and request.grammar.copy()
        if self._grammar is not None:
            self._append_forced(self._grammar)

    @property
    def generated(self) -> int:
        return self._reported - self._prompt_length

    @property
    def reusable(self) -> int:
        """The cache holds no scores, so a prompt that is to be scored takes none from it."""
        return self._next_draw - 1

    @property
    def draft_room(self) -> int:
        """How many guesses its next chunk may carry. Its first token is never held up for them."""
        if not self.generated or self._next_draw < len(self.tokens):
            return 0
        return self.request.max_length - len(self.tokens) - 1

    def may_go_on_after(self, token: int) -> bool:
        """Only such a token can be put in without being drawn, as a guess or by a grammar."""
        return token < self.request.vocabulary_size and token not in self._stop_ids

    def next_chunk(self, count: int) -> Chunk:
        start = self.table.computed
        end = start + count
        draws = [self._draw(position, self.tokens, self._grammar) for position in range(self._next_draw, end + 1)]
        return Chunk(self.tokens[start:end], start, self.table.pages, draws)

    def add_draft(self, chunk: Chunk, guesses: list[int]) -> None:
        """Each guess gets the very draw that would follow it. The draft ends where the grammar would leave it."""
        history = list(self.tokens)
        scout = self._grammar and self._grammar.scout()
        for token in guesses:
            if scout is not None and not _can_follow(scout, token):
                return
            history.append(token)
            chunk.tokens.append(token)
            chunk.draws.append(self._draw(len(history), history, scout))
            chunk.drafted += 1

    def accept(self, chunk: Chunk, answers: Answers) -> Update | None:
        update = self._take(answers.take_drawn(len(chunk.draws) - chunk.drafted))
        self.accepted = 0
        if chunk.drafted:
            assert update is not None
            self._verify(chunk.tokens[-chunk.drafted :], answers.take_drawn(chunk.drafted), update)
        return update

    def _verify(self, guesses: list[int], drawn: list[Drawn], update: Update) -> None:
        """While each guess is the token that was drawn before it, the draw after it counts, and joins the update."""
        for guess, following in zip(guesses, drawn, strict=True):
            was_right = not self.is_finished and self.tokens[self._reported - 1 :] == [guess]
            would_fail = following.token == NO_TOKEN or (self._grammar and self._grammar.error)
            if not was_right or would_fail:  # a failure comes again in the next step, in an update of its own
                return
            later = self._take([following])
            assert later is not None
            self.accepted += 1
            update.tokens += later.tokens
            update.finish_reason = later.finish_reason
            if update.logprobs and later.logprobs:
                update.logprobs += later.logprobs

    def _take(self, drawn: list[Drawn]) -> Update | None:
        """There is nothing to report until a new token is among the draws."""
        for token, logprobs in drawn:
            if token == NO_TOKEN:
                return self._dead_end()
            if logprobs is not None:
                scores = self._prompt_logprobs if self._next_draw < self._prompt_length else self._logprobs
                assert scores is not None
                scores.append(logprobs)
            self._next_draw += 1
            if self._next_draw > len(self.tokens):
                return self._append(token)
        return None

    def _dead_end(self) -> Update:
        if field := self._restricting_field():
            return self.fail(f"{field} and the request's other settings forbid every token that could come next", field)
        return self.fail("the model's logits are not finite, or the request forbids every token")

    def _restricting_field(self) -> str | None:
        """The field with which the request itself forbids tokens, if it does."""
        rules = self._params.token_rules
        if rules is not None and rules.allowed is not None:
            return "allowed_token_ids"
        if rules is not None and rules.bad_words is not None:
            return "bad_words"
        return None

    def _append(self, token: int) -> Update:
        request = self.request
        tokens = self.tokens
        grammar = self._grammar
        if grammar is not None and grammar.error:
            return self.fail(grammar.error, grammar.source.field)
        tokens.append(token)
        update = Update(request.spec.request, self.choice, tokens[self._reported :], self._finish_reason())
        self.is_finished = update.finish_reason is not None
        if self._logprobs:
            update.logprobs = self._logprobs
            self._logprobs = []
        if self._reported == self._prompt_length:
            update.cached_tokens = request.cached_tokens
            update.queued_seconds = request.queued_seconds
            update.prompt_logprobs = self._prompt_logprobs
            self._prompt_logprobs = None
        self._reported = len(tokens)
        if grammar is not None and update.finish_reason is None:
            grammar.consume([token])
            self._append_forced(grammar)
        return update

    def _append_forced(self, grammar: Matcher) -> None:
        """Add the tokens that must come next, to be computed as one chunk. The one that ends us is always drawn."""
        if self._restricting_field():  # each token has to be drawn, so that a forbidden one is not written
            return
        room = self.request.max_length - len(self.tokens) - 1
        ahead = grammar.forced_tokens()[:room]
        forced = list(takewhile(self.may_go_on_after, ahead))
        grammar.consume(forced)
        if self._params.logprobs is None and self._next_draw == len(self.tokens):
            self._next_draw += len(forced)
        self.tokens += forced

    def _draw(self, position: int, history: list[int], grammar: Matcher | None) -> Draw:
        params = self._params
        draw = Draw(params, self._seed, history, position, self._prompt_length, params.logprobs)
        if position < self._prompt_length:
            draw.logprobs = params.prompt_logprobs
        elif params.logprob_token_ids:
            draw.candidates = params.logprob_token_ids
        if position < len(history):
            draw.given = history[position]
            return draw
        if grammar is not None:
            draw.allowed = grammar.allowed()
            if grammar.has_ended:  # only an end can follow, whatever else was asked
                return draw
        if position - self._prompt_length < params.min_tokens:
            draw.banned = self.request.spec.stop_ids
        if params.token_rules is not None:
            restrict(draw, params.token_rules)
        return draw

    def _finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self._stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.request.max_length else None


def _can_follow(scout: Matcher, token: int) -> bool:
    """Moves the scout past a token that its grammar allows. False also if no draw would come next."""
    if scout.error:
        return False
    mask = scout.allowed()
    byte, bit = divmod(token, 8)
    if byte >= len(mask) or not mask[byte] & (1 << bit):
        return False
    scout.consume([token])
    return not scout.forced_tokens() and not scout.error
