"""How one model chats: its templates, and how it marks reasoning and tool calls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from headrace.config import EngineConfig
from headrace.errors import ConfigError, InvalidRequestError
from headrace.text.chat_template import DEFAULT_BUDGET
from headrace.text.chat_writer import Chat, ChatWriter
from headrace.text.conversation import Message
from headrace.text.marked_text import MarkedText
from headrace.text.markers import AddedTokens
from headrace.text.reply_format import (
    CALL_FORMATS,
    HERMES,
    PLAIN,
    THINK_TAGS,
    ReplyFormat,
    Thinking,
    detect_call_format,
    detect_think_tags,
)
from headrace.text.sandbox import Budget
from headrace.text.tools import ToolUse

T = TypeVar("T")

_NO_TOKENS = AddedTokens()


class ChatFormat:
    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        config: EngineConfig,
        tokens: AddedTokens = _NO_TOKENS,
    ) -> None:
        """`sources` are the templates by name: "default", and for some models "tool_use"."""
        self.source = sources["default"]
        tool_source = sources.get("tool_use", self.source)
        defaults = {**special_tokens, **(config.default_chat_template_kwargs or {})}
        self._writer = ChatWriter(self.source, defaults, tokens)
        self._tool_writer = self._writer if tool_source == self.source else ChatWriter(tool_source, defaults, tokens)
        self.template = self._writer.template
        self.calls = _named(config, "tool_call_parser", CALL_FORMATS, detect_call_format(tool_source))
        self.think_tags = _named(config, "reasoning_parser", THINK_TAGS, detect_think_tags(self.source))
        self._thinks_by_default = defaults.get("enable_thinking", config.reasoning_parser is not None)

    def write(self, chat: Chat, budget: Budget = DEFAULT_BUDGET) -> MarkedText:
        """The prompt for a chat."""
        return self._writer_of(chat).write(chat, budget)

    def render(self, messages: list[Message]) -> str:
        """For looking at the template's form. To encode this text would let the messages forge markers."""
        return self.template.render(messages)

    def quoted_after(self, own_text: str, outside_text: str) -> MarkedText:
        """The template's text, followed by one whose markers do not count."""
        shield = self._writer.shield()
        return shield.reveal(own_text + shield.hide(outside_text))

    def without_thinking(self, prompt: MarkedText) -> MarkedText:
        """Close the think block, so that the answer comes at once."""
        tags = self.think_tags
        ending = prompt.masked.rstrip()
        if tags is None or ending.endswith(tags.closing):
            return prompt
        opening = "" if ending.endswith(tags.opening) else f"{tags.opening}\n"
        return prompt.followed_by(MarkedText.trusted(f"{opening}\n{tags.closing}\n\n"))

    def reply_format(self, chat: Chat, prompt: MarkedText, use: ToolUse) -> ReplyFormat:
        reply = self._reasoning_format(chat, prompt.masked)
        if not use.schemas:
            return reply
        reply = replace(reply, tool_names=frozenset(use.schemas), single_call=use.single_call)
        if use.required:
            return replace(reply, calls=(self.calls or HERMES)._replace(unmarked=True), call_grammar=use.grammar())
        if self.calls is None:
            raise InvalidRequestError(
                "the model's chat template shows no known way to call tools: require or name one in "
                "tool_choice, or start the server with --chat-template or --tool-call-parser",
                "tools",
            )
        return replace(reply, calls=self.calls)

    def _reasoning_format(self, chat: Chat, prompt: str) -> ReplyFormat:
        tags = self.think_tags
        if tags is None or prompt.rstrip().endswith(tags.closing):
            return PLAIN
        _, opened, thought = prompt.rpartition(tags.opening)
        if opened and not thought.strip():
            return ReplyFormat(tags, Thinking.BEGUN)
        is_open = opened and tags.closing not in thought
        if is_open and chat.continue_final_message and not self._writer_of(chat).shield().has_turn_marker(thought):
            return ReplyFormat(tags, Thinking.BEGUN, continues_thought=True)
        wanted = chat.variables.get("enable_thinking", self._thinks_by_default)
        return ReplyFormat(tags, Thinking.WANTED if wanted else Thinking.POSSIBLE)

    def _writer_of(self, chat: Chat) -> ChatWriter:
        return self._tool_writer if chat.variables.get("tools") else self._writer


def _named(config: EngineConfig, setting: str, formats: Mapping[str, T], detected: T | None) -> T | None:
    name = getattr(config, setting)
    if name not in (None, "none", *formats):
        raise ConfigError(f"{setting} must be one of {', '.join(formats)} or none, not {name!r}")
    return detected if name is None else formats.get(name)
