"""From text, ids or chat messages to a prompt that the engine can take."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from headrace.checks import check_integer, check_text
from headrace.errors import ContextOverflowError, InvalidRequestError
from headrace.inputs.landmarks import shared_length, write_relatives
from headrace.inputs.truncation import Truncation, encode_end
from headrace.inputs.workers import INLINE_SIZE, MEDIUM_SIZE, Workers, size_of
from headrace.limits import MAX_SALT_LENGTH, MAX_TEMPLATE_SECONDS, max_characters
from headrace.settings.modelfile import Modelfile
from headrace.text.chat_format import ChatFormat
from headrace.text.chat_template import SlowTemplateError
from headrace.text.chat_writer import Chat
from headrace.text.encoder import Encoder, TooManyTokensError
from headrace.text.marked_text import MarkedText
from headrace.text.messages import normalize_messages, parts_of
from headrace.text.reply_format import PLAIN, ReplyFormat
from headrace.text.sandbox import Budget
from headrace.text.tools import read_tools

T = TypeVar("T")

# A template is tried at the least size that its input allows, and moves up if it needs more time.
_TEMPLATE_SECONDS = {INLINE_SIZE: 0.005, MEDIUM_SIZE: 0.1}
COUNTED_EXCESS = 8192  # tokens past the context, up to which a refusal gives the exact count


@dataclass(slots=True, frozen=True)
class Prompt:
    """Checked: its ids are in the vocabulary, there is at least one, and the context has room for one more."""

    token_ids: list[int]
    text: str | None
    cache_salt: str | None
    truncated: int = 0  # tokens that were cut off on request
    reply: ReplyFormat = PLAIN
    landmarks: tuple[int, ...] = ()  # see `inputs/landmarks.py`


class _Rendered(NamedTuple):
    marked: MarkedText
    reply: ReplyFormat  # what to look for in it
    chat: Chat


PromptLike = str | Mapping[str, Any] | Prompt


class PromptBuilder:
    def __init__(
        self,
        encoder: Encoder,
        chat: ChatFormat | None,
        vocabulary_size: int,
        max_model_len: int,
        finds_landmarks: bool = False,
        modelfile: Modelfile | None = None,
    ) -> None:
        self.encoder = encoder
        self.chat = chat
        self.vocabulary_size = vocabulary_size
        self.max_model_len = max_model_len
        self.workers = Workers()
        self._finds_landmarks = finds_landmarks
        self._modelfile = modelfile

    async def build(self, prompt: PromptLike) -> Prompt:
        """From a prompt in any form that the Python API takes."""
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, str):
            return await self.from_text(prompt)
        if isinstance(prompt, Mapping):
            unknown = prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}
            if unknown:
                raise InvalidRequestError(f"a prompt's {unknown.pop()!r} is not supported", "prompt")
            if "prompt_token_ids" in prompt:
                return self.from_ids(prompt["prompt_token_ids"], cache_salt=prompt.get("cache_salt"))
            if "prompt" in prompt:
                return await self.from_text(prompt["prompt"], cache_salt=prompt.get("cache_salt"))
        raise InvalidRequestError("prompt must be a string, or a dict with 'prompt' or 'prompt_token_ids'", "prompt")

    def from_ids(self, ids: object, *, cache_salt: str | None = None, truncation: Truncation | None = None) -> Prompt:
        check_salt(cache_salt)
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
        """A raw prompt, whose markers all count. `context` is the ids of earlier turns, which go in front."""
        check_text(field, text)
        prompt = await self._tokenize(text, None, add_special_tokens, cache_salt, truncation, field)
        return self._fit(self._after(context, prompt), truncation, field)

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
        """`options` are those of `_render`."""
        marked, reply, chat = await self._render(messages, **options)
        prompt = await self._tokenize(marked.text, marked.masked, add_special_tokens, cache_salt, truncation, field)
        prompt = self._fit(self._after(context, replace(prompt, reply=reply)), truncation, field)
        relatives = partial(write_relatives, chat)
        return await self.with_landmarks(prompt, relatives, (chat.messages, chat.variables), add_special_tokens)

    async def from_marked(self, marked: MarkedText, cache_salt: str | None, field: str) -> Prompt:
        """From what a function given to `with_template` wrote."""
        prompt = await self._tokenize(marked.text, marked.masked, False, cache_salt, None, field)
        return self._fit(prompt, None, field)

    async def encode(self, text: str, add_special_tokens: bool, cache_salt: str | None, field: str) -> list[int]:
        """All of a raw text's ids, even if they pass the context."""
        check_text(field, text)
        return await self._encode_whole(text, None, add_special_tokens, cache_salt, field)

    async def encode_chat(
        self, messages: object, *, add_special_tokens: bool = False, cache_salt: str | None = None, **options: Any
    ) -> list[int]:
        """All of a chat's ids, even if they pass the context."""
        marked = (await self._render(messages, **options)).marked
        return await self._encode_whole(marked.text, marked.masked, add_special_tokens, cache_salt, "messages")

    async def with_template(self, write: Callable[[ChatFormat, Budget], T], inputs: object) -> T:
        """Call `write` where it holds up nothing smaller than the `inputs` that it gives to the template."""
        if self.chat is None:
            raise InvalidRequestError("this model has no chat template: give it one with --chat-template", "messages")
        characters = max_characters(self.max_model_len)
        size = size_of(inputs)
        for largest, seconds in _TEMPLATE_SECONDS.items():
            if size <= largest:
                with suppress(SlowTemplateError):
                    return await self.workers.run(partial(write, self.chat, Budget(seconds, characters)), largest)
        return await self.workers.run(partial(write, self.chat, Budget(MAX_TEMPLATE_SECONDS, characters)), characters)

    async def with_landmarks(
        self,
        prompt: Prompt,
        relatives: Callable[[ChatFormat, Budget], Iterable[MarkedText]],
        inputs: object,
        add_special_tokens: bool = False,
    ) -> Prompt:
        """With the places where prompts that may come next part from it, if the model needs them."""
        if not self._finds_landmarks or prompt.truncated:
            return prompt

        def find(chat_format: ChatFormat, budget: Budget) -> tuple[int, ...]:
            places = set()
            for text, masked in relatives(chat_format, budget):
                ids = self.encoder.encode(text, add_special_tokens, prompt.cache_salt, masked)
                places.add(shared_length(prompt.token_ids, ids))
            return tuple(sorted(places - {0}))

        try:
            return replace(prompt, landmarks=await self.with_template(find, inputs))
        except InvalidRequestError:  # they only save time
            return prompt

    async def _render(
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
        with_modelfile: bool = True,
    ) -> _Rendered:
        """A conversation as text, after the messages of the model's Modelfile. Tools are in OpenAI's form."""
        if with_modelfile and self._modelfile and isinstance(messages, list | tuple):
            messages = self._modelfile.opened(list(messages))

        def write(chat_format: ChatFormat, budget: Budget) -> _Rendered:
            turns = normalize_messages(messages)
            self.check_characters(sum(len(part) for turn in turns for part in parts_of(turn["content"])), "messages")
            use = read_tools(tools, tool_choice, parallel_tool_calls)
            variables = dict(chat_template_kwargs or {})
            if use.tools:
                variables["tools"] = use.tools
            elif "tools" in variables:
                read_tools(variables["tools"], "none", True)  # only to check their form
            chat = Chat(turns, variables, add_generation_prompt, continue_final_message)
            marked = chat_format.write(chat, budget)
            if skip_thinking and add_generation_prompt:
                marked = chat_format.without_thinking(marked)
            return _Rendered(marked, chat_format.reply_format(chat, marked, use), chat)

        return await self.with_template(write, (messages, chat_template_kwargs, tools))

    async def _tokenize(
        self,
        text: str,
        masked: str | None,
        add_special_tokens: bool,
        cache_salt: str | None,
        truncation: Truncation | None,
        field: str,
    ) -> Prompt:
        """Its cost is bounded by the context, however long the text is. The prompt has yet to be fitted."""
        check_salt(cache_salt)
        self.check_characters(len(text), field)

        def encode(start: int, end: int, limit: int | None = None) -> list[int]:
            part_masked = masked and masked[start:end]
            return self.encoder.encode(text[start:end], add_special_tokens, cache_salt, part_masked, limit)

        def work() -> tuple[list[int], int]:
            if truncation:
                return encode_end(encode, len(text), truncation.kept_tokens(self.max_model_len), truncation.side)
            return encode(0, len(text), self.max_model_len + COUNTED_EXCESS), 0

        try:
            ids, skipped = await self.workers.run(work, len(text))
        except TooManyTokensError:
            raise self._overflow(f"the {len(text):,} characters of the {field} make far more", field) from None
        return Prompt(ids, text, cache_salt, truncated=skipped)

    async def _encode_whole(
        self, text: str, masked: str | None, add_special_tokens: bool, cache_salt: str | None, field: str
    ) -> list[int]:
        check_salt(cache_salt)
        self.check_characters(len(text), field)
        work = partial(self.encoder.encode, text, add_special_tokens, cache_salt, masked)
        return await self.workers.run(work, len(text), unbounded=True)

    def _after(self, context: list[int] | None, prompt: Prompt) -> Prompt:
        if not context:
            return prompt
        self.check_ids(context, "context")
        ids = prompt.token_ids
        bos = self.encoder.opening
        if ids[: len(bos)] == bos:
            ids = ids[len(bos) :]
        return replace(prompt, token_ids=context + ids, text=None)

    def _fit(self, prompt: Prompt, truncation: Truncation | None, field: str) -> Prompt:
        if truncation:
            ids = prompt.token_ids
            keep = truncation.kept_tokens(self.max_model_len)
            if len(ids) > keep:
                kept = ids[-keep:] if truncation.side == "left" else ids[:keep]
                prompt = replace(prompt, token_ids=kept, text=None, truncated=prompt.truncated + len(ids) - keep)
        self.check_length(len(prompt.token_ids), field)
        return prompt

    def check_ids(self, ids: list[int], field: str) -> None:
        if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= self.vocabulary_size:
            for position, token in enumerate(ids):
                check_integer(f"{field}[{position}]", token, 0, self.vocabulary_size - 1)

    def check_characters(self, count: int, field: str) -> None:
        limit = max_characters(self.max_model_len)
        if count > limit:
            raise self._overflow(f"the {count:,} characters of the {field} are past the limit of {limit:,}", field)

    def check_length(self, length: int, field: str) -> None:
        if length == 0:
            raise InvalidRequestError(f"{field} must hold at least one token", field)
        if length >= self.max_model_len:
            raise self._overflow(f"the {length} tokens of the {field} leave no room for an answer", field)

    def _overflow(self, cause: str, field: str) -> ContextOverflowError:
        limit = f"this model's maximum context length is {self.max_model_len} tokens"
        return ContextOverflowError(f"{limit}, and {cause}", field)


def check_salt(salt: str | None) -> None:
    if salt is not None:
        check_text("cache_salt", salt)
        if not 0 < len(salt) <= MAX_SALT_LENGTH:
            raise InvalidRequestError(f"cache_salt must be 1 to {MAX_SALT_LENGTH} characters long", "cache_salt")
