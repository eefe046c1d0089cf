"""How each family of models writes its reasoning and its tool calls.

One description serves the parser, the grammar, and the writing out of earlier calls.
"""

import itertools
import re
from typing import Literal, NamedTuple

import msgspec

_OPTIONAL_SPACE = re.compile(r"(\n|^ (?=\[))")
_OTHER_WORD = {'"arguments"': '"parameters"', '"parameters"': '"arguments"'}


class ThinkTags(NamedTuple):
    opening: str
    closing: str


class Pairs(msgspec.Struct, frozen=True, kw_only=True):
    """Arguments that are written key by key, and not as one JSON object."""

    # "bare": a string as it is, and anything else as JSON. "python": literals.
    # "quoted": a string between two `quote`s with nothing escaped, and keys without quotes at any depth.
    values: Literal["bare", "python", "quoted"]
    before_key: str = ""
    after_key: str
    after_value: str = ""
    separator: str = ""
    quote: str = ""


class CallSyntax(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are in the order in which they are written. See `spellings` for what a model may leave out."""

    opening: str
    lead: str = ""
    before_name: str = ""
    id_marker: str = ""  # the model may write this and an id after the name
    after_name: str = ""
    pairs: Pairs | None = None
    after_arguments: str = ""
    separator: str = ""  # between calls; with none, each call has its own opening
    closing: str = ""
    gap: str = ""  # before an opening that follows something

    unmarked: bool = False  # a reply may begin with a call that lacks the opening
    channels: bool = False  # harmony: a reply is messages, and a call is one with a recipient

    @property
    def texts(self) -> list[str]:
        own = msgspec.structs.astuple(self)
        of_pairs = msgspec.structs.astuple(self.pairs) if self.pairs else ()
        return [text for text in (*own, *of_pairs) if isinstance(text, str)]


def spellings(text: str) -> list[str]:
    """The ways to write a part of a syntax. A newline is optional, and so is a space before a list."""
    pieces = _OPTIONAL_SPACE.split(text)
    choices = [(piece, "") if position % 2 else (piece,) for position, piece in enumerate(pieces)]
    found = ["".join(chosen) for chosen in itertools.product(*choices)]
    for word, other in _OTHER_WORD.items():
        if word in text:
            found += [spelling.replace(word, other) for spelling in found]
    return list(dict.fromkeys(found))


def _json_list(opening: str, lead: str) -> CallSyntax:
    return CallSyntax(
        opening=opening,
        lead=lead,
        before_name='{"name": "',
        after_name='", "arguments": ',
        after_arguments="}",
        separator=", ",
        closing="]",
    )


HERMES = CallSyntax(
    opening="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n",
    closing="</tool_call>",
    gap="\n",
)
LLAMA = CallSyntax(
    opening="<|python_tag|>",
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    separator="; ",
    unmarked=True,
)
QWEN_XML = CallSyntax(
    opening="<tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    pairs=Pairs(values="bare", before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n"),
    after_arguments="</function>\n",
    closing="</tool_call>",
    gap="\n",
)
GLM = CallSyntax(
    opening="<tool_call>",
    after_name="\n",
    pairs=Pairs(
        values="bare", before_key="<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
    ),
    after_arguments="</tool_call>",
    gap="\n",
)
GEMMA = CallSyntax(
    opening="<|tool_call>",
    before_name="call:",
    after_name="{",
    pairs=Pairs(values="quoted", after_key=":", separator=",", quote='<|"|>'),
    after_arguments="}",
    closing="<tool_call|>",
)
LFM2 = CallSyntax(
    opening="<|tool_call_start|>",
    lead="[",
    after_name="(",
    pairs=Pairs(values="python", after_key="=", separator=", "),
    after_arguments=")",
    separator=", ",
    closing="]<|tool_call_end|>",
)
MISTRAL = CallSyntax(opening="[TOOL_CALLS]", id_marker="[CALL_ID]", after_name="[ARGS]")
MISTRAL_LIST = _json_list("[TOOL_CALLS]", " [")
GRANITE_LIST = _json_list("<|tool_call|>", " [")
PHI = _json_list("functools[", "")
HARMONY = CallSyntax(opening=" to=functions.", after_name=" ", channels=True)

# The parts of a harmony message: START role CHANNEL name [CONSTRAIN type] MESSAGE text END.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"

# What a template has to hold to show a syntax. The first that fits counts.
_CALL_SIGNS = {
    HARMONY: (CHANNEL, "functions."),
    GEMMA: ("<|tool_call>",),
    LFM2: ("<|tool_call_start|>",),
    MISTRAL: ("[TOOL_CALLS]", "[ARGS]"),
    MISTRAL_LIST: ("[TOOL_CALLS]",),
    QWEN_XML: ("<tool_call>", "<function="),
    GLM: ("<tool_call>", "<arg_key>"),
    HERMES: ("<tool_call>",),
    GRANITE_LIST: ("<|tool_call|>",),
    PHI: ("<|/tool|>",),
    LLAMA: ("<|start_header_id|>", "ipython"),
}

# By the names of vLLM's parsers. Of several, the first is meant unless the template shows another.
CALL_PARSERS = {
    "gemma4": (GEMMA,),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "granite": (GRANITE_LIST,),
    "granite4": (HERMES,),
    "hermes": (HERMES,),
    "lfm2": (LFM2,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "mistral": (MISTRAL_LIST, MISTRAL),
    "openai": (HARMONY,),
    "phi4_mini_json": (PHI,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
}

_THINK = ThinkTags("<think>", "</think>")
REASONING_PARSERS = {
    "deepseek_r1": _THINK,
    "gemma4": ThinkTags("<|channel>thought", "<channel|>"),
    "glm45": _THINK,
    "glm47": _THINK,
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
    "openai_gptoss": None,  # its reasoning is a channel
    "qwen3": _THINK,
}


def detect_call_syntax(template: str, tokens: frozenset[str]) -> CallSyntax | None:
    for syntax, signs in _CALL_SIGNS.items():
        if all(sign in template for sign in signs):
            return syntax
    return LFM2 if LFM2.opening in tokens else None  # its older templates never write a call


def detect_think_tags(template: str) -> ThinkTags | None:
    for tags in REASONING_PARSERS.values():
        if tags and (tags.opening in template or tags.closing in template):
            return tags
    return None
