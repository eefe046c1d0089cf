"""What a client asks a chat model, and the prompt for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headrace.chat.labels import labelled_prompt
from headrace.inputs.prompts import Prompt
from headrace.inputs.truncation import Truncation
from headrace.llm.async_llm import AsyncLLM

if TYPE_CHECKING:
    from headrace.learning.labeller import Labeller


@dataclass(slots=True)
class Conversation:
    """Messages and tools have the form of OpenAI's chat completions. They are fitted to the template further down.

    An assistant's message may have `reasoning`, and a call's `arguments` may be an object or any text.
    """

    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the model
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template; they override the two above
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # needs add_generation_prompt to be false
    add_special_tokens: bool = False
    cache_salt: str | None = None
    is_opened: bool = False  # the messages of the model's Modelfile, if it has one, are in front already

    async def prompt(
        self, llm: AsyncLLM, truncation: Truncation | None = None, *, labeller: "Labeller | None" = None, **options: Any
    ) -> Prompt:
        """Raises ContextOverflowError if it leaves no room for an answer. A classifier answers by its `labeller`."""
        if labeller:
            return await labelled_prompt(labeller, self.messages, self.tool_choice, self.cache_salt, truncation)
        return await llm.prompts.from_chat(self.messages, truncation=truncation, **self._options(), **options)

    async def token_ids(self, llm: AsyncLLM) -> list[int]:
        """The prompt's ids, even if they pass the context."""
        return await llm.prompts.encode_chat(self.messages, **self._options())

    def _options(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        if self.thinking is not None:
            variables["enable_thinking"] = self.thinking
        variables |= self.variables
        return {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": variables,
            "skip_thinking": self.thinking is False and not variables["enable_thinking"],
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "add_special_tokens": self.add_special_tokens,
            "cache_salt": self.cache_salt,
            "with_modelfile": not self.is_opened,
        }
