"""How models mark their reasoning and their tool calls, and which way a chat template asks for."""

import enum
import secrets
from dataclasses import dataclass
from typing import NamedTuple


class CallFormat(NamedTuple):
    """A call is a JSON object with a name and arguments. Several may follow one marker, as a list or not."""

    opening: str
    closing: str = ""
    unmarked: bool = False  # a reply may also open with the JSON itself
    name_first: bool = False  # also `name[ARGS]{...}`
    short_ids: bool = False  # the template takes only ids of nine letters and digits

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"chatcmpl-tool-{secrets.token_hex(16)}"


class ThinkTags(NamedTuple):
    opening: str
    closing: str


# By the names of vLLM's parsers.
HERMES = CallFormat("<tool_call>", "</tool_call>")
CALL_FORMATS = {
    "hermes": HERMES,
    "llama3_json": CallFormat("<|python_tag|>", unmarked=True),
    "mistral": CallFormat("[TOOL_CALLS]", name_first=True, short_ids=True),
}
THINK_TAGS = {
    "qwen3": ThinkTags("<think>", "</think>"),
    "deepseek_r1": ThinkTags("<think>", "</think>"),
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
}


class Thinking(enum.Enum):
    POSSIBLE = enum.auto()  # the model may open with reasoning, unless its output is constrained
    WANTED = enum.auto()  # it may even then
    BEGUN = enum.auto()  # the prompt ends inside a think block


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the reply to one prompt."""

    think_tags: ThinkTags | None = None
    thinking: Thinking = Thinking.POSSIBLE
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    single_call: bool = False  # calls after the first are dropped
    call_grammar: str | None = None  # set if the reply has to be a call
    continues_thought: bool = False  # the block has text already, so space at the reply's start belongs to it
    unenforced: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.think_tags or ()), *((self.calls.opening, self.calls.closing) if self.calls else ()))


PLAIN = ReplyFormat()


def detect_call_format(template: str) -> CallFormat | None:
    if "[TOOL_CALLS]" in template:
        return CALL_FORMATS["mistral"]
    if "<tool_call>" in template:
        is_xml = "<function=" in template or "<arg_key>" in template  # the same tag around another syntax
        return None if is_xml else HERMES
    return CALL_FORMATS["llama3_json"] if "<|start_header_id|>" in template and "ipython" in template else None


def detect_think_tags(template: str) -> ThinkTags | None:
    return next((tags for tags in THINK_TAGS.values() if any(tag in template for tag in tags)), None)
