"""Which strings give a chat's prompt its structure. They are found in the template, and in sample chats."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from headrace.reply_syntax import CALL_PARSERS, REASONING_PARSERS, CallSyntax
from headrace.text.patterns import any_of
from headrace.text.samples import ANSWER, CALL, MARK, QUESTION, RESULT, SYSTEM, TOOLS, Sampler
from headrace.text.written_calls import RESULT_TAGS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Markers that are no tokens of their own: `<function=`, `</tool_response>`, `<<SYS>>` and `[INST]`.
_TAG = re.compile(r"<\w+=|<{1,2}[^<>\s]{1,40}>{1,2}|\[/?[A-Z][A-Z_]{2,39}\]")
# Those that stand just before a message: `USER:`, `### Instruction:` and `@@ Response`.
_HEADING = re.compile(r"(?:[#@*=]+ ?)?\w[\w ]{0,30}[:\uff1a]|[#@]+ ?\w[\w ]{0,30}")
# An added token may also be a word, a run of spaces or a sign, which is ordinary text.
_NAME_AND_SIGNS = re.compile(r"(?=.*[^\W\d_])(?=.*[^\w\s])")
_CONTROL_OPENINGS = ("<|", "<\uff5c")

_THINK_TEXTS = [tag for tags in REASONING_PARSERS.values() for tag in tags or ()]
_CALL_TEXTS = [f"{syntax.opening} {syntax.closing}" for syntaxes in CALL_PARSERS.values() for syntax in syntaxes]
_REPLY_TAGS = frozenset(_TAG.findall(" ".join(_THINK_TEXTS + _CALL_TEXTS)))


class AddedTokens(NamedTuple):
    """The strings that the tokenizer turns into one token, wherever they stand."""

    special: frozenset[str] = frozenset()
    others: frozenset[str] = frozenset()
    ends: frozenset[str] = frozenset()  # those that end a reply

    @classmethod
    def of(cls, tokenizer: "Tokenizer", eos_ids: Collection[int]) -> "AddedTokens":
        added = tokenizer.get_added_tokens_decoder()
        return cls(
            special=frozenset(token.content for token in added.values() if token.special),
            others=frozenset(token.content for token in added.values() if not token.special),
            ends=frozenset(added[token].content for token in eos_ids if token in added),
        )


class Markers(NamedTuple):
    of_turns: frozenset[str]  # open or close a turn
    within_turns: frozenset[str]  # around reasoning, calls and the like

    def with_written_calls(self, syntax: CallSyntax) -> "Markers":
        """These, and those of the calls and results that may be written out for the template."""
        of_turns = self.of_turns | (frozenset(RESULT_TAGS) - self.within_turns)
        of_calls = frozenset(_TAG.findall(" ".join(syntax.texts)))
        return Markers(of_turns, self.within_turns | (of_calls - of_turns))


def find_markers(sample: Sampler, constants: Iterable[str], roles: Iterable[str], tokens: AddedTokens) -> Markers:
    """`constants` are the template's own strings, and `roles` those that it knows beside the usual ones."""
    chat = [SYSTEM, QUESTION, ANSWER, QUESTION]
    if MARK not in sample(chat):  # it takes no system message
        chat = chat[1:]
    turns = "\n".join([sample(chat), *(sample([QUESTION, {"role": role, "content": MARK}]) for role in roles)])
    with_opening = sample(chat, add_generation_prompt=True)
    with_call = sample([QUESTION, CALL], tools=TOOLS, enable_thinking=True)
    with_result = sample([QUESTION, CALL, RESULT], tools=TOOLS, enable_thinking=True)

    own_text = "\n".join([*constants, turns, with_opening])
    every = _token_markers(tokens, own_text + with_call + with_result)
    every |= _plain_markers(own_text, f"{turns}\n{with_opening}{MARK}", every)
    search = any_of(every).findall

    in_calls = set(search(with_call))
    of_turns = set(search(turns)) | (set(search(with_opening)) - in_calls) | (tokens.ends & every)
    of_turns -= _REPLY_TAGS
    around_results = set(search(with_result)) - in_calls
    turns_before_result = sum(marker in of_turns for marker in search(with_call))
    if sum(marker in of_turns for marker in search(with_result)) == turns_before_result:
        of_turns |= around_results  # nothing else marks a tool's turn

    # What no sample has shown within a turn is taken for the marker of one, if it might be.
    unexplained = every - in_calls - around_results
    of_turns |= unexplained & tokens.special if MARK in turns else unexplained
    of_turns -= _REPLY_TAGS
    return Markers(frozenset(of_turns), frozenset(every - of_turns))


def _token_markers(tokens: AddedTokens, written: str) -> set[str]:
    """Added tokens such as `<table>` are no markers, unless the template writes them."""
    markers = {token for token in tokens.special if token.strip()}
    for token in tokens.others:
        controls = token.startswith(_CONTROL_OPENINGS) or token in _REPLY_TAGS or token in tokens.ends
        if controls or (_NAME_AND_SIGNS.match(token) and token in written):
            markers.add(token)
    return markers


def _plain_markers(own_text: str, chats: str, token_markers: Collection[str]) -> set[str]:
    token = any_of(token_markers)
    markers = {tag for tag in _TAG.findall(token.sub("\n", own_text)) if MARK not in tag}
    for before_message in token.sub("\n", chats).split(MARK)[:-1]:
        last_line = before_message.strip().rpartition("\n")[2].strip()
        if _HEADING.fullmatch(last_line):
            markers.add(last_line)
    return markers
