"""The prefixes that the engine keeps for good: system prompts, starts of messages, and the questions of decisions."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from itertools import pairwise

import msgspec

from headrace.classify.question import Question
from headrace.classify.question_types import AnyQuestion
from headrace.errors import ConfigError, InvalidRequestError
from headrace.text.chat_format import ChatFormat
from headrace.text.chat_writer import Chat
from headrace.text.encoder import Encoder
from headrace.text.marked_text import MarkedText
from headrace.text.messages import Message
from headrace.text.samples import ANSWER, QUESTION, TOOLS

# What may follow a pinned text. Each of these can merge with the token before it.
_BEGINNINGS = ("", "a", "A", "s", "1", " a", "  a", "\na", "\n\na", "\ta", ".", "'s", '"', "(", "-", "中")
_QUESTION_TYPE = re.compile(r"\Wtype\W\s*:\W+(?:predicate|choice|score)\W", re.IGNORECASE)  # in any quotes


class Pins:
    """A pin serves only prompts that match it whole, so it ends where all that it is meant for still agree."""

    def __init__(self, texts: Sequence[str], encoder: Encoder, chat_format: ChatFormat | None) -> None:
        self._subjects = [subject for text in texts for subject in _read(text)]
        self._encoder = encoder
        self._chat_format = chat_format
        self._day = date.today()
        try:
            self.prefixes = self._find_prefixes()
        except InvalidRequestError as error:
            raise ConfigError(f"pin_prompt: {error}") from None

    def for_texts(self, texts: Sequence[str]) -> "Pins":
        """Others, for the same model."""
        return Pins(texts, self._encoder, self._chat_format)

    def check_fit(self, max_model_len: int, kv_capacity_tokens: int) -> None:
        """For an engine that runs, and has promised that length."""
        longest = max(map(len, self.prefixes), default=0)
        if longest >= max_model_len:
            raise ConfigError(f"a pinned prompt of {longest} tokens leaves no room in the context of {max_model_len}")
        neighbours = pairwise([[], *sorted(self.prefixes)])  # what two have in common is kept once
        tokens = sum(len(prefix) - len(_shared([before, prefix])) for before, prefix in neighbours)
        if tokens + max_model_len > kv_capacity_tokens:
            raise ConfigError(f"the KV cache has no room for {tokens} pinned tokens beside a whole context")

    def renew(self, pin: Callable[[list[list[int]]], None]) -> None:
        """Some templates print the date. On a new day, give `pin` the prefixes if they have changed."""
        if not self._subjects or date.today() == self._day:
            return
        today = date.today()
        prefixes = self._find_prefixes()
        if prefixes != self.prefixes:
            pin(prefixes)
            self.prefixes = prefixes
        self._day = today

    def _find_prefixes(self) -> list[list[int]]:
        prefixes: list[list[int]] = []
        for subject in self._subjects:
            for prefix in self._prefixes_of(subject):
                if prefix and prefix not in prefixes:
                    prefixes.append(prefix)
        return prefixes

    def _prefixes_of(self, subject: str | Question) -> list[list[int]]:
        chat_format = self._chat_format
        if chat_format is None:
            if isinstance(subject, Question):
                raise ConfigError("pin_prompt holds a question, and this model has no chat template to ask it with")
            return [self._raw_prefix(subject), self._raw_prefix(subject.rstrip())]
        if isinstance(subject, Question):
            return [self._prefix_for_any_user(partial(subject.prompt, field="input", chat_format=chat_format))]
        return [*self._system_prefixes(subject, chat_format), self._user_prefix(subject, chat_format)]

    def _raw_prefix(self, text: str) -> list[int]:
        return _shared([self._encoder.encode(text + beginning) for beginning in _BEGINNINGS])

    def _system_prefixes(self, text: str, chat_format: ChatFormat) -> list[list[int]]:
        """One reaches the user's first word. Another ends sooner, for chats that part from that one on the way."""
        system = {"role": "system", "content": text}
        usual = self._prefix_for_any_user(lambda messages: chat_format.write(Chat([system, *messages])))
        unusual_chats = [
            Chat([system | {"content": text.rstrip()}, QUESTION]),  # a file ends with a newline, a client's text not
            Chat([system, ANSWER, QUESTION]),
            Chat([system, system, QUESTION]),
            Chat([system, QUESTION], {"tools": TOOLS}),
        ]
        shorter = usual
        for chat in unusual_chats:
            with suppress(InvalidRequestError):  # no client can send it either
                shared = _shared([usual, self._encode(chat_format.write(chat))])
                if len(shared) >= len(usual) // 2:  # otherwise it parts before the text, as Llama's tools do
                    shorter = min(shorter, shared, key=len)
        return [usual, shorter]

    def _user_prefix(self, text: str, chat_format: ChatFormat) -> list[int]:
        """For a chat whose first message is the user's, and goes on after the text."""
        start = text.rstrip()  # a file ends with a newline, and a client may put anything there
        chats = [Chat([QUESTION | {"content": start + beginning}]) for beginning in _BEGINNINGS]
        try:
            return _shared([self._encode(chat_format.write(chat)) for chat in chats])
        except InvalidRequestError:  # no client can send it either
            return []

    def _prefix_for_any_user(self, write: Callable[[list[Message]], MarkedText]) -> list[int]:
        prompts = [write([QUESTION | {"content": beginning}]) for beginning in _BEGINNINGS if beginning]
        return _shared([self._encode(prompt) for prompt in prompts])

    def _encode(self, prompt: MarkedText) -> list[int]:
        return self._encoder.encode(prompt.text, False, None, prompt.masked)


def _read(text: str) -> Sequence[str | Question]:
    """JSON with a question, a list of them or a whole request for a decision is that. Any other text is itself."""
    if not (text.lstrip().startswith(("{", "[")) and _QUESTION_TYPE.search(text)):
        return [text]
    try:
        given = msgspec.json.decode(text)
        if isinstance(given, dict):
            given = given.get("questions", [given])
        questions = msgspec.convert(given, list[AnyQuestion], strict=False)
        return [question.checked(f"questions[{index}]") for index, question in enumerate(questions)]
    except (msgspec.DecodeError, InvalidRequestError, RecursionError) as error:
        raise ConfigError(f"pin_prompt holds a question that is wrong: {error}") from None


def _shared(prompts: Sequence[list[int]]) -> list[int]:
    shared = []
    for tokens in zip(*prompts, strict=False):
        if len(set(tokens)) > 1:
            break
        shared.append(tokens[0])
    return shared
