"""Reads a pattern, in what JavaScript's and Python's syntaxes share, into a tree."""

import re
from dataclasses import dataclass
from functools import cache


class PatternError(ValueError):
    """The pattern is wrong, or says what no automaton of a bearable size can."""


# Nodes are compared by identity, which keeps sets of them cheap.
@dataclass(frozen=True, eq=False)
class Character:
    matcher: re.Pattern[str]


@dataclass(frozen=True, eq=False)
class Choice:
    sequences: tuple[tuple["Node", ...], ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Look:
    body: "Node"
    ahead: bool
    positive: bool


Node = Character | Choice | Repeat | Look

ANY = Character(re.compile(".", re.DOTALL))
START = Look(ANY, ahead=False, positive=False)
END = Look(ANY, ahead=True, positive=False)

WORD = re.compile(
    r"""\[\^?(?:\\.|[^\]\\])*\]  # a class
    | \\(?:x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | .)  # an escape
    | \((?:\?(?:[:=!] | <[=!] | P?<\w+>))?  # a group's opening
    | (?:[*+?] | \{\d+(?:,\d*)?\})\??  # a count
    | .""",
    re.VERBOSE | re.DOTALL,
)

_COUNT = re.compile(r"([*+?]|\{\d+(,\d*)?\})\??")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_LOOKS = {"(?=": (True, True), "(?!": (True, False), "(?<=": (False, True), "(?<!": (False, False)}
_ANCHORS = {"^": START, r"\A": START, "$": END, r"\Z": END, r"\z": END}
_BOUNDARIES = {r"\b": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)", r"\B": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)"}


def parse(pattern: str) -> Node:
    words = WORD.findall(pattern)[::-1]
    tree = _choice(words)
    if words:
        raise PatternError("a group is closed but not opened")
    return tree


def _choice(words: list[str]) -> Choice:
    """Takes words from the list's end, up to one that closes a group."""
    sequences: list[list[Node]] = [[]]
    while words and words[-1] != ")":
        word = words.pop()
        if word == "|":
            sequences.append([])
        elif not _COUNT.fullmatch(word):
            sequences[-1].append(_item(word, words))
        elif sequences[-1] and not isinstance(sequences[-1][-1], Repeat):
            sequences[-1].append(_repeat(sequences[-1].pop(), word))
        else:
            raise PatternError("a count follows nothing")
    return Choice(tuple(map(tuple, sequences)))


def _item(word: str, words: list[str]) -> Node:
    if word in _ANCHORS:
        return _ANCHORS[word]
    if word in _BOUNDARIES:
        return parse(_BOUNDARIES[word])
    if not word.startswith("("):
        return _character(word)
    body = _choice(words)
    if not words:
        raise PatternError("a group is not closed")
    words.pop()
    return Look(body, *_LOOKS[word]) if word in _LOOKS else body


def _repeat(body: Node, count: str) -> Repeat:
    if count[0] in _COUNTS:
        return Repeat(body, *_COUNTS[count[0]])
    bounds = count.strip("{}?").split(",")
    return Repeat(body, int(bounds[0]), int(bounds[-1]) if bounds[-1] else None)


@cache
def _character(word: str) -> Character:
    if word == "[^]":
        return ANY
    word = re.sub(r"(\\[dsw])-", r"\1\\-", word)  # in JavaScript, that dash makes no range
    try:
        return Character(re.compile(word, re.ASCII))
    except re.error as error:  # a back reference or a Unicode property, for instance
        raise PatternError(error.msg) from None
