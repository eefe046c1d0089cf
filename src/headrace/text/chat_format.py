"""How one model chats: its templates, and how it marks reasoning and tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from headrace.config import EngineConfig
from headrace.engine.grammars.source import CallRules
from headrace.errors import ConfigError
from headrace.reply_syntax import (
    CALL_PARSERS,
    HERMES,
    REASONING_PARSERS,
    CallSyntax,
    ThinkTags,
    detect_call_syntax,
    detect_think_tags,
)
from headrace.text.chat_template import DEFAULT_BUDGET
from headrace.text.chat_writer import Chat, ChatWriter
from headrace.text.constraints import constraint_text
from headrace.text.marked_text import MarkedText
from headrace.text.markers import AddedTokens
from headrace.text.messages import Message
from headrace.text.reply_format import PLAIN, ReplyFormat, Thinking
from headrace.text.sandbox import Budget
from headrace.text.tools import ToolUse

if TYPE_CHECKING:
    from headrace.checkpoints.text_assets import TextAssets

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
        syntax = _call_syntax(config.tool_call_parser, tool_source, tokens)
        self._writer = ChatWriter(self.source, defaults, tokens, syntax)
        self._tool_writer = self._writer
        if tool_source != self.source:
            self._tool_writer = ChatWriter(tool_source, defaults, tokens, syntax)
        self.template = self._writer.template
        self._calls = syntax or HERMES
        self.think_tags = _think_tags(config.reasoning_parser, self.source)
        self.can_think = self.think_tags is not None or self._calls.channels
        self._thinks_by_default = defaults.get("enable_thinking", config.reasoning_parser is not None)

    @classmethod
    def of(cls, assets: "TextAssets", config: EngineConfig) -> "ChatFormat | None":
        """None for a model that has no chat template."""
        if not assets.chat_templates.get("default"):
            return None
        tokens = AddedTokens.of(assets.tokenizer, assets.eos_token_ids)
        return cls(assets.chat_templates, assets.special_tokens, config, tokens)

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
        if not use.callable:
            in_channels = self._calls.channels and chat.add_generation_prompt
            return replace(reply, rules=CallRules(self._calls)) if in_channels else reply
        described = constraint_text("tools", {name: function._asdict() for name, function in use.callable.items()})
        return replace(
            reply,
            rules=CallRules(self._calls, described, use.required, use.single_call),
            tools={name: function.parameters for name, function in use.callable.items()},
            short_ids=self._calls in CALL_PARSERS["mistral"],
        )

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


def _call_syntax(name: str | None, template: str, tokens: AddedTokens) -> CallSyntax | None:
    _check_name("tool_call_parser", name, CALL_PARSERS)
    shown = detect_call_syntax(template, tokens.special | tokens.others)
    if name is None or shown in CALL_PARSERS.get(name, ()):
        return shown
    return None if name == "none" else CALL_PARSERS[name][0]


def _think_tags(name: str | None, template: str) -> ThinkTags | None:
    _check_name("reasoning_parser", name, REASONING_PARSERS)
    return detect_think_tags(template) if name is None else REASONING_PARSERS.get(name)


def _check_name(setting: str, name: str | None, known: Collection[str]) -> None:
    if name not in (None, "none", *known):
        raise ConfigError(f"{setting} must be one of {', '.join(known)} or none, not {name!r}")
