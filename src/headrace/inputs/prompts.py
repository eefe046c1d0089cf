"""From text, ids or chat messages to a prompt that the engine can take."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace.checks import check_integer, check_text
from headrace.errors import ContextOverflowError, InvalidRequestError
from headrace.limits import MAX_SALT_LENGTH, MAX_TEMPLATE_SECONDS, max_characters
from headrace.text.chat_format import ChatFormat
from headrace.text.chat_template import SlowTemplateError
from headrace.text.conversation import normalize_messages
from headrace.text.encoder import Encoder
from headrace.text.reply_format import PLAIN, ReplyFormat
from headrace.text.sandbox import Budget
from headrace.text.tools import read_tools

# More work than this goes to a thread, so that it stalls no stream.
_INLINE_CHARACTERS = 8192  # about 2 ms of tokenising
_INLINE_MESSAGES = 32
_INLINE_SECONDS = 0.005


@dataclass(slots=True, frozen=True)
class Prompt:
    """Checked: its ids are in the vocabulary, there is at least one, and the context has room for one more."""

    token_ids: list[int]
    text: str | None
    cache_salt: str | None
    truncated: int = 0  # tokens that were cut off on request
    reply: ReplyFormat = PLAIN


class Truncation(NamedTuple):
    keep: int  # -1 keeps what fits
    side: str = "left"  # the one that is cut
    room: int = 1  # for the answer, with -1


PromptLike = str | Mapping[str, Any] | Prompt


@dataclass(frozen=True)
class PromptBuilder:
    encoder: Encoder
    chat: ChatFormat | None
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

    def from_ids(self, ids: object, *, cache_salt: str | None = None, truncation: Truncation | None = None) -> Prompt:
        _check_salt(cache_salt)
        if not isinstance(ids, list | tuple):
            raise InvalidRequestError("the prompt's token ids must be a list", "prompt")
        prompt = self._fit(Prompt(list(ids), None, cache_salt), truncation, "prompt")
        self.check_ids(prompt.token_ids, "prompt")
        return prompt

    async def from_text(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        truncation: Truncation | None = None,
        context: list[int] | None = None,
        field: str = "prompt",
    ) -> Prompt:
        """`context` is the ids of earlier turns, which go in front."""
        ids = await self.encode(text, add_special_tokens, cache_salt, field)
        return self._fit(self._after(context, Prompt(ids, text, cache_salt)), truncation, field)

    async def from_chat(
        self,
        messages: object,
        *,
        add_special_tokens: bool = False,
        cache_salt: str | None = None,
        truncation: Truncation | None = None,
        context: list[int] | None = None,
        field: str = "messages",
        **options: Any,
    ) -> Prompt:
        """`options` are those of `render`."""
        text, reply = await self.render(messages, **options)
        ids = await self.encode(text, add_special_tokens, cache_salt, field)
        return self._fit(self._after(context, Prompt(ids, text, cache_salt, reply=reply)), truncation, field)

    async def encode_chat(self, messages: object, *, add_special_tokens: bool = False, **options: Any) -> list[int]:
        """All of a chat's ids, even if they pass the context."""
        text, _ = await self.render(messages, **options)
        return await self.encode(text, add_special_tokens, None, "messages")

    def _after(self, context: list[int] | None, prompt: Prompt) -> Prompt:
        if not context:
            return prompt
        self.check_ids(context, "context")
        bos = self.encoder.encode("")
        ids = prompt.token_ids
        return replace(prompt, token_ids=context + (ids[len(bos) :] if ids[: len(bos)] == bos else ids), text=None)

    async def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        skip_thinking: bool = False,
    ) -> tuple[str, ReplyFormat]:
        """A conversation as text, and what to look for in the reply. Tools are in OpenAI's form."""
        if (chat := self.chat) is None:
            raise InvalidRequestError("this model has no chat template: give it one with --chat-template", "messages")

        def work(seconds: float) -> tuple[str, ReplyFormat]:
            turns, use = normalize_messages(messages), read_tools(tools, tool_choice, parallel_tool_calls)
            self._check_characters(sum(len(turn["content"]) for turn in turns), "messages")
            budget, variables = Budget(seconds, max_characters(self.max_model_len)), chat_template_kwargs
            text = chat.render(turns, add_generation_prompt, continue_final_message, variables, use.tools, budget)
            if skip_thinking and add_generation_prompt:
                text += chat.end_of_thinking(text)
            return text, chat.reply_format(text, use, variables)

        if not tools and _is_short_and_plain(messages):
            with suppress(SlowTemplateError):
                return work(_INLINE_SECONDS)
        return await asyncio.to_thread(work, MAX_TEMPLATE_SECONDS)

    async def encode(self, text: str, add_special_tokens: bool, cache_salt: str | None, field: str) -> list[int]:
        check_text(field, text)
        _check_salt(cache_salt)
        self._check_characters(len(text), field)
        if len(text) <= _INLINE_CHARACTERS:
            return self.encoder.encode(text, add_special_tokens, cache_salt)
        return await asyncio.to_thread(self.encoder.encode, text, add_special_tokens, cache_salt)

    def _check_characters(self, count: int, field: str) -> None:
        """Tokenising takes a hundred times the text's memory, so what is far too long is not counted."""
        if count > (limit := max_characters(self.max_model_len)):
            raise ContextOverflowError(
                f"this model's maximum context length is {self.max_model_len} tokens, and the {count:,} characters "
                f"of the {field} are past the limit of {limit:,}",
                field,
            )

    def check_ids(self, ids: list[int], field: str) -> None:
        if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= self.vocabulary_size:
            for position, token in enumerate(ids):
                check_integer(f"{field}[{position}]", token, 0, self.vocabulary_size - 1)

    def _fit(self, prompt: Prompt, truncation: Truncation | None, field: str) -> Prompt:
        if truncation:
            keep = max(1, self.max_model_len - truncation.room) if truncation.keep == -1 else truncation.keep
            check_integer("truncate_prompt_tokens", keep, 1, self.max_model_len - 1)
            if len(ids := prompt.token_ids) > keep:
                kept = ids[-keep:] if truncation.side == "left" else ids[:keep]
                prompt = replace(prompt, token_ids=kept, text=None, truncated=len(ids) - keep)
        self.check_length(len(prompt.token_ids), field)
        return prompt

    def check_length(self, length: int, field: str) -> None:
        if length == 0:
            raise InvalidRequestError(f"{field} must hold at least one token", field)
        if length >= self.max_model_len:
            raise ContextOverflowError(
                f"this model's maximum context length is {self.max_model_len} tokens, and the {length} tokens "
                f"of the {field} leave no room for an answer",
                field,
            )


def _check_salt(salt: str | None) -> None:
    if salt is not None:
        check_text("cache_salt", salt)
        if not 0 < len(salt) <= MAX_SALT_LENGTH:
            raise InvalidRequestError(f"cache_salt must be 1 to {MAX_SALT_LENGTH} characters long", "cache_salt")


def _is_short_and_plain(messages: object) -> bool:
    """Whether normalising them is sure to be quick."""
    if not isinstance(messages, list) or len(messages) > _INLINE_MESSAGES:
        return False
    return all(isinstance(m, dict) and isinstance(m.get("content"), str) and not m.get("tool_calls") for m in messages)
