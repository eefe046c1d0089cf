"""From text, ids or chat messages to a prompt that the engine can take."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from headrace.errors import InvalidRequestError
from headrace.sampling import check_integer, check_text
from headrace.text.chat_template import ChatTemplate
from headrace.text.conversation import normalize_messages
from headrace.text.encoder import Encoder

T = TypeVar("T")

_INLINE_CHARACTERS = 8192  # about 2 ms of tokenising; longer texts go to a thread
_MESSAGE_CHARACTERS = 100  # what rendering a message costs beyond its content, in the same unit
_MAX_SALT_LENGTH = 128


@dataclass(slots=True, frozen=True)
class Prompt:
    """Checked: its ids are in the vocabulary, there is at least one, and the context has room for one more."""

    token_ids: list[int]
    text: str | None
    cache_salt: str | None


PromptLike = str | Mapping[str, Any] | Prompt


@dataclass(frozen=True)
class PromptBuilder:
    encoder: Encoder
    template: ChatTemplate | None
    vocabulary_size: int
    max_model_len: int

    async def build(self, prompt: PromptLike) -> Prompt:
        """From a prompt in any form that the Python API takes."""
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, str):
            return await self.from_text(prompt)
        if isinstance(prompt, Mapping):
            if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
                raise InvalidRequestError(f"a prompt's {unknown.pop()!r} is not supported", "prompt")
            if "prompt_token_ids" in prompt:
                return self.from_ids(prompt["prompt_token_ids"], cache_salt=prompt.get("cache_salt"))
            if "prompt" in prompt:
                return await self.from_text(prompt["prompt"], cache_salt=prompt.get("cache_salt"))
        raise InvalidRequestError("prompt must be a string, or a dict with 'prompt' or 'prompt_token_ids'", "prompt")

    def from_ids(self, ids: object, *, cache_salt: str | None = None) -> Prompt:
        _check_salt(cache_salt)
        if not isinstance(ids, list | tuple):
            raise InvalidRequestError("the prompt's token ids must be a list", "prompt")
        self._check_length(len(ids), "prompt")
        if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= self.vocabulary_size:
            for position, token in enumerate(ids):
                check_integer(f"prompt[{position}]", token, 0, self.vocabulary_size - 1)
        return Prompt(list(ids), None, cache_salt)

    async def from_text(
        self, text: str, *, add_special_tokens: bool = True, cache_salt: str | None = None, field: str = "prompt"
    ) -> Prompt:
        check_text(field, text)
        _check_salt(cache_salt)
        ids = await _without_stalling(len(text), lambda: self.encoder.encode(text, add_special_tokens, cache_salt))
        self._check_length(len(ids), field)
        return Prompt(ids, text, cache_salt)

    async def from_chat(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_special_tokens: bool = False,
        cache_salt: str | None = None,
    ) -> Prompt:
        if (template := self.template) is None:
            raise InvalidRequestError("this model has no chat template: give it one with --chat-template", "messages")
        turns = normalize_messages(messages)
        text = await _without_stalling(
            sum(len(turn["content"]) + _MESSAGE_CHARACTERS for turn in turns),
            lambda: template.render(turns, add_generation_prompt, continue_final_message, chat_template_kwargs),
        )
        return await self.from_text(
            text, add_special_tokens=add_special_tokens, cache_salt=cache_salt, field="messages"
        )

    def _check_length(self, length: int, field: str) -> None:
        if length == 0:
            raise InvalidRequestError(f"{field} must hold at least one token", field)
        if length >= self.max_model_len:
            raise InvalidRequestError(
                f"this model's maximum context length is {self.max_model_len} tokens, and the {length} tokens "
                f"of the {field} leave no room for an answer",
                field,
            )


def _check_salt(salt: str | None) -> None:
    if salt is not None:
        check_text("cache_salt", salt)
        if not 0 < len(salt) <= _MAX_SALT_LENGTH:
            raise InvalidRequestError(f"cache_salt must be 1 to {_MAX_SALT_LENGTH} characters long", "cache_salt")


async def _without_stalling(characters: int, work: Callable[[], T]) -> T:
    return work() if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(work)
