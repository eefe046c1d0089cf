"""What to look for in the reply to one prompt."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace.engine.grammars.source import CallRules
from headrace.reply_syntax import MESSAGE, CallSyntax, ThinkTags
from headrace.schema_branches import Schema


class Thinking(enum.Enum):
    POSSIBLE = enum.auto()  # the model may open with reasoning, unless its output is constrained
    WANTED = enum.auto()  # it may even then
    BEGUN = enum.auto()  # the prompt ends inside a think block


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    think_tags: ThinkTags | None = None
    thinking: Thinking = Thinking.POSSIBLE
    continues_thought: bool = False  # the block has text already, so space at the reply's start belongs to it
    rules: CallRules | None = None  # set if there are tools to call, or the reply comes in channels
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each that may be called
    short_ids: bool = False  # the template takes only ids of nine letters and digits

    @property
    def calls(self) -> CallSyntax | None:
        return self.rules.syntax if self.rules else None

    @property
    def single_call(self) -> bool:
        return self.rules is not None and self.rules.single

    @property
    def markers(self) -> list[str]:
        """If one of these is a special token, the parser needs the text with its special tokens."""
        markers = [self.think_tags.closing] if self.think_tags else []
        if self.calls:
            markers.append(MESSAGE if self.calls.channels else self.calls.opening)
        return markers

    @property
    def opened_thought(self) -> str:
        """The tag that the template wrote for the model, for readers who get the reply unparsed."""
        return f"{self.think_tags.opening}\n" if self.think_tags and self.thinking is Thinking.BEGUN else ""


PLAIN = ReplyFormat()
