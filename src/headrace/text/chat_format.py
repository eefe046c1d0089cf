"""How one model chats: its templates, and how it marks reasoning and tool calls."""

from collections.abc import Mapping
from typing import Any, TypeVar

from headrace.config import EngineConfig
from headrace.errors import ConfigError, InvalidRequestError
from headrace.text.chat_template import DEFAULT_BUDGET, ChatTemplate
from headrace.text.conversation import Message
from headrace.text.reply_format import (
    CALL_FORMATS,
    HERMES,
    THINK_TAGS,
    ReplyFormat,
    Thinking,
    detect_call_format,
    detect_think_tags,
)
from headrace.text.sandbox import Budget
from headrace.text.tools import ToolUse

T = TypeVar("T")

MARK = "HEADRACE_MARK"  # stands in for a message, to find its place in a prompt


class ChatFormat:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], config: EngineConfig) -> None:
        """`sources` are the templates by name: "default", and for some models "tool_use"."""
        self.source = sources["default"]
        tool_source = sources.get("tool_use", self.source)
        self.template = ChatTemplate(self.source, special_tokens)
        self._tool_template = ChatTemplate(tool_source, special_tokens)
        self._variables = config.default_chat_template_kwargs or {}
        self.calls = _named(config, "tool_call_parser", CALL_FORMATS, detect_call_format(tool_source))
        self.think_tags = _named(config, "reasoning_parser", THINK_TAGS, detect_think_tags(self.source))
        self._thinks_by_default = config.reasoning_parser is not None

    def render(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: list[Any] | None = None,
        budget: Budget = DEFAULT_BUDGET,
    ) -> str:
        template = self._tool_template if tools else self.template
        variables = {**self._variables, **(variables or {}), **({"tools": tools} if tools else {})}
        return template.render(messages, add_generation_prompt, continue_final_message, variables, budget)

    def system_prefix(self, system_prompt: str) -> str:
        """How every conversation with this system prompt begins."""
        text = self.render([{"role": "system", "content": system_prompt}, {"role": "user", "content": MARK}])
        return text.partition(MARK)[0]

    def end_of_thinking(self, prompt: str) -> str:
        """What to add to a prompt so that the answer comes at once."""
        tags = self.think_tags
        ending = prompt.rstrip()
        if tags is None or ending.endswith(tags.closing):
            return ""
        opening = "" if ending.endswith(tags.opening) else f"{tags.opening}\n"
        return f"{opening}\n{tags.closing}\n\n"

    def reply_format(self, prompt: str, use: ToolUse, variables: Mapping[str, Any] | None) -> ReplyFormat:
        tags, ending = self.think_tags, prompt.rstrip()
        wanted = {**self._variables, **(variables or {})}.get("enable_thinking", self._thinks_by_default)
        thinking = Thinking.WANTED if wanted else Thinking.POSSIBLE
        if tags and ending.endswith(tags.opening):
            thinking = Thinking.BEGUN
        elif tags and ending.endswith(tags.closing):
            tags = None
        if not use.schemas:
            return ReplyFormat(tags, thinking)
        if use.required:
            calls = (self.calls or HERMES)._replace(unmarked=True)
            return ReplyFormat(tags, thinking, calls, frozenset(use.schemas), use.single_call, use.grammar())
        if self.calls is None:
            raise InvalidRequestError(
                "the model's chat template shows no known way to call tools: require or name one in "
                "tool_choice, or start the server with --chat-template or --tool-call-parser",
                "tools",
            )
        return ReplyFormat(tags, thinking, self.calls, frozenset(use.schemas), use.single_call)


def _named(config: EngineConfig, setting: str, formats: Mapping[str, T], detected: T | None) -> T | None:
    name = getattr(config, setting)
    if name not in (None, "none", *formats):
        raise ConfigError(f"{setting} must be one of {', '.join(formats)} or none, not {name!r}")
    return detected if name is None else formats.get(name)
